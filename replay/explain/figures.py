"""Published numbers that only an explanation reads. One that makes no sense counts as absent."""

from typing import Any

from replay.schema import LARGEST_NUMBER


def number(value: Any, low: float = -LARGEST_NUMBER, high: float = LARGEST_NUMBER) -> float | None:
    """The value, if it is a number between these, ends included."""
    return value if type(value) in (int, float) and low <= value <= high else None


def rate(value: Any) -> float | None:
    return number(value, 0, 1)


def whole(value: Any) -> int | None:
    """A count. Some are published as floats."""
    found = number(value, 0, 2**53)
    return int(found) if found is not None and found == int(found) else None


def share(part: int | None, total: int | None) -> float | None:
    return part / total if part is not None and total and part <= total else None


def points(difference: float) -> str:
    """A difference of two rates in percentage points, with its sign."""
    # Adding 0.0 turns -0.0 into 0.0.
    return f"{round(100 * difference, 1) + 0.0:+.1f}"
