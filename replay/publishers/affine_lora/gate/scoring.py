"""A model's score against another's on the same tasks, as pure functions."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from statistics import NormalDist, median

from replay.publishers.affine_lora.record import Outcomes

TIE = 1e-12
"""A delta must be higher than another by more than this to count."""


@dataclass(frozen=True)
class Estimate:
    n: int
    delta: float
    se: float
    z: float
    new_rate: float = 0.0
    old_rate: float = 0.0


def tasks_run(outcomes: Outcomes) -> int:
    """How many tasks, anchors too, every sample reached."""
    return min(len(string.rstrip("-")) for string in outcomes)


def pass_shares(outcomes: Outcomes, positions: Sequence[int]) -> list[float]:
    """An error or a capped reply is no pass."""
    by_task = list(zip(*outcomes, strict=True))
    return [by_task[place].count("P") / len(outcomes) for place in positions]


def letter_rate(outcomes: Outcomes, positions: Sequence[int], letter: str) -> Fraction:
    """A plain count over all samples."""
    hits = sum([string[place] for place in positions].count(letter) for string in outcomes)
    return Fraction(hits, max(1, len(outcomes) * len(positions)))


def paired(weights: Sequence[float], new: Sequence[float], old: Sequence[float]) -> Estimate:
    """The weighted mean difference, with its centred standard error. If that is 0, so is z."""
    n = len(weights)
    if n == 0:
        return Estimate(0, 0.0, 0.0, 0.0)
    total = math.fsum(weights)

    def mean(values: Sequence[float]) -> float:
        return math.fsum(weight * value for weight, value in zip(weights, values, strict=True)) / total

    differences = [x - h for x, h in zip(new, old, strict=True)]
    delta = mean(differences)
    spread = math.fsum((weight * (d - delta)) ** 2 for weight, d in zip(weights, differences, strict=True))
    se = math.sqrt(n / (n - 1) * spread) / total if n > 1 else 0.0
    return Estimate(n, delta, se, delta / se if se else 0.0, mean(new), mean(old))


def estimate(weights: Sequence[float], new: Outcomes, old: Outcomes, positions: Sequence[int]) -> Estimate:
    """On those of these positions that the new model ran."""
    reached = tasks_run(new)
    ran = [place for place in positions if place < reached]
    return paired([weights[place] for place in ran], pass_shares(new, ran), pass_shares(old, ran))


def field_zs(
    weights: Sequence[float], head: Outcomes, field: Sequence[Outcomes], positions: Sequence[int]
) -> list[float]:
    """Each entry's z against each task's median over the head and the whole field."""
    shares = []
    for outcomes in (head, *field):
        reached = tasks_run(outcomes)
        shares.append(pass_shares(outcomes, [place for place in positions if place < reached]))
    longest = max(map(len, shares))
    medians = [median(model[task] for model in shares if task < len(model)) for task in range(longest)]
    drawn = [weights[place] for place in positions]
    return [paired(drawn[: len(model)], model, medians[: len(model)]).z for model in shares[1:]]


def drop_line(share: float, earlier_share: float, alpha: float, bar: float) -> float:
    """The z at or below which an entry is dropped at a look, after this share of the tasks."""
    spent = alpha * math.log((1 + (math.e - 1) * share) / (1 + (math.e - 1) * earlier_share))
    if not 0 < 1 - spent < 1:
        return -math.inf
    return bar * math.sqrt(share) - NormalDist().inv_cdf(1 - spent)


def is_confirmed(retest: Estimate, crown_z: float, bar: float | None) -> bool:
    """`bar` is None where a positive delta is enough."""
    return retest.delta > TIE and (bar is None or (retest.z > bar and crown_z > bar))
