"""Group-relative advantages from several reward functions.

Shapes: N rollouts in consecutive groups, G groups, S rollouts of a group, F reward functions.
"""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from replay.bf16 import Array


@dataclass(frozen=True)
class GroupAdvantages:
    group_size: int
    reward_weights: Sequence[float] | None = None
    scale: str = "group"
    """Whose deviation divides the advantages: group, batch or none."""
    normalises_first: bool = False
    """Each function's rewards are standardised in their group, then summed, then standardised over the batch."""
    skips_unscored: bool = True
    """A rollout that no function scored is left out of its group and gets 0. If not, its reward is 0."""
    centres: bool = True
    degrees_lost: int = 1
    """1 gives the sample deviation."""
    eps: float = 1e-4

    def __call__(self, rewards_NF: Array) -> tuple[Array, Array]:
        """The advantages, and how much each magnifies a relative error in the rewards. NaN is no score."""
        weights_F = np.ones(rewards_NF.shape[1]) if self.reward_weights is None else np.array(self.reward_weights)
        terms_NF = rewards_NF
        sizes_NF = np.abs(rewards_NF)
        if self.normalises_first:
            terms_NF, sizes_NF = self._standardised(terms_NF, sizes_NF, self.group_size, self.group_size)
        reward_N1 = np.nansum(terms_NF * weights_F, axis=1, keepdims=True)
        size_N1 = np.nansum(sizes_NF * np.abs(weights_F), axis=1, keepdims=True)
        if self.skips_unscored:
            reward_N1[np.isnan(rewards_NF).all(axis=1)] = np.nan
        batch = len(rewards_NF)
        if self.normalises_first:
            advantage_N1, size_N1 = self._standardised(reward_N1, size_N1, batch, batch)
        else:
            scale_over = {"group": self.group_size, "batch": batch, "none": None}[self.scale]
            advantage_N1, size_N1 = self._standardised(reward_N1, size_N1, self.group_size, scale_over)
        return np.nan_to_num(advantage_N1[:, 0]), np.nan_to_num(size_N1[:, 0])

    def _standardised(
        self, x_NF: Array, sizes_NF: Array, centre_over: int, scale_over: int | None
    ) -> tuple[Array, Array]:
        with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # Of groups with too few scores.
            mean_NF = np.nanmean(_runs(x_NF, centre_over), axis=1).repeat(centre_over, axis=0)
            largest_NF = np.nanmax(_runs(sizes_NF, centre_over), axis=1).repeat(centre_over, axis=0)
            centred_NF = x_NF - mean_NF if self.centres else x_NF
            if scale_over is None:
                return centred_NF, largest_NF
            spread_GF = np.nanstd(_runs(x_NF, scale_over), axis=1, ddof=self.degrees_lost)
        divisor_NF = spread_GF.repeat(scale_over, axis=0) + self.eps
        scaled_NF = centred_NF / divisor_NF
        return scaled_NF, largest_NF / divisor_NF * (1 + np.abs(np.nan_to_num(scaled_NF)))


def _runs(x_NF: Array, length: int) -> Array:
    return x_NF.reshape(-1, length, x_NF.shape[1])
