"""How well two updates of the same weights agree. Only weights that moved in either count: the rest agree trivially."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from replay.bf16 import Array, sum_of_squares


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
    loud: int = 0
    """Weights that moved in both, under a gradient too large for noise to reverse."""
    loud_opposed: int = 0

    @classmethod
    def of(cls, base: Array, first: Array, second: Array, is_loud: Array | None = None) -> "Tally":
        at = np.flatnonzero((first != base) | (second != base))
        with np.errstate(all="ignore"):
            a, b = (np.nan_to_num(x[at].astype(np.float64) - base[at], posinf=0, neginf=0) for x in (first, second))
        products = a * b
        loud = products[is_loud[at]] if is_loud is not None else products[:0]
        counts = (first[at] != second[at], a, b, products, products < 0, loud, loud < 0)
        differing, in_first, in_second, *rest = (int(np.count_nonzero(each)) for each in counts)
        sums = float(products.sum()), sum_of_squares(a), sum_of_squares(b)
        return cls(len(at), differing, in_first, in_second, *sums, rest[0], rest[1], rest[2], rest[3])

    def __add__(self, other: "Tally") -> "Tally":
        return Tally(*(mine + theirs for mine, theirs in zip(vars(self).values(), vars(other).values(), strict=True)))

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
