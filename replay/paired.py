"""The paired test that gates a candidate: on maths tasks in eras A and B, and on SQL questions.

The head and the candidate answer the same tasks. Each task gives one difference, the candidate's
pass rate minus the head's, and z measures how far those differences lean to one side.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from statistics import NormalDist


def plain_sum(values: Iterable[float]) -> float:
    """Sum left to right in doubles, as the publisher does.

    From Python 3.12 the built-in `sum` compensates for rounding, which can flip z > 0.
    """
    total = 0.0
    for value in values:
        total += value
    return total


def paired_z(differences: Sequence[float]) -> float:
    """sum(d) / sqrt(sum(d^2)). The denominator is not centred, so this is not a t statistic."""
    squares = plain_sum(d * d for d in differences)
    if not squares:
        return 0.0
    return plain_sum(differences) / math.sqrt(squares)


def chance_above(z: float) -> float:
    """How often a candidate no better than the head scores above z, by the normal approximation."""
    return math.erfc(z / math.sqrt(2)) / 2


def sign_test(gained: int, lost: int) -> float:
    """The exact two-sided chance of a split at least this uneven, were each change a fair coin."""
    changes = gained + lost
    tail = sum(math.comb(changes, k) for k in range(min(gained, lost) + 1))
    return min(1.0, 2 * tail / 2**changes)


def holm_adjusted(p_values: Sequence[float]) -> list[float]:
    """Holm's correction, in the order given. A level then bounds the chance of any false finding among them all."""
    adjusted = [1.0] * len(p_values)
    highest = 0.0
    for place, index in enumerate(sorted(range(len(p_values)), key=p_values.__getitem__)):
        highest = max(highest, (len(p_values) - place) * p_values[index])
        adjusted[index] = min(1.0, highest)
    return adjusted


def wilson_interval(successes: int, trials: int, confidence: float) -> tuple[float, float]:
    """Wilson's score interval for a share. Unlike the normal one, it stays within 0 and 1 and is never empty."""
    z = NormalDist().inv_cdf((1 + confidence) / 2)
    centre = successes + z * z / 2
    reach = z * math.sqrt(successes * (trials - successes) / trials + z * z / 4)
    scale = trials + z * z
    low = 0.0 if successes == 0 else (centre - reach) / scale
    high = 1.0 if successes == trials else (centre + reach) / scale
    return low, high


@dataclass(frozen=True)
class Thresholds:
    """What a candidate must meet to be GREEN.

    Each `*_reason` method gives one reason in the publisher's wording if its threshold is missed,
    and an empty list if it is met.
    """

    z_min: float
    z_inclusive: bool
    """Whether a z of exactly `z_min` passes."""
    cap_max: float
    """The share of answers that hit the token cap must stay under this."""
    min_tasks: int

    def clears(self, z: float) -> bool:
        """Whether z passes the bar."""
        return z >= self.z_min if self.z_inclusive else z > self.z_min

    def z_reason(self, label: str, z: float) -> list[str]:
        """The reason for RED, if z misses the bar."""
        if self.clears(z):
            return []
        relation = "<" if self.z_inclusive else "<="
        return [f"{label} {z:.3f} {relation} {self.z_min:.2f}"]

    def cap_reason(self, cap_rate: float | None) -> list[str]:
        """The reason for RED, if the cap rate is too high or unknown."""
        if cap_rate is not None and cap_rate < self.cap_max:
            return []
        shown = None if cap_rate is None else round(cap_rate, 4)
        return [f"cap_rate {shown} >= {self.cap_max:.2f}"]

    def count_reason(self, label: str, tasks: int) -> list[str]:
        """The reason for RED, if too few tasks were scored."""
        if tasks >= self.min_tasks:
            return []
        return [f"{label}({tasks}<{self.min_tasks})"]
