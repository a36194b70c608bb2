"""Top-k, then top-p sampling by the inverse CDF, seen from a token that is said to have been drawn.

Shapes: K tokens, N candidates of each.
"""

from dataclasses import dataclass

import numpy as np

from replay.bf16 import Array

TIED_CANDIDATES = 12
"""Read beyond the top k, since bf16 logits often tie there, and the lower id must win."""


@dataclass(frozen=True, eq=False)
class Places:
    """Where each token stands in the distribution that it should have come from."""

    table_K4: Array

    @property
    def q_K(self) -> Array:
        """Its probability. 0 outside the support."""
        return self.table_K4[:, 0]

    @property
    def start_K(self) -> Array:
        """The probability of all lower ids. A uniform from here to `q` further draws the token."""
        return self.table_K4[:, 1]

    @property
    def likelier_K(self) -> Array:
        """The probability of all likelier tokens. 1 outside the support."""
        return self.table_K4[:, 2]

    @property
    def depth_K(self) -> Array:
        """How far its logit lies below the lowest of the support, after the temperature."""
        return self.table_K4[:, 3]

    def hits(self, uniforms_K: Array) -> Array:
        """Whether each uniform draws its token."""
        return (self.start_K <= uniforms_K) & (uniforms_K < self.start_K + self.q_K)

    def misses(self, uniforms_K: Array) -> Array:
        """The distance from each uniform to its token's interval."""
        return np.maximum(self.start_K - uniforms_K, uniforms_K - self.start_K - self.q_K).clip(min=0)

    def ranks(self) -> Array:
        """The middle of each token's interval, if the likeliest came first. Fair draws average a half."""
        return self.likelier_K + self.q_K / 2


@dataclass(frozen=True)
class Sampler:
    temperature: float
    top_k: int
    top_p: float
    vocabulary: int | None = None
    """Ids from here on are never drawn. An output matrix is often padded beyond its tokenizer."""

    @property
    def candidates(self) -> int:
        """How many of the largest logits `places` needs."""
        return self.top_k + TIED_CANDIDATES

    def distribution(self, logits_KN: Array, ids_KN: Array) -> tuple[Array, Array, Array]:
        """The top k, likeliest first: their ids, their tempered logits and their probabilities."""
        order_KN = np.lexsort((ids_KN, -logits_KN), axis=1)[:, : self.top_k]
        ids_KN = np.take_along_axis(ids_KN, order_KN, axis=1)
        tempered_KN = np.take_along_axis(logits_KN, order_KN, axis=1).astype(np.float64) / self.temperature
        p_KN = np.exp(tempered_KN - tempered_KN[:, :1])
        p_KN /= p_KN.sum(axis=1, keepdims=True)
        kept_KN = np.where(p_KN.cumsum(axis=1) - p_KN < self.top_p, p_KN, 0)
        return ids_KN, tempered_KN, kept_KN / kept_KN.sum(axis=1, keepdims=True)

    def places(self, logits_KN: Array, ids_KN: Array, tokens_K: Array, token_logits_K: Array) -> Places:
        """From the largest logits at each position, in any order, and the logit of the token that stands there."""
        ids_KN, tempered_KN, q_KN = self.distribution(logits_KN, ids_KN)
        is_token_KN = ids_KN == tokens_K[:, None]
        q_K = (q_KN * is_token_KN).sum(axis=1)
        start_K = (q_KN * (ids_KN < tokens_K[:, None])).sum(axis=1)
        likelier_K = (q_KN * (is_token_KN.cumsum(axis=1) == 0)).sum(axis=1)
        lowest_K = np.where(q_KN > 0, tempered_KN, np.inf).min(axis=1)
        depth_K = (lowest_K - token_logits_K.astype(np.float64) / self.temperature).clip(min=0)
        return Places(np.stack([q_K, start_K, likelier_K, depth_K], axis=1))
