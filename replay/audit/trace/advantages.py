"""Stage `advantages`: from the recorded rewards to the advantage that each row trained with.

Shapes: R rows of the step.
"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from replay.audit.step import Trace
from replay.audit.trace import gaps
from replay.bf16 import Array
from replay.checkpoints.tensors import UNIT_ROUNDOFF
from replay.findings import Attempt, Findings, check, contrast
from replay.training.advantages import GroupAdvantages
from replay.trust import CannotRunError
from replay.wording import count

TOLERANCE = 32 * UNIT_ROUNDOFF["F32"]
"""A sum, a mean, a deviation and a quotient in fp32, whose order differs by library."""

Variation = Callable[[GroupAdvantages], GroupAdvantages]
NEAR_MISSES: dict[str, Variation] = {
    "scale_rewards=none": lambda rule: replace(rule, scale="none"),
    "scale_rewards=batch": lambda rule: replace(rule, scale="batch"),
    "scale_rewards=group": lambda rule: replace(rule, scale="group"),
    "reward_weights ignored": lambda rule: replace(rule, reward_weights=None),
    "the other multi_objective_aggregation": lambda rule: replace(rule, normalises_first=not rule.normalises_first),
    "the population's deviation in place of the sample's": lambda rule: replace(rule, degrees_lost=0),
    "a smaller epsilon beside the deviation than 1e-4": lambda rule: replace(rule, eps=1e-8),
    "no baseline": lambda rule: replace(rule, centres=False),
    "another rule for rollouts with no reward": lambda rule: replace(rule, skips_unscored=not rule.skips_unscored),
}


def _expected(trace: Trace, vary: Variation = lambda rule: rule) -> tuple[Array, Array]:
    """Each row's advantage, and the gap that rounding allows."""
    expected_R = np.zeros(len(trace.rows))
    allowed_R = np.zeros(len(trace.rows))
    for rewards in trace.rewards():
        advantage_N, magnified_N = vary(rewards.rule())(rewards.rewards_NF)
        rows = list(rewards.places)
        places = list(rewards.places.values())
        expected_R[rows] = advantage_N[places]
        allowed_R[rows] = TOLERANCE * magnified_N[places]
    return expected_R, allowed_R


def has_signal(trace: Trace) -> bool:
    """Whether any token should have a gradient. Equal rewards can leave an advantage that is only rounding."""
    advantages_R = np.array([each.row.advantage for each in trace.rows])
    expected_R, allowed_R = Attempt(lambda: _expected(trace)).or_none() or (advantages_R, np.zeros_like(advantages_R))
    has_tokens_R = np.array([len(each.row.tokens.targets) > 0 for each in trace.rows])
    return bool((has_tokens_R & ((np.abs(expected_R) > allowed_R) | bool(trace.kl))).any())


@check("advantages.values")
def values(found: Findings, trace: Trace) -> str:
    """Each advantage follows from its group's rewards."""
    if any(np.isinf(rewards.rewards_NF).any() for rewards in trace.rewards()):
        raise CannotRunError("a reward is infinite, so its group has no advantages")
    theirs_R = np.array([each.row.advantage for each in trace.rows])
    expected_R, allowed_R = _expected(trace)
    excess_R = gaps.excess(theirs_R, expected_R, allowed_R)
    worst = int(excess_R.argmax())
    if excess_R[worst] > 1:
        causes = [
            name for name, vary in NEAR_MISSES.items() if gaps.excess(theirs_R, *_expected(trace, vary)).max() <= 1
        ]
        factor = gaps.best_factor(theirs_R, expected_R)
        if not causes and gaps.excess(theirs_R, factor * expected_R, abs(factor) * allowed_R).max() <= 1:
            causes = gaps.name_factor(factor)
        text = contrast(f"{trace.rows[worst].name}: advantage", float(expected_R[worst]), float(theirs_R[worst]))
        wrong = int((excess_R > 1).sum())
        gaps.note(
            found, f"{text} ({wrong:,} of {count(len(theirs_R), 'row')} differ)", excess_R[worst], causes, TOLERANCE
        )
    return f"{count(len(theirs_R), 'advantage')} follow from the rewards"
