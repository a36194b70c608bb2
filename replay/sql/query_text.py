"""The signs in a query's text that its rows may not repeat.

A gold is fragile if it reads the clock, or if a LIMIT cuts through rows that tie. Queries are
searched rather than parsed: the result only flags a grade, and never changes one.
"""

import re

# One that is never closed runs to the end, so that no part of the text is searched twice.
_NOT_CODE = re.compile(
    r"'[^']*'?"  # A string.
    r'|"[^"]*"?|`[^`]*`?|\[[^\]]*\]?'  # A quoted name.
    r"|--[^\n]*|/\*.*?(?:\*/|\Z)",  # A comment.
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
_ESCAPE = re.compile(r"\\[nrt]")
_SUM = re.compile(r"\b(sum|avg|total)\s*\(", re.IGNORECASE)
_LIMIT = re.compile(r"[()]|\blimit\b", re.IGNORECASE)
_ORDER_BY = re.compile(r"[()]|\border\s+by\b", re.IGNORECASE)


def code_of(sql: str) -> str:
    """The query with spaces in place of its strings, quoted names and comments."""
    return _NOT_CODE.sub(lambda match: " " * len(match[0]), sql)


def reads_the_clock(sql: str) -> bool:
    """Whether the query uses the present date or time, or `random()`."""
    return _CLOCK.search(sql) is not None


def has_escapes(sql: str) -> bool:
    """Whether a line break or a tab is spelt with a backslash, as one does to keep a query on one line."""
    return _ESCAPE.search(code_of(sql)) is not None


def adds_up(sql: str) -> bool:
    """Whether the query has a sum or a mean, whose last digits depend on SQLite's version."""
    return _SUM.search(sql) is not None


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


def _keyword_offsets(sql: str, keyword_or_parenthesis: re.Pattern[str], *, outer: bool) -> list[int]:
    """Where a keyword starts: outside all parentheses if `outer`, and otherwise inside some."""
    offsets = []
    depth = 0
    for match in keyword_or_parenthesis.finditer(code_of(sql)):
        if match[0] == "(":
            depth += 1
        elif match[0] == ")":
            depth -= 1
        elif (depth == 0) == outer:
            offsets.append(match.start())
    return offsets
