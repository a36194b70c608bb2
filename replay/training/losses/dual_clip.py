"""Dual-clip PPO as a mean over each row's tokens, with a k3 KL penalty, and optionally on the sampler's support.

Shapes: K kept output tokens, N top logits of each.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from replay.bf16 import Array
from replay.training.derail import Derail, kept_tokens
from replay.training.plan import Scorer, objective_key
from replay.training.rows import Readout, Row, RowLoss, Scores, TokenRow, mean

LOG_RATIO_LIMIT = 20.0
K3_LIMIT = 10.0
"""Both clamps are verl's."""


@dataclass(frozen=True)
class Support:
    """The policy term is renormalised over the tokens that the sampler could have drawn."""

    temperature: float
    top_k: int
    top_p: float

    def logq(self, top_logits_KN: Array) -> Array:
        """Log-probs within the top-k, then top-p, set. Minus infinity outside it."""
        scaled_KN = (top_logits_KN - top_logits_KN[:, :1]) / self.temperature
        weight_KN = np.exp(scaled_KN)
        p_KN = weight_KN / weight_KN.sum(axis=1, keepdims=True)
        kept_KN = p_KN.cumsum(axis=1) - p_KN < self.top_p
        log_total_K1 = np.log((weight_KN * kept_KN).sum(axis=1, keepdims=True))
        return np.where(kept_KN, scaled_KN - log_total_K1, -np.inf)


@dataclass(frozen=True)
class DualClipLoss:
    clip_ratio: float
    dual_clip: float
    kl: float = 0.0
    support: Support | None = None
    derail: Derail | None = None
    finds_derails: bool = False
    """If not, each row is cut where it says that it derails."""

    @property
    def readout(self) -> Readout:
        return Readout(top_k=self.support.top_k if self.support else 0)

    def prepare(self, rows: Sequence[Row], scorer: Scorer) -> list["DualClipObjective"]:
        """Cut derailed rows, then score what is left under the reference. For one update, whose ratios are 1."""
        if self.derail and self.finds_derails:
            rows = self.derail.find(rows, scorer)
        tokens = [row.tokens.cut(kept_tokens(len(row.tokens.targets), row.derail_index, self.derail)) for row in rows]
        references: Sequence[Array | None] = [None] * len(rows)
        if self.kl:
            references = [scores.logp_K for scores in scorer.reference(tokens, Readout())]
        return [
            DualClipObjective(self, each, row.advantage, reference_K)
            for row, each, reference_K in zip(rows, tokens, references, strict=True)
        ]

    def clipped(self, log_ratio_K: Array, advantage: float) -> tuple[Array, Array]:
        """The policy loss of each token, and its slope in the log-prob."""
        ratio_K = np.exp(log_ratio_K.clip(-LOG_RATIO_LIMIT, LOG_RATIO_LIMIT))
        plain_K = -advantage * ratio_K
        loss_K = np.maximum(plain_K, -advantage * ratio_K.clip(1 - self.clip_ratio, 1 + self.clip_ratio))
        if advantage < 0:
            loss_K = np.minimum(loss_K, -advantage * self.dual_clip)
        is_free_K = (loss_K == plain_K) & (np.abs(log_ratio_K) <= LOG_RATIO_LIMIT)
        return loss_K, np.where(is_free_K, plain_K, 0)


def k3(logp_K: Array, reference_K: Array) -> tuple[Array, Array]:
    """The k3 estimate of KL for each token, and its slope in log p, which is 0 where it is clamped."""
    gap_K = reference_K.astype(logp_K.dtype) - logp_K
    clamped_K = gap_K.clip(-LOG_RATIO_LIMIT, LOG_RATIO_LIMIT)
    ratio_K = np.exp(clamped_K)
    value_K = ratio_K - clamped_K - 1
    is_free_K = (clamped_K == gap_K) & (value_K <= K3_LIMIT)
    return value_K.clip(-K3_LIMIT, K3_LIMIT), np.where(is_free_K, 1 - ratio_K, 0)


@dataclass(frozen=True, eq=False)
class DualClipObjective:
    rule: DualClipLoss
    tokens: TokenRow
    advantage: float
    reference_K: Array | None = None
    old_K: Array | None = None
    """Minus infinity where the token was outside the old policy's support."""

    @property
    def has_gradient(self) -> bool:
        return self.advantage != 0 or self.reference_K is not None

    @property
    def key(self) -> str:
        return objective_key((self.rule, self.advantage), self.reference_K, self.old_K)

    def __call__(self, scores: Scores, weight: float) -> RowLoss:
        if self.rule.support is None:
            policy = self._on_vocabulary(scores, weight)
        else:
            policy = self._on_support(scores, weight, self.rule.support)
        loss = policy.loss
        dlogp_K = policy.dlogp_K
        k3_mean = None
        if self.reference_K is not None:
            k3_K, k3_slope_K = k3(scores.logp_K, self.reference_K)
            k3_mean = mean(k3_K)
            loss += self.rule.kl * k3_mean
            dlogp_K += k3_slope_K * (weight * self.rule.kl / len(k3_K))
        is_empty = policy.is_empty and self.reference_K is None
        return replace(policy, loss=weight * loss, dlogp_K=dlogp_K, k3_mean=k3_mean, is_empty=is_empty)

    def _on_vocabulary(self, scores: Scores, weight: float) -> RowLoss:
        """The policy term. Its slopes are weighted, and its loss is not yet."""
        logp_K = scores.logp_K
        log_ratio_K = np.zeros_like(logp_K) if self.old_K is None else logp_K - self.old_K
        loss_K, slope_K = self.rule.clipped(log_ratio_K, self.advantage)
        return RowLoss(mean(loss_K), slope_K * (weight / len(logp_K)), np.zeros_like(scores.top_logits_KN))

    def _on_support(self, scores: Scores, weight: float, support: Support) -> RowLoss:
        """The same on the support. A token that has left it since the pre-pass adds no loss, but still divides."""
        logq_KN = support.logq(scores.top_logits_KN)
        drawn_KN = (scores.top_ids_KN == self.tokens.targets[:, None]) & np.isfinite(logq_KN)
        inside_K = drawn_KN.any(axis=1)
        counted_K = inside_K if self.old_K is None else np.isfinite(self.old_K)
        active_K = inside_K & counted_K
        log_ratio_K = np.zeros_like(scores.logp_K)
        if self.old_K is not None:
            log_ratio_K[active_K] = logq_KN[active_K][drawn_KN[active_K]] - self.old_K[active_K]
        loss_K, slope_K = self.rule.clipped(log_ratio_K, self.advantage)
        divisor = max(int(counted_K.sum()), 1)
        scale_K = np.where(active_K, slope_K, 0) * (weight / divisor / support.temperature)
        return RowLoss(
            loss=float(loss_K[active_K].sum(dtype=np.float64)) / divisor,
            dlogp_K=np.zeros_like(scores.logp_K),
            dtop_KN=scale_K[:, None] * (drawn_KN - np.exp(logq_KN)),
            outside_tokens=int((~inside_K).sum()),
            logq_mean=mean(logq_KN[drawn_KN]) if inside_K.any() else None,
            is_empty=not counted_K.any(),
        )
