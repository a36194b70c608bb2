"""A table of plain text, which the terminal and the HTML page each draw in their own way."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from replay.hashing import is_sha256


@dataclass(frozen=True)
class Grid:
    title: str
    columns: Sequence[str]
    rows: Sequence[Sequence[str]]
    latest_last: bool = False
    limit: int = 40
    """How many rows the terminal shows without --verbose."""


def cell(value: Any) -> str:
    if is_sha256(value):
        return value[:12]
    if isinstance(value, float):
        return f"{value:.4g}"
    if isinstance(value, bool):
        return "yes" if value else "no"
    return "-" if value is None else f"{value:,}" if type(value) is int and value > 9999 else str(value)


def grid_of(title: str, rows: Sequence[dict[str, Any]], keys: str, latest_last: bool = False) -> Iterator[Grid]:
    """A table with a column for each of the space-separated keys that some row has, or none if no row has any."""
    names = [key for key in keys.split() if any(row.get(key) not in (None, "") for row in rows)]
    if names:
        cells = [[cell(row.get(key)) for key in names] for row in rows]
        yield Grid(title, [key.replace("_", " ") for key in names], cells, latest_last)
