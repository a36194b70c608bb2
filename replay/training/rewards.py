"""Rewards, advantages and the derail cut."""

from collections.abc import Sequence

import numpy as np

from replay.bf16 import Array
from replay.training.batch import Batch, Rollout
from replay.training.recipe import Derail, Objective, Overlong, Recipe


def reward(score: float, length: int, rule: Overlong) -> float:
    return score - rule.penalty * min(max((length - rule.start) / (rule.end - rule.start), 0.0), 1.0)


def group_advantages(rewards: Sequence[float], objective: Objective) -> list[float]:
    advantages = np.asarray(rewards, np.float32)
    if len(rewards) > 1 and objective.centering != "none":
        spread = advantages.std(ddof=1) + np.float32(1e-6) if objective.centering == "group_norm" else np.float32(1)
        advantages = (advantages - advantages.mean()) / spread
    if objective.advantage_clip is not None:
        advantages = advantages.clip(-objective.advantage_clip, objective.advantage_clip)
    return advantages.tolist()


def group_rewards(batch: Batch, rule: Overlong) -> list[list[float]]:
    return [[reward(rollout.score, len(rollout.output), rule) for rollout in group] for group in batch.groups]


def batch_advantages(batch: Batch, recipe: Recipe) -> list[float]:
    groups = group_rewards(batch, recipe.overlong)
    return [advantage for rewards in groups for advantage in group_advantages(rewards, recipe.objective)]


def can_derail(rollout: Rollout, advantage: float, rule: Derail | None) -> bool:
    return rule is not None and rollout.capped and advantage < 0


def window_means(logp_K: Array, window: int) -> Array:
    """Entry i is the mean of the window that ends at token i + window - 1."""
    if len(logp_K) < window:
        return np.empty(0)
    return np.lib.stride_tricks.sliding_window_view(logp_K.astype(np.float64), window).mean(axis=1)


def derail_index(logp_K: Array, rule: Derail) -> int | None:
    below = np.flatnonzero(window_means(logp_K, rule.window) < rule.threshold)
    return int(below[0]) + rule.window - 1 if len(below) else None


def kept_tokens(length: int, index: int | None, rule: Derail | None) -> int:
    return length if index is None or rule is None else min(length, index + 1 + rule.tail)
