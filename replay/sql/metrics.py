"""BIRD's Soft-F1, and what makes a gold fragile."""

import re
from collections.abc import Sequence
from typing import Any

Row = tuple[Any, ...]

_OPAQUE = re.compile(r"'(?:[^']|'')*'|\"[^\"]*\"|`[^`]*`|\[[^\]]*\]|--[^\n]*|/\*.*?\*/", re.DOTALL)
_CLOCK = re.compile(
    r"""['"]now['"]|\bcurrent_(date|time|timestamp)\b|\b(date|time|datetime|julianday|unixepoch|random)\s*\(\s*\)"""
    r"|\bstrftime\s*\(\s*'[^']*'\s*\)",
    re.IGNORECASE,
)


def soft_f1(predicted: Sequence[Row], gold: Sequence[Row]) -> float:
    """Both hold distinct rows in order of first appearance, and are paired by index."""
    if not predicted and not gold:
        return 1.0
    hits, extra, missed = 0.0, float(max(0, len(predicted) - len(gold))), float(max(0, len(gold) - len(predicted)))
    for ours, theirs in zip(predicted, gold, strict=False):
        found = sum(cell in theirs for cell in ours)
        hits += found / len(theirs)
        extra += (len(ours) - found) / len(theirs)
        missed += sum(cell not in ours for cell in theirs) / len(theirs)
    return 2 * hits / (2 * hits + extra + missed) if hits else 0.0


def reads_the_clock(sql: str) -> bool:
    return _CLOCK.search(sql) is not None


def _code(sql: str) -> str:
    """The same length, with strings, quoted names and comments blanked."""
    return _OPAQUE.sub(lambda match: " " * len(match[0]), sql).lower()


def _places(sql: str, word: str, *, outer: bool) -> list[int]:
    code = _code(sql)
    starts = (match.start() for match in re.finditer(word, code))
    return [at for at in starts if (code.count("(", 0, at) == code.count(")", 0, at)) == outer]


def has_inner_limit(sql: str) -> bool:
    return bool(_places(sql, r"\blimit\b", outer=False))


def without_limit(sql: str) -> str:
    return sql[: max(_places(sql, r"\blimit\b", outer=True), default=len(sql))]


def tie_breakers(sql: str, columns: int) -> list[str]:
    """The query with ties under its outer LIMIT broken one way, and then the other."""
    start, joint = without_limit(sql), "," if _places(sql, r"\border\s+by\b", outer=True) else "ORDER BY"
    orderings = (", ".join(f"{column} {way}" for column in range(1, columns + 1)) for way in ("DESC", "ASC"))
    return [f"{start}\n{joint} {each} {sql[len(start) :]}" for each in orderings if start != sql]
