"""Lineage: each head must be the candidate of an earlier GREEN.

The operator can roll back, and the indexes drop old rows, and neither leaves a record. So only a
head that was judged RED contradicts the files.
"""

from collections import defaultdict
from dataclasses import dataclass, field

from replay.findings import Findings, check
from replay.publishers.affine.gate.claims import VERDICTS
from replay.publishers.affine.ledger.history import Epoch, History, describe_span, warn_of
from replay.publishers.affine.publisher import K1
from replay.trust import Basis, basis_of_difference, nothing_to_check

_ID_DIGITS_SHOWN = 12
_NEVER = -1


@dataclass
class _Past:
    """What the epochs so far say of each checkpoint."""

    first_as_head: dict[str, int] = field(default_factory=dict)
    promoted_from: dict[str, set[str]] = field(default_factory=lambda: defaultdict(set))
    """For each candidate that may have been promoted, the heads that it was trained on."""
    judged_red: dict[str, Epoch] = field(default_factory=dict)
    last_without_verdict: int = _NEVER
    """The last epoch that has no row, or is a turn whose verdict or candidate is not known."""

    def add(self, epoch: Epoch) -> None:
        head = epoch.get("head")
        candidate = epoch.get("candidate")
        if head:
            self.first_as_head.setdefault(head, epoch.number)
        if candidate and epoch.may_promote:
            self.promoted_from[candidate].add(head)
        elif candidate and epoch.verdict == "red":
            self.judged_red[candidate] = epoch
        if epoch.verdict not in VERDICTS:
            self.last_without_verdict = epoch.number


@check("ledger.lineage")
def check_lineage(found: Findings, history: History) -> str:
    """Trace every change of head, and warn of GREENs that never became one."""
    past = _Past()
    previous_head = None
    changes = 0
    for epoch in history.epochs.values():
        if epoch.number - 1 not in history.epochs:
            past.last_without_verdict = epoch.number - 1
        if not epoch.is_turn:
            continue
        head = epoch.get("head")
        if head and previous_head and head != previous_head:
            changes += 1
            _trace_new_head(found, past, epoch, previous_head)
        previous_head = head or previous_head
        past.add(epoch)

    epochs = [epoch for epoch in history.turns if epoch.get("head")]
    _warn_of_unapplied_greens(found, epochs)
    if not changes:
        raise nothing_to_check("the head does not change in these rows")
    return f"every new head is an earlier GREEN's candidate, over {describe_span(epochs)}"


def _trace_new_head(found: Findings, past: _Past, epoch: Epoch, previous_head: str) -> None:
    head = epoch.get("head")
    shown = head[:_ID_DIGITS_SHOWN]
    if previous_head in past.promoted_from.get(head, ()):
        epoch.notes.append("new head")
    elif head in past.promoted_from or head in past.first_as_head:
        explanation = f"head {shown} is an earlier one, so the operator rolled back"
        warn_of(found, [epoch], note="rollback", explanation=explanation)
    elif head in past.judged_red:
        maker = past.judged_red[head]
        # Only k1.json shows an override, so the verdict is sure only while that row is live.
        is_stale = K1 not in maker.rows or maker.is_stale or any(row.is_stale for row in epoch.rows.values())
        found.note(
            basis_of_difference(in_summary=True, is_outcome=True, is_stale=is_stale),
            f"epoch {epoch.number}: head expected a GREEN's candidate, found {shown}, "
            f"which epoch {maker.number} judged RED",
        )
    elif past.last_without_verdict >= past.first_as_head[previous_head]:
        explanation = f"head {shown} comes from no row here, but rows are missing"
        warn_of(found, [epoch], note="head from a gap", explanation=explanation)
    else:
        found.note(
            Basis.UNEXPLAINED,
            f"epoch {epoch.number}: head {shown} is no candidate of these files; "
            "only a rollback to a checkpoint from before them would explain it",
        )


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
