"""The GRPO loss of one rollout, and its slope in the model's outputs.

Shapes: K kept output tokens, N top logits of each.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from replay.bf16 import Array
from replay.training.batch import Scores, TokenRow
from replay.training.recipe import Objective, Support

LOG_RATIO_LIMIT = 20.0
K3_LIMIT = 10.0


def dual_clip_ppo(log_ratio_K: Array, advantage: float, objective: Objective) -> tuple[Array, Array]:
    """The policy loss of each token and its slope in log p. One PPO epoch makes every ratio 1."""
    ratio_K = np.exp(log_ratio_K.clip(-LOG_RATIO_LIMIT, LOG_RATIO_LIMIT))
    plain_K = -advantage * ratio_K
    loss_K = np.maximum(plain_K, -advantage * ratio_K.clip(1 - objective.clip_ratio, 1 + objective.clip_ratio))
    if advantage < 0:
        loss_K = np.minimum(loss_K, -advantage * objective.dual_clip)
    return loss_K, np.where(loss_K == plain_K, plain_K, 0)


def k3(logp_K: Array, reference_K: Array) -> tuple[Array, Array]:
    """The k3 estimate of KL for each token and its slope in log p, which is 0 where it is clamped."""
    gap_K = reference_K.astype(logp_K.dtype) - logp_K
    x_K = gap_K.clip(-LOG_RATIO_LIMIT, LOG_RATIO_LIMIT)
    ratio_K = np.exp(x_K)
    value_K = ratio_K - x_K - 1
    return value_K.clip(-K3_LIMIT, K3_LIMIT), np.where((x_K == gap_K) & (value_K <= K3_LIMIT), 1 - ratio_K, 0)


def support_logq(top_logits_KN: Array, rule: Support) -> Array:
    """Log-probs renormalised over the top-k, then top-p, set. Minus infinity outside it."""
    scaled_KN = (top_logits_KN - top_logits_KN[:, :1]) / rule.temperature
    weight_KN = np.exp(scaled_KN)
    p_KN = weight_KN / weight_KN.sum(axis=1, keepdims=True)
    kept_KN = p_KN.cumsum(axis=1) - p_KN < rule.top_p
    return np.where(kept_KN, scaled_KN - np.log((weight_KN * kept_KN).sum(axis=1, keepdims=True)), -np.inf)


def row_weights(lengths: Sequence[int], objective: Objective) -> list[float]:
    """Each row's share of the objective, from the full output lengths."""
    total = sum(lengths)
    return [objective.loss_scale * (n / total if objective.token_mean else 1 / len(lengths)) for n in lengths]


@dataclass(frozen=True, eq=False)
class RowLoss:
    loss: float
    logp_mean: float
    k3_mean: float | None
    outside_tokens: int | None
    logq_mean: float | None
    dlogp_K: Array
    dtop_KN: Array


@dataclass(frozen=True, eq=False)
class RowObjective:
    row: TokenRow
    objective: Objective
    advantage: float
    weight: float
    reference_K: Array | None

    @property
    def top_k(self) -> int:
        return self.objective.support.top_k if self.objective.support else 0

    @property
    def has_gradient(self) -> bool:
        return self.weight != 0 and (self.advantage != 0 or self.reference_K is not None)

    def __call__(self, scores: Scores) -> RowLoss:
        logp_K, support = scores.logp_K, self.objective.support
        policy_K, slope_K = dual_clip_ppo(np.zeros_like(logp_K), self.advantage, self.objective)
        dlogp_K, dtop_KN = np.zeros_like(logp_K), np.zeros_like(scores.top_logits_KN)
        outside = logq_mean = k3_mean = None
        if support is None:
            loss = _mean(policy_K)
            dlogp_K += slope_K * (self.weight / len(logp_K))
        else:
            logq_KN = support_logq(scores.top_logits_KN, support)
            drawn_KN = (scores.top_ids_KN == self.row.targets[:, None]) & np.isfinite(logq_KN)
            inside_K = drawn_KN.any(axis=1)
            inside = int(inside_K.sum())
            outside, loss = len(logp_K) - inside, _mean(policy_K[inside_K])
            logq_mean = _mean(logq_KN[drawn_KN]) if inside else None
            scale_K = slope_K * inside_K * (self.weight / max(inside, 1) / support.temperature)
            dtop_KN += scale_K[:, None] * (drawn_KN - np.exp(logq_KN))
        if self.reference_K is not None:
            k3_K, k3_slope_K = k3(logp_K, self.reference_K)
            k3_mean = _mean(k3_K)
            loss += self.objective.kl * k3_mean
            dlogp_K += k3_slope_K * (self.weight * self.objective.kl / len(logp_K))
        return RowLoss(self.weight * loss, _mean(logp_K), k3_mean, outside, logq_mean, dlogp_K, dtop_KN)


def _mean(values: Array) -> float:
    return float(values.mean(dtype=np.float64)) if len(values) else 0.0
