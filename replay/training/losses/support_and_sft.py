"""Dual-clip PPO on the sampler's support over many updates, beside rows that are simply imitated.

A rewarded row's ratios divide by its log-probs at the start of the stage, and its divisor is fixed there too.
Shapes: K output tokens, N top logits of each.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from replay.bf16 import Array
from replay.training.derail import Derail, is_liable, kept_tokens
from replay.training.losses.dual_clip import DualClipLoss, DualClipObjective, Support
from replay.training.plan import RowObjective, Scorer, objective_key
from replay.training.rows import Readout, Row, RowLoss, Scores, TokenRow, mean


@dataclass(frozen=True)
class SupportAndSft:
    clip_ratio: float
    dual_clip: float
    support: Support
    derail: Derail
    sft_weight: float

    @property
    def readout(self) -> Readout:
        return Readout(top_k=self.support.top_k)

    def prepare(self, rows: Sequence[Row], scorer: Scorer) -> list[RowObjective]:
        """A stage's first update needs no pre-pass, since its own forward pass is one."""
        rewarded = [row for row in rows if not row.is_imitated]
        objectives: dict[Row, RowObjective] = {row: FirstObjective(self, row) for row in rewarded}
        if not scorer.is_first_update:
            scored = scorer.policy([row.tokens for row in rewarded], self.readout, "Scoring the old policy")
            for row, scores in zip(rewarded, scored, strict=True):
                old_K = self.old_policy(row, scores)
                needed = int(np.flatnonzero(np.isfinite(old_K)).max(initial=0)) + 1
                objectives[row] = self.against(old_K[:needed], row.tokens.cut(needed), row.advantage)
        return [SftObjective(row.tokens, self.sft_weight) if row.is_imitated else objectives[row] for row in rows]

    def old_policy(self, row: Row, scores: Scores) -> Array:
        """Each target's log-prob within the support. Minus infinity outside it, and after a derail's cut."""
        is_target_KN = scores.top_ids_KN == row.tokens.targets[:, None]
        old_K = np.where(is_target_KN, self.support.logq(scores.top_logits_KN), -np.inf).max(axis=1)
        if is_liable(row):
            old_K[kept_tokens(len(old_K), self.derail.index(scores.logp_K), self.derail) :] = -np.inf
        return old_K

    def against(self, old_K: Array, tokens: TokenRow, advantage: float) -> DualClipObjective:
        rule = DualClipLoss(self.clip_ratio, self.dual_clip, support=self.support)
        return DualClipObjective(rule, tokens, advantage, old_K=old_K)


@dataclass(frozen=True, eq=False)
class FirstObjective:
    """A rewarded row in the first update of its stage, where the old policy is the present one."""

    rule: SupportAndSft
    row: Row

    has_gradient = True

    @property
    def tokens(self) -> TokenRow:
        return self.row.tokens

    @property
    def key(self) -> str:
        return objective_key((self.rule, self.row.advantage, self.row.capped))

    def __call__(self, scores: Scores, weight: float) -> RowLoss:
        old_K = self.rule.old_policy(self.row, scores)
        return self.rule.against(old_K, self.row.tokens, self.row.advantage)(scores, weight)


@dataclass(frozen=True, eq=False)
class SftObjective:
    """The mean of minus log p over the whole vocabulary."""

    tokens: TokenRow
    sft_weight: float

    has_gradient = True

    @property
    def key(self) -> str:
        return objective_key(("sft", self.sft_weight))

    def __call__(self, scores: Scores, weight: float) -> RowLoss:
        scale = weight * self.sft_weight
        dlogp_K = np.full_like(scores.logp_K, -scale / len(scores.logp_K))
        return RowLoss(-scale * mean(scores.logp_K), dlogp_K, np.zeros_like(scores.top_logits_KN))
