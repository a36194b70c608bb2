"""Small helpers that keep messages short, uniform and free of secrets."""

import re
from collections.abc import Iterable
from datetime import UTC, datetime

# Each stops at the character that would start its next match, so that the work is linear.
_QUERY = re.compile(r"\?[^\s\"'<>?=]*=[^\s\"'<>]*")
_USERINFO = re.compile(r"(?<=://)[^/\s@:]*+:[^/\s@]*+@")


def redact(text: str) -> str:
    """Drop URL queries and passwords. A presigned query is a credential."""
    return _USERINFO.sub("", _QUERY.sub("", text))


def printable(text: str) -> str:
    """One line with no control characters, so that published text cannot steer a terminal."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def brief(value: object, limit: int = 70) -> str:
    """A value in at most `limit` characters."""
    text = f"{value:.9g}" if isinstance(value, float) else str(value)
    return text if len(text) <= limit else text[: limit - 3] + "..."


def join_truncated(items: Iterable[object], limit: int = 5, separator: str = ", ") -> str:
    """The first items, and how many more there are."""
    listed = [str(item) for item in items]
    more = f" and {len(listed) - limit:,} more" if len(listed) > limit else ""
    return separator.join(listed[:limit]) + more


def count(number: int, noun: str) -> str:
    """A number with its noun, in the plural if need be."""
    if number == 1:
        return f"1 {noun}"
    if re.search("[^aeiou]y$", noun):
        return f"{number:,} {noun[:-1]}ies"
    return f"{number:,} {noun}{'es' if noun.endswith(('tch', 'ss', 'sh')) else 's'}"


def sentence(text: str) -> str:
    """A clause with a capital and a full stop."""
    return f"{text[:1].upper()}{text[1:]}."


def size(number: float) -> str:
    """A number of bytes, in decimal units."""
    for unit, scale in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if number >= scale:
            return f"{number / scale:.1f} {unit}"
    return f"{number:.0f} bytes"


def moment(seconds: float) -> str:
    """A Unix time in UTC, to the second."""
    return datetime.fromtimestamp(seconds, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
