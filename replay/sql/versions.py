"""Where one SQLite answers otherwise than another.

Python uses whichever SQLite it was built with, so an honest author's may be years older or newer
than ours, or built with other options. A query that fails on only one of them proves nothing.
"""

import re
import sqlite3

from replay.sql.query_text import code_of

Version = tuple[int, int]

OURS: Version = sqlite3.sqlite_version_info[:2]
OUR_NAME = f"SQLite {sqlite3.sqlite_version}"
ANY: Version = (3, 0)

_MATHS = "a?(?:cos|sin|tan)h?|atan2|ceil|ceiling|degrees|exp|floor|ln|log|log10|log2|mod|pi|pow|power|radians|sign|sqrt"
_ADDITIONS = {
    (3, 25): r"\bover\s*\(|\bwindow\s+\w+\s+as\b",
    (3, 30): r"\bnulls\s+(?:first|last)\b|\bfilter\s*\(\s*where\b",
    (3, 32): r"\biif\s*\(",
    (3, 33): r"\bsqlite_schema\b",
    (3, 35): rf"\b(?:{_MATHS}|trunc)\s*\(|\bas\s+(?:not\s+)?materialized\b",
    (3, 38): r"->|\b(?:format|unixepoch|json\w*)\s*\(",
    (3, 39): r"\b(?:right|full)\s+(?:outer\s+)?join\b|\bis\s+(?:not\s+)?distinct\s+from\b",
    (3, 41): r"\bunhex\s*\(",
    (3, 43): r"\b(?:octet_length|timediff)\s*\(",
    (3, 44): r"\b(?:concat|concat_ws|string_agg)\s*\(",
    (3, 45): r"\bjsonb\w*\s*\(",
    (3, 46): r"\b\d+_\d",
    (3, 48): r"\bif\s*\(",
    (3, 50): r"\bunistr\w*\s*\(",
    (3, 51): r"\b(?:median|percentile\w*)\s*\(|\bwithin\s+group\b",
}
"""The functions and syntax that each release added, as they show in a query's code."""
_ADDITION = re.compile("|".join(f"({pattern})" for pattern in _ADDITIONS.values()), re.IGNORECASE)
_VERSIONS = list(_ADDITIONS)

# Before these releases, the date functions gave NULL for them, and no error.
_DATE_ADDITIONS = {
    (3, 42): re.compile(r"(?i)'subsec(ond)?'"),
    (3, 44): re.compile(r"(?i:\bstrftime)\s*\(\s*'[^']*%[eFIklpPRTu]"),
    (3, 46): re.compile(r"(?i:\bstrftime)\s*\(\s*'[^']*%[GgUV]|(?i:'(ceiling|floor)'\s*\))"),
}
_CALL_PART = re.compile(r"\(\s*(?:select|with)\b|\b\w+\s*\((?!\s*(?:select|with)\b)|[()]|\border\s+by\b", re.IGNORECASE)
_WINDOW_OPENERS = ("over", "as")
_ORDERED_AGGREGATE: Version = (3, 44)

_LOCAL_ERROR = re.compile(
    r"no such (function|module|collation sequence)"
    r"|no such table: (main\.)?(json|pragma_|sqlite_|generate_series|dbstat)"
    r"|no such column: (\w+\.)?(rowid|_rowid_|oid)$"
    r"|wrong number of arguments to function (iif|json)"
    r"|a GROUP BY clause is required before HAVING"
    r"|.{0,40}not currently supported"
    r"|malformed JSON|JSON path error|bad JSON path"
    # Limits that are set when SQLite is built.
    r"|parser stack overflow|Recursion limit|Expression tree is too large|too many |string or blob too big"
    r"|LIKE or GLOB pattern too complex"
    # Our copy of the database is damaged, or too new for us.
    r"|malformed database schema|unsupported file format|database disk image is malformed|file is not a database"
    r"|disk I/O error|unable to open database|database or disk is full",
    re.IGNORECASE,
)
_UNKNOWN_COLUMN = re.compile(r'no such column: "?([^"]*)')


def needed_by(sql: str) -> Version:
    """The oldest SQLite that has all that the query uses, as far as its text shows."""
    code = code_of(sql)
    needs = [_VERSIONS[(match.lastindex or 1) - 1] for match in _ADDITION.finditer(code)]
    needs += [version for version, pattern in _DATE_ADDITIONS.items() if pattern.search(sql)]
    if _orders_inside_a_call(code):
        needs.append(_ORDERED_AGGREGATE)
    return max(needs, default=ANY)


def is_too_new(sql: str) -> bool:
    """Whether the query uses something that our SQLite does not have yet."""
    return needed_by(sql) > OURS


def may_run_elsewhere(sql: str, error: str) -> bool:
    """Whether a query that failed here with this message might run on another installation."""
    if _LOCAL_ERROR.match(error) or is_too_new(sql):
        return True
    # Most builds take an unknown name in double quotes for a string, and some refuse it.
    column = _UNKNOWN_COLUMN.match(error)
    return column is not None and f'"{column[1]}"' in sql


def _orders_inside_a_call(code: str) -> bool:
    """As in group_concat(name ORDER BY age)."""
    is_call = [False]
    for match in _CALL_PART.finditer(code):
        part = match[0].lower()
        if "(" in part:
            name = part.partition("(")[0].strip()
            is_call.append(bool(name) and name not in _WINDOW_OPENERS)
        elif part != ")":
            if is_call[-1]:
                return True
        elif len(is_call) > 1:
            is_call.pop()
    return False
