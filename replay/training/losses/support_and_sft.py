"""Dual-clip PPO on the sampler's support over many updates, beside rows that are simply imitated.

A rewarded row's ratios divide by its log-probs at the start of the stage, and its divisor is fixed there too.
Shapes: K output tokens, N top logits of each.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from replay.bf16 import Array
from replay.training.derail import Derail, is_liable, kept_tokens
from replay.training.losses.dual_clip import DualClipLoss, DualClipObjective, Support
from replay.training.plan import RowObjective, Scorer, objective_key
from replay.training.rows import Readout, Row, RowLoss, Scores, TokenRow, mean

DERAIL_MARGIN = 0.3
"""How far a noisy trainer's mean log-prob over a window may be from ours."""
FAR_CUT = 1.5
"""A cut is unsure if, within that margin, it can change a row's divisor by this factor."""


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
        olds: dict[Row, OldPolicy] = {}
        if not scorer.is_first_update:
            scored = scorer.policy([row.tokens for row in rewarded], self.readout, "Scoring the old policy")
            olds = {row: self.old_policy(row, each).trimmed() for row, each in zip(rewarded, scored, strict=True)}
        return [
            SftObjective(row.tokens, self.sft_weight)
            if row.is_imitated
            else RewardedObjective(self, row, olds.get(row))
            for row in rows
        ]

    def old_policy(self, row: Row, scores: Scores) -> "OldPolicy":
        is_target_KN = scores.top_ids_KN == row.tokens.targets[:, None]
        logq_K = np.where(is_target_KN, self.support.logq(scores.top_logits_KN), -np.inf).max(axis=1)
        if not is_liable(row):
            return OldPolicy(logq_K)

        def kept(shift: float) -> int:
            rule = replace(self.derail, threshold=self.derail.threshold + shift)
            return kept_tokens(len(logq_K), rule.index(scores.logp_K), rule)

        fewest, most = (int(np.isfinite(logq_K[: kept(shift)]).sum()) for shift in (DERAIL_MARGIN, -DERAIL_MARGIN))
        logq_K[kept(0) :] = -np.inf
        return OldPolicy(logq_K, max(fewest, 1) if most > FAR_CUT * fewest else None)


@dataclass(frozen=True, eq=False)
class OldPolicy:
    logq_K: Array
    """Minus infinity outside the support, and after a derail's cut."""
    least_divisor: int | None = None
    """Set if rounding could move that cut far."""

    def trimmed(self) -> "OldPolicy":
        """Without the tail that does not count, and so need not be run again."""
        needed = int(np.flatnonzero(np.isfinite(self.logq_K)).max(initial=0)) + 1
        return replace(self, logq_K=self.logq_K[:needed])


@dataclass(frozen=True, eq=False)
class RewardedObjective:
    rule: SupportAndSft
    row: Row
    old: OldPolicy | None
    """None in the first update of a stage, where the old policy is the present one."""

    @property
    def tokens(self) -> TokenRow:
        return self.row.tokens.cut(len(self.old.logq_K)) if self.old else self.row.tokens

    @property
    def has_gradient(self) -> bool:
        return self.old is None or bool(np.isfinite(self.old.logq_K).any())

    @property
    def key(self) -> str:
        return objective_key((self.rule, self.row.advantage, self.row.capped), self.old.logq_K if self.old else None)

    def __call__(self, scores: Scores, weight: float) -> RowLoss:
        rule, advantage = self.rule, self.row.advantage
        old = self.old or rule.old_policy(self.row, scores)
        clipped = DualClipLoss(rule.clip_ratio, rule.dual_clip, support=rule.support)
        loss = DualClipObjective(clipped, self.tokens, advantage, old_K=old.logq_K)(scores, weight)
        whole_slope = weight * advantage / rule.support.temperature
        newcomer = (whole_slope / (int(np.isfinite(old.logq_K).sum()) + 1)) ** 2
        return replace(
            loss,
            token_swing=max(newcomer, float(loss.squared_slopes_K().max())),
            cut_swing=whole_slope**2 / old.least_divisor if old.least_divisor else 0.0,
        )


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
        loss = -scale * mean(scores.logp_K)
        return RowLoss(loss, dlogp_K, np.zeros_like(scores.top_logits_KN), miss_K=-np.expm1(scores.logp_K))
