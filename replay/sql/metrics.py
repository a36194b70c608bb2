"""Comparing two results: BIRD's Soft-F1, and equality apart from the last digits of floats."""

from collections.abc import Iterable, Sequence
from typing import Any

Row = tuple[Any, ...]

STABLE_DIGITS = 10
"""SQLite's sums of floats differ in later digits from version to version."""


def soft_f1(predicted: Sequence[Row], gold: Sequence[Row]) -> float:
    """Partial credit, from 0 to 1, for the cells that a prediction shares with its gold.

    Both hold distinct rows in order of first appearance, and are paired by index.
    """
    if not predicted and not gold:
        return 1.0
    hits = 0.0
    extra = float(max(0, len(predicted) - len(gold)))
    missed = float(max(0, len(gold) - len(predicted)))
    for predicted_row, gold_row in zip(predicted, gold, strict=False):
        width = len(gold_row)
        shared = sum(map(set(gold_row).__contains__, predicted_row))
        found = sum(map(set(predicted_row).__contains__, gold_row))
        hits += shared / width
        extra += (len(predicted_row) - shared) / width
        missed += (width - found) / width
    if not hits:
        return 0.0
    return 2 * hits / (2 * hits + extra + missed)


def rounded(rows: Iterable[Row]) -> set[Row]:
    """The rows with each float rounded to `STABLE_DIGITS`."""

    def rounded_cell(cell: object) -> object:
        return float(f"{cell:.{STABLE_DIGITS}g}") if isinstance(cell, float) else cell

    return {tuple(map(rounded_cell, row)) for row in rows}
