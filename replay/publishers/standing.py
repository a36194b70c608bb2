"""The `standing` section of a ledger's report: the head's score, and who was paid, step by step."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from replay.wording import brief, printable


@dataclass(frozen=True)
class StepStanding:
    label: str
    score: float | None
    """The head's pass rate on the step's own tasks, as published."""
    paid: Sequence[int]
    """The UIDs that the protocol's rule pays once the step is decided."""


def standing_section(noun: str, steps: Iterable[StepStanding], paid_now: Iterable[Mapping[str, Any]]) -> dict[str, Any]:
    """`paid_now` is the publisher's own list, each with a `uid` and the `step` that it won.

    A spell of pay runs from one place in `steps` to another, both included.
    """
    labels = []
    scores = []
    spells: list[dict[str, int]] = []
    running: dict[int, dict[str, int]] = {}
    for place, step in enumerate(steps):
        labels.append(step.label)
        scores.append(round(step.score, 6) if step.score is not None and 0 <= step.score <= 1 else None)
        for uid in step.paid:
            if uid not in running:
                running[uid] = {"uid": uid, "first": place}
                spells.append(running[uid])
            running[uid]["last"] = place
        running = {uid: running[uid] for uid in step.paid}
    payees = [
        {"uid": each["uid"], "step": printable(brief(each["step"], 20))}
        for each in paid_now
        if type(each["uid"]) is int
    ]
    return {"noun": noun, "steps": labels, "head_scores": scores, "pay_spells": spells, "paid_now": payees}
