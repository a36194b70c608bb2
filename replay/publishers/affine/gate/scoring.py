"""What every era's scoring shares: pairing the two sides' cells, and the decision that results."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from replay.paired import plain_sum
from replay.publishers.affine.gate.cells import Cell, Cells

_SOLVED_FROM = 0.5
"""The pass rate at which the publisher's `gains` and `losses` count a task as solved."""


@dataclass(frozen=True)
class Decision:
    """A decision as we recompute it from the cells."""

    figures: dict[str, Any]
    """Under the names of the publisher's `evaluated`."""
    reasons: list[str]
    """Why it is RED. Empty for GREEN."""
    differences: Sequence[float]
    """One for each paired task."""
    unpaired: int = 0
    """Tasks that should have been scored, and lack a cell."""
    unsure: tuple[str, ...] = ()
    """The figures that would be otherwise if a cell had been lost from the file."""
    head_cap_rate: float | None = None
    """To show beside the candidate's. No file is held to it."""

    @property
    def colour(self) -> str:
        """As the publisher writes it: green or red."""
        return "red" if self.reasons else "green"


class Pair(NamedTuple):
    """Both sides' grades on one task."""

    head: Cell
    candidate: Cell

    @property
    def difference(self) -> float:
        """Positive where the candidate did better."""
        return self.candidate.rate - self.head.rate


Pairs = dict[str, Pair]
"""By task id."""


def pair_up(tasks: Iterable[object], head: Cells, candidate: Cells) -> Pairs:
    """The tasks that both sides have a sample of, in order. The gate drops the rest in silence."""
    pairs = {}
    for task in map(str, tasks):
        if task in head and task in candidate and head[task].n and candidate[task].n:
            pairs[task] = Pair(head[task], candidate[task])
    return pairs


def pass_figures(pairs: Sequence[Pair]) -> dict[str, Any]:
    """The unweighted figures of eras A to C: mean pass rates, and tasks won and lost."""
    tasks = len(pairs)
    return {
        "n": tasks,
        "h_pass": plain_sum(pair.head.rate for pair in pairs) / tasks if tasks else None,
        "c_pass": plain_sum(pair.candidate.rate for pair in pairs) / tasks if tasks else None,
        "gains": sum(pair.head.rate < _SOLVED_FROM <= pair.candidate.rate for pair in pairs),
        "losses": sum(pair.candidate.rate < _SOLVED_FROM <= pair.head.rate for pair in pairs),
    }


@dataclass(frozen=True)
class Grades:
    """The cells behind a decision, for explaining it."""

    head: Cells
    candidate: Cells
    weights: dict[str, float]
    """Of each task that was scored."""
    run_noise: float = 0.0
    """The error that the gate allows for beside that of the tasks."""
