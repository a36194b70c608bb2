"""How a candidate's answers changed against the head's, and which of the changes chance explains.

Samples of one task are not independent, so the unit is the task: each gives one difference between
the two sides' shares. Several changes are looked at together, so they share one allowance for a
false alarm.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import StrEnum
from statistics import NormalDist
from typing import NamedTuple

FALSE_ALARM_RATE = 0.05
"""How often, at most, a candidate no different from the head has any change called beyond noise."""
MAIN_SHARE = 0.5
"""The part of that rate that goes to the gate's own measure. The other changes split the rest."""
MIN_TASKS = 20
"""Our choice: with fewer, the normal approximation is not trusted."""
MANY_DIFFERENCES = 100
"""Our choice: above this effective number of tasks that differ (Kish's), their spread is trusted alone."""

CORRECT = "correct"
"""The gate's own measure."""


class Kind(StrEnum):
    """What a change is a change of."""

    ANSWERS = "answers"
    """The share of answers with one grade."""
    ENVIRONMENT = "environment"
    """The pass rate on one environment's tasks."""
    ANCHORS = "anchors"
    """The pass rate on a round's easy tasks."""
    RIVAL = "rival"
    """The pass rate against that of the entry that won, in the head's place."""


class Reading(StrEnum):
    BEYOND = "beyond noise"
    WITHIN = "within noise"
    UNTESTED = "untested"


class Tally(NamedTuple):
    """So many of so many answers."""

    hits: int
    answers: int

    @property
    def rate(self) -> float:
        return self.hits / self.answers


@dataclass(frozen=True)
class Change:
    """One rate of the candidate's, minus the head's."""

    kind: Kind
    measure: str
    change: float
    se: float | None
    """The standard error, were there no true change. None if it is not known."""
    tasks: int | None = None
    head: float | None = None
    candidate: float | None = None
    head_count: Tally | None = None
    candidate_count: Tally | None = None
    is_se_a_bound: bool = False
    """The true error may be smaller, so a change within it is not shown to be noise."""
    picked_from: int = 1
    """How many comparisons this one was chosen among, for being the largest."""
    noise: float | None = None
    """The largest change that is put down to chance. `with_noise` sets it."""

    @property
    def is_main(self) -> bool:
        return self.kind is Kind.ANSWERS and self.measure == CORRECT

    @property
    def is_testable(self) -> bool:
        return self.se is not None and (self.tasks is None or self.tasks >= MIN_TASKS)

    @property
    def reading(self) -> Reading:
        if self.noise is None:
            return Reading.UNTESTED
        if abs(self.change) > self.noise:
            return Reading.BEYOND
        return Reading.UNTESTED if self.is_se_a_bound else Reading.WITHIN


def paired_change(
    kind: Kind,
    measure: str,
    head: Sequence[Tally],
    candidate: Sequence[Tally],
    weights: Sequence[float],
    run_noise: float = 0.0,
) -> Change:
    """The weighted mean of the tasks' differences. There must be a task, and each needs an answer a side.

    Its variance is the differences' own spread, which allows for anything that a task's samples
    share. That is too small where a rare grade has turned up only on the side with more samples. So
    when few tasks differ, it is no less than that of dealing each task's answers to the sides at
    random. `run_noise` is the error that all tasks of one run share.
    """
    total_weight = math.fsum(weights)
    head_rate = candidate_rate = dealt = 0.0
    squares = []
    for weight, old, new in zip(weights, head, candidate, strict=True):
        share = weight / total_weight
        head_rate += share * old.rate
        candidate_rate += share * new.rate
        squares.append((share * (new.rate - old.rate)) ** 2)
        dealt += share**2 * _variance_if_dealt(old, new)
    variance = math.fsum(squares)
    if variance**2 <= MANY_DIFFERENCES * math.fsum(square**2 for square in squares):
        variance = max(variance, dealt)
    return Change(
        kind,
        measure,
        change=candidate_rate - head_rate,
        se=math.hypot(math.sqrt(variance), run_noise),
        tasks=len(weights),
        head=head_rate,
        candidate=candidate_rate,
        head_count=summed(head),
        candidate_count=summed(candidate),
    )


def _variance_if_dealt(head: Tally, candidate: Tally) -> float:
    """Of one task's difference, over every way of splitting its answers between the sides."""
    hits = head.hits + candidate.hits
    answers = head.answers + candidate.answers
    return hits * (answers - hits) / ((answers - 1) * head.answers * candidate.answers)


def summed(tallies: Sequence[Tally]) -> Tally:
    return Tally(sum(each.hits for each in tallies), sum(each.answers for each in tallies))


def change_of_totals(measure: str, head: Tally, candidate: Tally, tasks: int | None) -> Change:
    """For totals without their tasks. No task's squared difference exceeds the sum of its two shares."""
    return Change(
        Kind.ANSWERS,
        measure,
        change=candidate.rate - head.rate,
        se=math.sqrt((head.rate + candidate.rate) / tasks) if tasks else None,
        tasks=tasks,
        head=head.rate,
        candidate=candidate.rate,
        head_count=head,
        candidate_count=candidate,
        is_se_a_bound=True,
    )


def with_noise(changes: Sequence[Change]) -> list[Change]:
    """Each change with its margin of noise, by a weighted Bonferroni split of the false alarm rate."""
    others = sum(each.is_testable and not each.is_main for each in changes)
    has_main = any(each.is_testable and each.is_main for each in changes)
    main_share = (MAIN_SHARE if others else 1.0) if has_main else 0.0
    weighed = []
    for each in changes:
        noise = None
        if each.se is not None and each.is_testable:
            share = main_share if each.is_main else (1 - main_share) / others
            chance = FALSE_ALARM_RATE * share / each.picked_from
            noise = NormalDist().inv_cdf(1 - chance / 2) * each.se
        weighed.append(replace(each, noise=noise))
    return weighed
