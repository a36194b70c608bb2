"""A trainer's log of rollouts: how many were correct at each step, and whether their rewards are FINER-SQL's."""

from collections.abc import Iterator, Sequence
from statistics import fmean
from typing import Any, NamedTuple

from replay.findings import Findings, check
from replay.sql import finer
from replay.sql.predictions import Logged
from replay.sql.scoring import GradedQuestion
from replay.trust import Basis, nothing_to_check
from replay.wording import count

REWARD_SLACK = 1e-3
"""A log may hold its rewards as floats of 32 bits, or rounded to three decimals."""


class _Rollout(NamedTuple):
    graded: GradedQuestion
    candidate: int
    logged: Logged


def _rollouts(graded: Sequence[GradedQuestion]) -> Iterator[_Rollout]:
    for each in graded:
        for candidate, logged in enumerate(each.prediction.logged):
            yield _Rollout(each, candidate, logged)


def rollouts_section(graded: Sequence[GradedQuestion]) -> dict[str, Any]:
    """The totals of all rollouts by BIRD's rule, and those of each step."""
    rollouts = list(_rollouts(graded))
    by_step: dict[int, list[_Rollout]] = {}
    for rollout in rollouts:
        if rollout.logged.step is not None:
            by_step.setdefault(rollout.logged.step, []).append(rollout)
    return _totals(rollouts) | {"by_step": [{"step": step, **_totals(by_step[step])} for step in sorted(by_step)]}


def _totals(rollouts: list[_Rollout]) -> dict[str, Any]:
    correct = sum(each.graded.official_grade(each.candidate).matches for each in rollouts)
    rewards = [each.logged.reward for each in rollouts if each.logged.reward is not None]
    return {
        "rollouts": len(rollouts),
        "correct": correct,
        "accuracy": 100 * correct / len(rollouts),
        "logged_reward": fmean(rewards) if rewards else None,
    }


@check("sql.rewards")
def check_rewards(found: Findings, graded: Sequence[GradedQuestion], bonus: finer.AtomicBonus) -> str:
    """Each logged reward lies in the range that FINER-SQL's rule gives.

    One that does not is only a doubt, since the log does not say how the trainer was set up.
    """
    rewarded = [each for each in _rollouts(graded) if each.logged.reward is not None]
    if not rewarded:
        raise nothing_to_check("the log has no number under reward_fn, total_reward or reward")
    outside = [each for each in rewarded if not _is_possible(each, bonus)]
    if outside:
        first = outside[0]
        low, high = first.graded.reward_range(first.candidate, bonus)
        expected = f"{low:g}" if low == high else f"{low:g} to {high:g}"
        step = "" if first.logged.step is None else f" at step {first.logged.step}"
        found.note(
            Basis.INFERENCE,
            f"FINER-SQL's rule does not give {len(outside):,} of {count(len(rewarded), 'logged reward')}: "
            f"for question {first.graded.label}{step} expected {expected}, found {first.logged.reward:g}. "
            "A memory reward, another gold cache or a sandbox that failed could do that",
        )
    return f"{count(len(rewarded), 'logged reward')} within what FINER-SQL's rule gives"


def _is_possible(rollout: _Rollout, bonus: finer.AtomicBonus) -> bool:
    reward = rollout.logged.reward or 0.0
    # Without the completion, we cannot see whether its format was bad.
    if reward == finer.BAD_FORMAT_REWARD and not rollout.graded.prediction.completions:
        return True
    low, high = rollout.graded.reward_range(rollout.candidate, bonus)
    return low - REWARD_SLACK <= reward <= high + REWARD_SLACK
