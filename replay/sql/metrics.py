"""BIRD's Soft-F1, and the signs in a query's text that its rows may not repeat.

A gold is fragile if it reads the clock, or if a LIMIT cuts through rows that tie. Queries are
searched rather than parsed: the result only flags a grade, and never changes one.
"""

import re
from collections.abc import Sequence
from typing import Any

Row = tuple[Any, ...]

_NOT_CODE = re.compile(
    r"'(?:[^']|'')*'"  # A string.
    r'|"[^"]*"|`[^`]*`|\[[^\]]*\]'  # A quoted name.
    r"|--[^\n]*|/\*.*?\*/",  # A comment.
    re.DOTALL,
)
_CLOCK = re.compile(
    r"""['"]now['"]"""
    r"|\bcurrent_(date|time|timestamp)\b"
    # SQLite's date functions use the present when they are given no time.
    r"|\b(date|time|datetime|julianday|unixepoch|random)\s*\(\s*\)"
    r"|\bstrftime\s*\(\s*'[^']*'\s*\)",
    re.IGNORECASE,
)
_LIMIT = re.compile(r"\blimit\b")
_ORDER_BY = re.compile(r"\border\s+by\b")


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
        shared = sum(cell in gold_row for cell in predicted_row)
        hits += shared / width
        extra += (len(predicted_row) - shared) / width
        missed += sum(cell not in predicted_row for cell in gold_row) / width
    if not hits:
        return 0.0
    return 2 * hits / (2 * hits + extra + missed)


def reads_the_clock(sql: str) -> bool:
    """Whether the query uses the present date or time, or `random()`."""
    return _CLOCK.search(sql) is not None


def has_inner_limit(sql: str) -> bool:
    """Whether a subquery has a LIMIT."""
    return bool(_keyword_offsets(sql, _LIMIT, outer=False))


def without_limit(sql: str) -> str:
    """The query up to its outer LIMIT, or all of it if it has none."""
    end = max(_keyword_offsets(sql, _LIMIT, outer=True), default=len(sql))
    return sql[:end]


def tie_breakers(sql: str, columns: int) -> list[str]:
    """The query with ties under its outer LIMIT broken one way, and then the other."""
    unlimited = without_limit(sql)
    if unlimited == sql:
        return []
    limit_clause = sql[len(unlimited) :]
    joint = "," if _keyword_offsets(sql, _ORDER_BY, outer=True) else "ORDER BY"
    variants = []
    for direction in ("DESC", "ASC"):
        ordering = ", ".join(f"{column} {direction}" for column in range(1, columns + 1))
        # The new line ends any `--` comment that stands before the LIMIT.
        variants.append(f"{unlimited}\n{joint} {ordering} {limit_clause}")
    return variants


def _keyword_offsets(sql: str, keyword: re.Pattern[str], *, outer: bool) -> list[int]:
    """Where a keyword starts: outside all parentheses if `outer`, and otherwise inside some."""
    code = _NOT_CODE.sub(lambda match: " " * len(match[0]), sql).lower()
    offsets = []
    for match in keyword.finditer(code):
        start = match.start()
        is_outer = code.count("(", 0, start) == code.count(")", 0, start)
        if is_outer == outer:
            offsets.append(start)
    return offsets
