"""From a rollout's score to its reward, its advantage and its share of the objective."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

SPREAD_EPS = 1e-6


@dataclass(frozen=True)
class Overlong:
    """A penalty that grows linearly from `start` tokens to `end`, which is also the output cap."""

    start: int
    end: int
    penalty: float

    def reward(self, score: float, length: int) -> float:
        excess = (length - self.start) / (self.end - self.start)
        return score - self.penalty * min(max(excess, 0.0), 1.0)


@dataclass(frozen=True)
class Weighting:
    """How much each rollout counts, and in which direction."""

    loss_scale: float
    centering: str = "mean"
    """mean, none or group_norm."""
    advantage_clip: float | None = None
    token_mean: bool = False

    def advantages(self, rewards: Sequence[float]) -> list[float]:
        """Of one group, in fp32 as the trainer takes them."""
        advantages = np.asarray(rewards, np.float32)
        if len(rewards) > 1 and self.centering != "none":
            spread = np.float32(1)
            if self.centering == "group_norm":
                spread = advantages.std(ddof=1) + np.float32(SPREAD_EPS)
            advantages = (advantages - advantages.mean()) / spread
        if self.advantage_clip is not None:
            advantages = advantages.clip(-self.advantage_clip, self.advantage_clip)
        return advantages.tolist()

    def row_weights(self, lengths: Sequence[int]) -> list[float]:
        """Each row's share of the objective, from the full output lengths."""
        total = sum(lengths)
        return [self.loss_scale * (length / total if self.token_mean else 1 / len(lengths)) for length in lengths]
