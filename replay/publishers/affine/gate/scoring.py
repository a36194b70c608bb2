"""A gate's decision from its cells: the plain paired test of eras A and B."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from replay.paired import Thresholds, paired_z, plain_sum
from replay.publishers.affine.gate.cells import Cell, Cells, cap_rate


@dataclass(frozen=True)
class Decision:
    figures: dict[str, Any]
    """Under the names of the publisher's `evaluated`."""
    reasons: list[str]
    """Why it is RED. Empty for GREEN."""
    differences: Sequence[float]

    @property
    def colour(self) -> str:
        return "red" if self.reasons else "green"


def pair_up(tasks: Iterable[object], head: Cells, candidate: Cells) -> dict[str, tuple[Cell, Cell]]:
    """A task that lacks a sample on either side is dropped without a word."""
    both = (task for task in map(str, tasks) if task in head and task in candidate)
    return {task: (head[task], candidate[task]) for task in both if head[task].n and candidate[task].n}


def pass_figures(pairs: Sequence[tuple[Cell, Cell]]) -> dict[str, Any]:
    rates = [(head.rate, candidate.rate) for head, candidate in pairs]
    return {
        "n": len(rates),
        "h_pass": plain_sum(h for h, _ in rates) / len(rates) if rates else None,
        "c_pass": plain_sum(x for _, x in rates) / len(rates) if rates else None,
        "gains": sum(h < 0.5 <= x for h, x in rates),
        "losses": sum(x < 0.5 <= h for h, x in rates),
    }


def decide(tasks: Iterable[int], head: Cells, candidate: Cells, thresholds: Thresholds) -> Decision:
    pairs = list(pair_up(tasks, head, candidate).values())
    differences = [x.rate - h.rate for h, x in pairs]
    z, capped = paired_z(differences), cap_rate([x for _, x in pairs])
    gain = plain_sum(x.rate for _, x in pairs) - plain_sum(h.rate for h, _ in pairs)
    figures = pass_figures(pairs) | {"delta": gain / len(pairs) if pairs else None, "z": z, "c_cap_rate": capped}
    reasons = thresholds.count_reason("insufficient_paired_tasks", len(pairs))
    return Decision(figures, reasons + thresholds.z_reason("paired_z", z) + thresholds.cap_reason(capped), differences)
