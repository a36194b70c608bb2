"""A cell is one checkpoint's grades on one task."""

from dataclasses import dataclass
from typing import Any

from replay.document import Document
from replay.wording import brief

_COUNTS = ("n", "c", "b", "w", "u", "x", "tok")


@dataclass(frozen=True)
class Cell:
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
    lengths: tuple[int, ...] | None = None

    @property
    def rate(self) -> float:
        return self.c / self.n

    def faults(self) -> list[str]:
        sums = []
        if self.w is not None and self.u is not None:
            sums.append(("n", "c + w + u + x", self.c + self.w + self.u + (self.x or 0), self.n))
        if self.lengths is not None:
            sums.append(("n", "the number of lengths", len(self.lengths), self.n))
            if self.tok is not None:
                sums.append(("tok", "the sum of the lengths", sum(self.lengths), self.tok))
        faults = [f"{key} expected {want} ({why}), found {got}" for key, why, want, got in sums if want != got]
        limits = (("c", self.c), ("b", self.b))
        return faults + [f"{key} expected at most n = {self.n}, found {got}" for key, got in limits if got > self.n]


Cells = dict[str, Cell]


def read_cells(document: Document, path: str) -> Cells:
    cells = {}
    for task, value in document[path].items():
        cell = _cell(value)
        if cell is None:
            raise document.malformed(f"{path}.{brief(task)}", value, "a cell of counts with n, c and b")
        cells[task] = cell
    return cells


def _cell(value: Any) -> Cell | None:
    if type(value) is list and len(value) == 3:
        value = dict(zip(_COUNTS, value, strict=False))
    if type(value) is not dict or not all(key in value for key in "ncb") or type(value.get("L", [])) is not list:
        return None
    counts = {key: value[key] for key in _COUNTS if key in value}
    if not all(type(number) is int and 0 <= number < 2**53 for number in (*counts.values(), *value.get("L", ()))):
        return None
    return Cell(**counts, lengths=tuple(value["L"]) if "L" in value else None)


def cap_rate(cells: list[Cell]) -> float | None:
    samples = sum(cell.n for cell in cells)
    return sum(cell.b for cell in cells) / samples if samples else None
