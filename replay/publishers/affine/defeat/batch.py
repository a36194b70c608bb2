"""What a turn says of its batch: its make-up, and what of it gave no gradient."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from replay.document import Document
from replay.explain.figures import number, share, whole
from replay.wording import brief, count

OUTCOMES = ("correct", "wrong", "unresolved")
_NOTABLY_OUTSIDE = 0.005
"""The share of tokens outside the support from which the publisher's trainer counts a rollout as odd."""
_LONGEST_WORD = 12

Rollout = dict[str, Any]
"""One row of a report's `batch.rollouts`."""


def published_rollouts(turn: Document) -> list[Rollout]:
    """The trainer's records, if they are public. A group is a run of records with one task."""
    records = turn.hint("training.trajectories")
    if not isinstance(records, list) or not all(isinstance(record, dict) for record in records):
        return []
    rollouts = []
    group = -1
    for row, record in enumerate(records):
        if row == 0 or record.get("task_id") != records[row - 1].get("task_id"):
            group += 1
        outcome = record.get("outcome")
        rollouts.append(
            {
                "row": row,
                "group": group,
                "outcome": brief(outcome, _LONGEST_WORD) if isinstance(outcome, str) else None,
                "tokens": whole(record.get("tokens")),
                "capped": record["stop"] == "max_tokens" if record.get("stop") else None,
                "reward": number(record.get("reward")),
                "advantage": number(record.get("advantage")),
                "kept_tokens": whole(record.get("loss_tokens")),
                "outside_tokens": whole(record.get("support_outside_tokens")),
            }
        )
    return rollouts


def groups_of(rollouts: Sequence[Rollout]) -> list[dict[str, Any]]:
    """A report's `batch.groups`. A group has signal if any of its rollouts has an advantage."""
    members: dict[int, list[Rollout]] = {}
    for rollout in rollouts:
        members.setdefault(rollout["group"], []).append(rollout)
    groups = []
    for group, rows in members.items():
        advantages = [row["advantage"] for row in rows]
        groups.append(
            {"group": group, "rollouts": len(rows)}
            | {outcome: sum(row["outcome"] == outcome for row in rows) for outcome in OUTCOMES}
            | {"tokens": _total(rows, "tokens"), "signal": None if None in advantages else any(advantages)}
        )
    return groups


def _total(rows: Sequence[dict[str, Any]], key: str) -> int | None:
    values = [row[key] for row in rows]
    return None if not values or None in values else sum(values)


@dataclass(frozen=True)
class Totals:
    """None is a figure that the turn does not give."""

    groups: int | None
    rollouts: int | None
    correct: int | None
    wrong: int | None
    unresolved: int | None
    capped: int | None
    tokens: int | None
    kept_tokens: int | None
    """Those that the derail cuts left in the loss."""
    dropped_groups: int | None
    """Past the caps on a file."""
    silent_groups: int | None
    """With no advantage in any rollout."""
    masked_rollouts: int | None
    cut_rollouts: int | None
    outside_tokens: int | None
    """Of the sampler's support."""

    @classmethod
    def of(cls, turn: Document, rollouts: Sequence[Rollout] = ()) -> "Totals":
        """The turn's own totals, or where it has none, the sums of its rollouts."""

        def stated(path: str, otherwise: int | None = None) -> int | None:
            value = whole(turn.hint(path))
            return otherwise if value is None else value

        def outcome(name: str) -> int | None:
            return stated(f"training.outcome_counts.{name}", _total(groups, name))

        groups = groups_of(rollouts)
        with_signal = _total(groups, "signal")
        cut = None
        if _total(rollouts, "tokens") is not None and _total(rollouts, "kept_tokens") is not None:
            cut = sum(row["kept_tokens"] < row["tokens"] for row in rollouts)
        return cls(
            groups=stated("training.group_count", stated("turn.tasks")),
            rollouts=stated("training.trained_rollouts", stated("turn.rollouts")),
            correct=outcome("correct"),
            wrong=outcome("wrong"),
            unresolved=outcome("unresolved"),
            capped=stated("turn.capped_rollouts", _total(rollouts, "capped")),
            tokens=stated("training.sampled_tokens", _total(rollouts, "tokens")),
            kept_tokens=stated("training.loss_tokens", _total(rollouts, "kept_tokens")),
            dropped_groups=stated("turn.dropped_groups"),
            silent_groups=None if with_signal is None else len(groups) - with_signal,
            masked_rollouts=stated("training.masked_rollouts"),
            cut_rollouts=stated("training.derailed_rollouts", cut),
            outside_tokens=stated("training.support_renorm.outside_tokens", _total(rollouts, "outside_tokens")),
        )

    @property
    def outside_share(self) -> float | None:
        return share(self.outside_tokens, self.kept_tokens)

    def sentences(self) -> list[str]:
        """What was trained on, what was left out, and what taught nothing."""
        if self.rollouts is None:
            return []
        size = count(self.rollouts, "rollout") + ("" if self.groups is None else f" in {count(self.groups, 'group')}")
        counts = {"correct": self.correct, "wrong": self.wrong, "unresolved": self.unresolved}
        make_up = ", ".join(f"{times:,} {name}" for name, times in counts.items() if times is not None)
        sentences = [f"The turn reports {size}" + (f": {make_up}." if make_up else ".")]
        if self.capped:
            sentences.append(f"{self.capped:,} hit the token cap.")
        if left_out := self._left_out():
            sentences.append(f"Left out: {'; '.join(left_out)}.")
        elif self.cut_rollouts == 0:
            sentences.append("It reports nothing dropped or cut.")
        if idle := self._idle():
            sentences.append(f"Kept, but with no policy gradient: {'; '.join(idle)}.")
        return sentences

    def _left_out(self) -> list[str]:
        clauses = []
        if self.dropped_groups:
            clauses.append(f"{count(self.dropped_groups, 'group')} dropped from the end of the file")
        if self.masked_rollouts:
            clauses.append(f"{count(self.masked_rollouts, 'rollout')} masked")
        if self.cut_rollouts:
            clause = f"{count(self.cut_rollouts, 'rollout')} cut short as derailed"
            if self.tokens and self.kept_tokens is not None and self.kept_tokens < self.tokens:
                clause += f" ({count(self.tokens - self.kept_tokens, 'token')})"
            clauses.append(clause)
        return clauses

    def _idle(self) -> list[str]:
        """These still count in a KL term, and such a group in the number of rows."""
        clauses = []
        if self.silent_groups:
            clauses.append(f"{count(self.silent_groups, 'group')} with no advantage")
        if self.outside_share:
            clauses.append(f"{_percent(self.outside_share)} of the tokens, outside the head's sampling support")
        return clauses

    def remedies(self) -> list[str]:
        """Only what follows from the trainer's rules: how to have more of a batch count."""
        remedies = []
        if self.dropped_groups:
            remedies.append("Keep the file within the caps, since groups past them are not trained on.")
        if self.silent_groups:
            remedies.append("Replace groups whose rewards are all equal, which give no policy gradient.")
        if (self.outside_share or 0) > _NOTABLY_OUTSIDE:
            remedies.append("Sample the head with its top-k and top-p, since other tokens give no policy gradient.")
        return remedies


def _percent(fraction: float) -> str:
    """With two significant digits, however small it is."""
    return f"{fraction:.0%}" if fraction >= 0.1 else f"{100 * fraction:.2g}%"
