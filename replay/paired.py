"""The paired test that gates a candidate: on maths tasks in eras A and B, and on SQL questions."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import reduce
from operator import add


def plain_sum(values: Iterable[float]) -> float:
    """Left to right in doubles, as the publisher sums. Python 3.12's `sum` compensates, which can flip z > 0."""
    return reduce(add, values, 0.0)


def paired_z(differences: Sequence[float]) -> float:
    """The denominator is not centred, so this is not a t statistic."""
    squares = plain_sum(d * d for d in differences)
    return plain_sum(differences) / math.sqrt(squares) if squares else 0.0


def chance_above(z: float) -> float:
    """How often a candidate no better than the head scores above z, by the normal approximation."""
    return math.erfc(z / math.sqrt(2)) / 2


@dataclass(frozen=True)
class Thresholds:
    z_min: float
    z_inclusive: bool
    cap_max: float
    min_tasks: int

    def clears(self, z: float) -> bool:
        return z >= self.z_min if self.z_inclusive else z > self.z_min

    def z_reason(self, label: str, z: float) -> list[str]:
        return [] if self.clears(z) else [f"{label} {z:.3f} {'<' if self.z_inclusive else '<='} {self.z_min:.2f}"]

    def cap_reason(self, cap_rate: float | None) -> list[str]:
        if cap_rate is not None and cap_rate < self.cap_max:
            return []
        return [f"cap_rate {None if cap_rate is None else round(cap_rate, 4)} >= {self.cap_max:.2f}"]

    def count_reason(self, label: str, tasks: int) -> list[str]:
        return [] if tasks >= self.min_tasks else [f"{label}({tasks}<{self.min_tasks})"]


def sign_test(gained: int, lost: int) -> float:
    """The exact two-sided chance of a split at least this uneven, were each change a fair coin."""
    tail = sum(math.comb(gained + lost, k) for k in range(min(gained, lost) + 1))
    return min(1.0, 2 * tail / 2 ** (gained + lost))
