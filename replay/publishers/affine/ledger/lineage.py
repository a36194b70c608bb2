"""Each head must be the candidate of an earlier GREEN."""

from collections import defaultdict
from itertools import pairwise

from replay.findings import CannotRunError, Findings, check
from replay.publishers.affine.ledger.history import Epoch, History, covering
from replay.publishers.affine.ledger.verdicts import warn_of


@check("ledger.lineage")
def lineage(found: Findings, history: History) -> str:
    epochs = [epoch for epoch in history.turns if epoch.get("head")]
    if len(epochs) < 2:
        raise CannotRunError("fewer than two epochs name a head", excused=True)
    for index, (before, epoch) in enumerate(pairwise(epochs), 1):
        if epoch.get("head") != before.get("head"):
            _new_head(found, history, epochs[:index], epoch)
    greens: dict[str, list[Epoch]] = defaultdict(list)
    for epoch in epochs:
        if epoch.verdict == "green":
            greens[epoch.get("head")].append(epoch)
    heads = {epoch.get("head") for epoch in epochs}
    for head, judged in greens.items():
        unapplied = [epoch for epoch in judged if epoch.get("candidate") not in heads]
        if unapplied and (len(judged) > 1 or (judged[0] is not epochs[-1] and len(unapplied) == len(judged))):
            reason = (
                f"GREEN on head {head[:12]} but not seen as a head: of turns judged in parallel, only one is applied"
            )
            warn_of(found, unapplied, "not applied", reason)
    return f"every new head is an earlier GREEN's candidate, over {covering(epochs)}"


def _new_head(found: Findings, history: History, earlier: list[Epoch], epoch: Epoch) -> None:
    head, previous = epoch.get("head"), earlier[-1].get("head")
    makers = [each for each in earlier if each.get("candidate") == head]
    if any(each.may_promote and each.get("head") == previous for each in makers):
        epoch.notes.append("new head")
    elif any(each.may_promote for each in makers) or head in {each.get("head") for each in earlier}:
        warn_of(found, [epoch], "rollback", f"head {head[:12]} is an earlier one, so the operator rolled back")
    elif any(each.verdict == "red" for each in makers):
        found.failures.append(
            f"epoch {epoch.number}: head expected a GREEN's candidate, found {head[:12]}, "
            f"which epoch {makers[-1].number} judged RED"
        )
    else:
        since = min(each.number for each in earlier if each.get("head") == previous)
        seen = [history.epochs.get(number) for number in range(since, min(epoch.number, since + 10**4))]
        if any(each is None or (each.is_turn and each.verdict not in ("green", "red")) for each in seen):
            warn_of(found, [epoch], "head from a gap", f"head {head[:12]} comes from no row here, but rows are missing")
        else:
            found.doubts.append(
                f"epoch {epoch.number}: head {head[:12]} is no candidate of these files; "
                "only a rollback to a checkpoint from before them would explain it"
            )
