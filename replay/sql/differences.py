"""How a prediction's rows differ from its gold's, small enough to leave the worker and to be read."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from replay.sql import metrics
from replay.sql.metrics import Row
from replay.sql.sandbox import QueryResult
from replay.wording import brief, count

ROWS_KEPT = 10
COLUMNS_KEPT = 12
CELL_LENGTH = 80
MAX_CELLS_SEARCHED = 50_000
"""Larger results are counted, but not searched for the cause of their difference."""


@dataclass(frozen=True)
class Side:
    """One query's result. The fields are keys of the report."""

    columns: tuple[str, ...]
    distinct_rows: int
    unmatched: int
    """How many of them the other query lacks."""
    first_unmatched: tuple[tuple[str, ...], ...]
    """Each cell is an SQL literal, so that 1 and '1' look as different as they are graded."""


@dataclass(frozen=True)
class RowDifference:
    """Two results that are not the same set of rows."""

    gold: Side
    prediction: Side
    text: str


def difference_of(predicted: QueryResult, gold: QueryResult) -> RowDifference:
    """The rows that only one of the two has, and that in words."""
    gold_side = _side(gold, predicted)
    predicted_side = _side(predicted, gold)
    text = (
        f"{gold_side.unmatched:,} of {count(gold_side.distinct_rows, 'gold row')} missing, "
        f"{predicted_side.unmatched:,} extra"
    )
    cause = _cause(predicted, gold)
    return RowDifference(gold_side, predicted_side, f"{text}; {cause}" if cause else text)


def _side(result: QueryResult, other: QueryResult) -> Side:
    unmatched = [row for row in result.rows if row not in other.rows]
    return Side(
        columns=_cut([brief(column, CELL_LENGTH) for column in result.columns]),
        distinct_rows=len(result.rows),
        unmatched=len(unmatched),
        first_unmatched=tuple(_cut([_literal(cell) for cell in row]) for row in unmatched[:ROWS_KEPT]),
    )


def _cut(cells: Sequence[str]) -> tuple[str, ...]:
    return (*cells[:COLUMNS_KEPT], "...") if len(cells) > COLUMNS_KEPT else tuple(cells)


def _literal(cell: object) -> str:
    if cell is None:
        return "NULL"
    if isinstance(cell, str):
        doubled = cell[:CELL_LENGTH].replace("'", "''")
        return brief(f"'{doubled}'", CELL_LENGTH)
    if isinstance(cell, bytes):
        return brief(f"x'{cell[:CELL_LENGTH].hex()}'", CELL_LENGTH)
    return repr(cell)


def _cause(predicted: QueryResult, gold: QueryResult) -> str | None:
    """A plain reason why no row, or not every row, is the same."""
    if not predicted.rows or not gold.rows:
        return None
    if len(predicted.columns) != len(gold.columns):
        return f"{count(len(predicted.columns), 'column')} for the gold's {len(gold.columns)}"
    if len(predicted.rows) != len(gold.rows) or len(gold.rows) * len(gold.columns) > MAX_CELLS_SEARCHED:
        return None
    if _unordered(predicted) == _unordered(gold):
        return "the same values, in other columns"
    if metrics.rounded(predicted.rows) == metrics.rounded(gold.rows):
        return "only the last digits differ"
    if {_as_text(row) for row in predicted.rows} == {_as_text(row) for row in gold.rows}:
        return "the same values, as other types"
    return None


def _unordered(result: QueryResult) -> Counter[frozenset[tuple[object, int]]]:
    return Counter(frozenset(Counter(row).items()) for row in result.rows)


def _as_text(row: Row) -> Row:
    return tuple(str(cell) if isinstance(cell, int | float) else cell for cell in row)
