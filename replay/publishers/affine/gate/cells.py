"""A cell is one checkpoint's grades on one task. Its fields keep the publisher's letters."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from replay.document import Document
from replay.wording import brief

_REQUIRED = ("n", "c", "b")
"""Also the order of a cell that is written as a list."""
_COUNTS = (*_REQUIRED, "w", "u", "x", "tok")
_COUNT_LIMIT = 2**53
"""Up to here a double holds every integer."""


@dataclass(frozen=True)
class Cell:
    """How the samples on one task were graded."""

    n: int
    """Samples. A grader error counts here, so it is a failure."""
    c: int
    """Correct."""
    b: int
    """Hit the token cap."""
    w: int | None = None
    """Wrong."""
    u: int | None = None
    """Unresolved."""
    x: int | None = None
    """Grader errors."""
    tok: int | None = None
    """Tokens in all samples."""
    lengths: tuple[int, ...] | None = None
    """Tokens in each sample: the publisher's `L`."""

    @property
    def rate(self) -> float:
        """The share of samples that are correct."""
        return self.c / self.n

    @property
    def grader_errors(self) -> int:
        """Zero where the cell does not state them."""
        return self.x or 0

    def faults(self) -> list[str]:
        """Each way in which the counts contradict one another."""
        faults = []

        def require(key: str, stated: int, expected: int, why: str) -> None:
            if stated != expected:
                faults.append(f"{key} expected {expected} ({why}), found {stated}")

        graded = self.c + (self.w or 0) + (self.u or 0) + self.grader_errors
        # A count that is left out could make up a shortfall.
        if graded > self.n or None not in (self.w, self.u, self.x):
            require("n", self.n, graded, "c + w + u + x")
        if self.lengths is not None:
            require("n", self.n, len(self.lengths), "the number of lengths")
            if self.tok is not None:
                require("tok", self.tok, sum(self.lengths), "the sum of the lengths")
        for key, stated in (("c", self.c), ("b", self.b)):
            if stated > self.n:
                faults.append(f"{key} expected at most n = {self.n}, found {stated}")
        return faults


Cells = dict[str, Cell]
"""By task id."""


def read_cells(document: Document, path: str) -> Cells:
    """The table of cells at `path`. Raises MissingFieldError if one is malformed."""
    cells = {}
    for task, value in document[path].items():
        cell = _parse_cell(value)
        if cell is None:
            wanted = "a cell of counts with n, c and b"
            raise document.malformed(f"{path}.{brief(task)}", value, wanted)
        cells[task] = cell
    return cells


def _parse_cell(value: Any) -> Cell | None:
    if type(value) is list and len(value) == len(_REQUIRED):
        value = dict(zip(_REQUIRED, value, strict=True))
    if type(value) is not dict or not all(key in value for key in _REQUIRED):
        return None

    value = {key: member for key, member in value.items() if member is not None or key in _REQUIRED}
    lengths = value.get("L", [])
    if type(lengths) is not list:
        return None
    counts = {key: value[key] for key in _COUNTS if key in value}
    numbers = (*counts.values(), *lengths)
    if not all(type(number) is int and 0 <= number < _COUNT_LIMIT for number in numbers):
        return None
    return Cell(**counts, lengths=tuple(lengths) if "L" in value else None)


def total(cells: Sequence[Cell]) -> Cell:
    """One cell with the samples, correct answers and cap hits of them all."""
    return Cell(
        n=sum(cell.n for cell in cells),
        c=sum(cell.c for cell in cells),
        b=sum(cell.b for cell in cells),
    )


def itemised_total(cells: Sequence[Cell]) -> Cell:
    """As `total`, with each of the other grades that all the cells state."""

    def summed(counts: list[int | None]) -> int | None:
        return None if None in counts else sum(filter(None, counts))

    return replace(
        total(cells),
        w=summed([cell.w for cell in cells]),
        u=summed([cell.u for cell in cells]),
        x=summed([cell.x for cell in cells]),
    )


def cap_rate(cells: Sequence[Cell]) -> float | None:
    """The share of all samples that hit the token cap, or None if there is no sample."""
    summed = total(cells)
    return summed.b / summed.n if summed.n else None
