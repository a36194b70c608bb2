"""How well two updates of the same weights agree. Only weights that moved in either count: the rest agree trivially."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from replay.bf16 import Array, sum_of_squares


def _count(values: Array) -> int:
    """How many are not zero. numpy counts booleans several times as fast as floats."""
    return int(np.count_nonzero(values if values.dtype == bool else values != 0))


def _change(base: Array, new: Array) -> Array:
    with np.errstate(all="ignore"):
        change = new.astype(np.float64)
        change -= base
    return change if np.isfinite(change).all() else np.nan_to_num(change, posinf=0, neginf=0)


@dataclass(frozen=True)
class Tally:
    moved: int = 0
    differing: int = 0
    moved_first: int = 0
    moved_second: int = 0
    product: float = 0.0
    first_size: float = 0.0
    second_size: float = 0.0
    both: int = 0
    """Weights that moved in both updates."""
    opposed: int = 0
    """Of those, the ones that moved in opposite directions."""
    large_gradient: int = 0
    """Weights that moved in both, under a gradient too large for noise to reverse."""
    large_gradient_opposed: int = 0

    @classmethod
    def of(cls, base: Array, first: Array, second: Array, has_large_gradient: Array | None = None) -> "Tally":
        has_moved = (first != base) | (second != base)
        at = slice(None) if has_moved.all() else np.flatnonzero(has_moved)
        base, first, second = base[at], first[at], second[at]
        first_change = _change(base, first)
        second_change = _change(base, second)
        products = first_change * second_change
        in_both = products != 0
        is_opposed = products < 0
        is_large = np.zeros_like(in_both) if has_large_gradient is None else has_large_gradient[at]
        return cls(
            moved=len(base),
            differing=_count(first != second),
            moved_first=_count(first_change),
            moved_second=_count(second_change),
            product=float(products.sum()),
            first_size=sum_of_squares(first_change),
            second_size=sum_of_squares(second_change),
            both=_count(in_both),
            opposed=_count(is_opposed),
            large_gradient=_count(in_both & is_large),
            large_gradient_opposed=_count(is_opposed & is_large),
        )

    def __add__(self, other: "Tally") -> "Tally":
        return Tally(*(mine + theirs for mine, theirs in zip(vars(self).values(), vars(other).values(), strict=True)))

    def scaled(self, factor: float) -> "Tally":
        """As if over that many times the weights."""
        return Tally(
            *(round(each * factor) if isinstance(each, int) else each * factor for each in vars(self).values())
        )

    @property
    def agreement(self) -> float:
        return 1 - self.differing / self.moved if self.moved else 1.0

    @property
    def cosine(self) -> float:
        if not self.differing:
            return 1.0
        scale = math.sqrt(self.first_size) * math.sqrt(self.second_size)
        return max(-1.0, min(1.0, self.product / scale)) if scale else 0.0

    @property
    def unexplained(self) -> float:
        """The share of one update's length that does not lie along the other."""
        return math.sqrt(1 - max(0.0, self.cosine) ** 2)

    @property
    def distance(self) -> float:
        return math.sqrt(max(0.0, self.first_size + self.second_size - 2 * self.product))

    def figures(self) -> dict[str, Any]:
        return {
            "moved": self.moved,
            "differing": self.differing,
            "agreement": self.agreement,
            "update_cosine": self.cosine,
            "unexplained": self.unexplained,
        }
