"""Lineage: each head must be the candidate of an earlier GREEN.

The operator can roll back, and the indexes drop old rows, and neither leaves a record. So only a
head that was judged RED is a failure.
"""

from collections import defaultdict

from replay.findings import Findings, check
from replay.publishers.affine.ledger.history import Epoch, History, describe_span, warn_of
from replay.trust import Basis, CannotRunError

_ID_DIGITS_SHOWN = 12
_MAX_EPOCHS_SEARCHED = 10_000
"""Our bound on the search for a missing row, since a file can state any epoch number."""


@check("ledger.lineage")
def check_lineage(found: Findings, history: History) -> str:
    """Trace every change of head, and warn of GREENs that never became one."""
    epochs = [epoch for epoch in history.turns if epoch.get("head")]
    if len(epochs) < 2:
        raise CannotRunError("fewer than two epochs name a head", excused=True)
    for place in range(1, len(epochs)):
        if epochs[place].get("head") != epochs[place - 1].get("head"):
            _trace_new_head(found, history, epochs[place], earlier=epochs[:place])
    _warn_of_unapplied_greens(found, epochs)
    return f"every new head is an earlier GREEN's candidate, over {describe_span(epochs)}"


def _trace_new_head(found: Findings, history: History, epoch: Epoch, earlier: list[Epoch]) -> None:
    head = epoch.get("head")
    shown = head[:_ID_DIGITS_SHOWN]
    previous_head = earlier[-1].get("head")
    makers = [each for each in earlier if each.get("candidate") == head]
    promoters = [each for each in makers if each.may_promote]

    if any(each.get("head") == previous_head for each in promoters):
        epoch.notes.append("new head")
        return
    if promoters or any(each.get("head") == head for each in earlier):
        explanation = f"head {shown} is an earlier one, so the operator rolled back"
        warn_of(found, [epoch], note="rollback", explanation=explanation)
        return
    if any(each.verdict == "red" for each in makers):
        found.note(
            Basis.RECORD,
            f"epoch {epoch.number}: head expected a GREEN's candidate, found {shown}, "
            f"which epoch {makers[-1].number} judged RED",
        )
        return

    since = min(each.number for each in earlier if each.get("head") == previous_head)
    if _lacks_a_verdict(history, start=since, stop=epoch.number):
        explanation = f"head {shown} comes from no row here, but rows are missing"
        warn_of(found, [epoch], note="head from a gap", explanation=explanation)
    else:
        found.note(
            Basis.INFERENCE,
            f"epoch {epoch.number}: head {shown} is no candidate of these files; "
            "only a rollback to a checkpoint from before them would explain it",
        )


def _lacks_a_verdict(history: History, start: int, stop: int) -> bool:
    """Whether an epoch in this range has no row, or is a turn that is neither GREEN nor RED."""
    for number in range(start, min(stop, start + _MAX_EPOCHS_SEARCHED)):
        epoch = history.epochs.get(number)
        if epoch is None or (epoch.is_turn and epoch.verdict not in ("green", "red")):
            return True
    return False


def _warn_of_unapplied_greens(found: Findings, epochs: list[Epoch]) -> None:
    heads = {epoch.get("head") for epoch in epochs}
    greens_by_head: dict[str, list[Epoch]] = defaultdict(list)
    for epoch in epochs:
        if epoch.verdict == "green":
            greens_by_head[epoch.get("head")].append(epoch)

    for head, greens in greens_by_head.items():
        if len(greens) == 1 and greens[0] is epochs[-1]:
            continue  # No later row could show its candidate as the head.
        warn_of(
            found,
            [epoch for epoch in greens if epoch.get("candidate") not in heads],
            note="not applied",
            explanation=f"GREEN on head {head[:_ID_DIGITS_SHOWN]} but not seen as a head: "
            "of turns judged in parallel, only one is applied",
        )
