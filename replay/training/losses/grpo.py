"""The GRPO family: a policy term for each token, plus beta times a k3 estimate of KL, summed over a row's tokens.

The family's members also differ in what divides that sum, which is a row's weight in its minibatch.
Shapes: K output tokens.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from replay.bf16 import Array
from replay.training.plan import Scorer, objective_key
from replay.training.rows import Readout, Row, RowLoss, Scores, TokenRow, mean


@dataclass(frozen=True)
class ClippedRatio:
    """PPO's term. `delta` also caps the ratio where the advantage is negative."""

    low: float
    high: float
    delta: float = math.inf

    def __call__(self, log_ratio_K: Array, logp_K: Array, advantage: float) -> tuple[Array, Array]:
        """Each token's loss, and its slope in the log-prob. So for the other terms."""
        ratio_K = np.exp(log_ratio_K)
        capped_K = -advantage * np.minimum(ratio_K, self.delta)
        clipped_K = -advantage * ratio_K.clip(1 - self.low, 1 + self.high)
        loss_K = np.maximum(capped_K, clipped_K)
        return loss_K, np.where(loss_K == -advantage * ratio_K, loss_K, 0)


@dataclass(frozen=True)
class Cispo:
    """REINFORCE, weighted by a capped ratio that has no gradient."""

    cap: float

    def __call__(self, log_ratio_K: Array, logp_K: Array, advantage: float) -> tuple[Array, Array]:
        slope_K = -advantage * np.minimum(np.exp(log_ratio_K), self.cap)
        return slope_K * logp_K, slope_K


@dataclass(frozen=True)
class Sapo:
    """A sigmoid of the ratio in place of the clip."""

    positive_temperature: float
    negative_temperature: float

    def __call__(self, log_ratio_K: Array, logp_K: Array, advantage: float) -> tuple[Array, Array]:
        temperature = self.positive_temperature if advantage > 0 else self.negative_temperature
        ratio_K = np.exp(log_ratio_K)
        gate_K = 1 / (1 + np.exp(-temperature * (ratio_K - 1)))
        return -advantage * gate_K * 4 / temperature, -advantage * 4 * gate_K * (1 - gate_K) * ratio_K


@dataclass(frozen=True)
class Vespo:
    """REINFORCE, weighted by w^k exp(lambda (1 - w)) of the whole sequence's ratio w, which has no gradient."""

    positive_k: float
    positive_lambda: float
    negative_k: float
    negative_lambda: float

    LOG_LIMIT = 20.0
    LEAST_RATIO = 1e-8
    LEAST_LAMBDA = 1e-4

    def __call__(self, log_ratio_K: Array, logp_K: Array, advantage: float) -> tuple[Array, Array]:
        k = self.positive_k if advantage >= 0 else self.negative_k
        rate = max(self.positive_lambda if advantage >= 0 else self.negative_lambda, self.LEAST_LAMBDA)
        log_w = log_ratio_K.clip(-self.LOG_LIMIT, self.LOG_LIMIT).sum().clip(math.log(self.LEAST_RATIO), self.LOG_LIMIT)
        slope_K = np.full_like(logp_K, -advantage * np.exp(rate + k * log_w - rate * np.exp(log_w)))
        return slope_K * logp_K, slope_K


@dataclass(frozen=True)
class GrpoLoss:
    policy: ClippedRatio | Cispo | Sapo | Vespo
    ratio_level: Literal["token", "sequence"] = "token"
    """A sequence's log-ratio is the mean of its tokens'."""
    beta: float = 0.0
    kl_ratio: Literal["none", "token", "sequence"] = "none"
    """Which ratio multiplies k3, to correct its bias off the policy."""
    temperature: float = 1.0

    @property
    def readout(self) -> Readout:
        return Readout(temperature=self.temperature)

    def prepare(self, rows: Sequence[Row], scorer: Scorer) -> list["GrpoObjective"]:
        """Score the reference for rows that lack it. A row with no old log-probs is on the policy: its ratios are 1."""
        rows = list(rows)
        unscored = [number for number, row in enumerate(rows) if self.beta and row.reference_K is None]
        if unscored:
            scored = scorer.reference([rows[number].tokens for number in unscored], self.readout)
            for number, scores in zip(unscored, scored, strict=True):
                rows[number] = replace(rows[number], reference_K=scores.logp_K)
        return [GrpoObjective(self, row) for row in rows]


@dataclass(frozen=True, eq=False)
class GrpoObjective:
    rule: GrpoLoss
    row: Row

    @property
    def tokens(self) -> TokenRow:
        return self.row.tokens

    @property
    def has_gradient(self) -> bool:
        return self.row.advantage != 0 or self.rule.beta != 0

    @property
    def key(self) -> str:
        return objective_key((self.rule, self.row.advantage), self.row.old_logp_K, self.row.reference_K)

    def __call__(self, scores: Scores, weight: float) -> RowLoss:
        rule = self.rule
        row = self.row
        logp_K = scores.logp_K.astype(np.float64)
        log_ratio_K = np.zeros_like(logp_K) if row.old_logp_K is None else logp_K - row.old_logp_K
        log_ratios = {"token": log_ratio_K, "sequence": np.full_like(logp_K, mean(log_ratio_K))}
        # Under a sequence's ratio, each token has 1/K of the slope of each of K equal terms.
        loss_K, slope_K = rule.policy(log_ratios[rule.ratio_level], logp_K, row.advantage)
        k3_mean = None
        if rule.beta and row.reference_K is not None:
            gap_K = row.reference_K - logp_K
            k3_K = np.expm1(gap_K) - gap_K
            k3_slope_K = -np.expm1(gap_K)
            if rule.kl_ratio != "none":
                ratio_K = np.exp(log_ratios[rule.kl_ratio])
                through_ratio = k3_K if rule.kl_ratio == "token" else mean(k3_K)
                k3_slope_K = ratio_K * (k3_slope_K + through_ratio)
                k3_K = ratio_K * k3_K
            k3_mean = mean(k3_K)
            loss_K = loss_K + rule.beta * k3_K
            slope_K = slope_K + rule.beta * k3_slope_K
        dlogp_K = (weight * slope_K).astype(scores.logp_K.dtype)
        return RowLoss(weight * float(loss_K.sum()), dlogp_K, np.zeros_like(scores.top_logits_KN), k3_mean)
