"""A row is one rollout as a loss sees it. A model scores its output tokens, and the loss answers with slopes.

Shapes: K output tokens that count, N top logits of each, D hidden.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from replay.bf16 import Array
from replay.training.sampler import Sampler


@dataclass(frozen=True, eq=False)
class TokenRow:
    """What a model scores: a prompt, then the output tokens that count."""

    tokens: Array
    prompt_length: int

    @classmethod
    def of(cls, prompt: Array, output: Array) -> "TokenRow":
        return cls(np.concatenate([prompt, output]).astype(np.int64), len(prompt))

    @property
    def targets(self) -> Array:
        return self.tokens[self.prompt_length :]

    def cut(self, kept: int) -> "TokenRow":
        """Layers are causal, so leaving out a masked tail changes nothing before it."""
        return TokenRow(self.tokens[: self.prompt_length + kept], self.prompt_length)


@dataclass(frozen=True, eq=False)
class Row:
    tokens: TokenRow
    advantage: float
    origin: str = ""
    """The file and field that it came from, for messages."""
    group: int = 0
    """Rollouts of one prompt share a group, and are consecutive."""
    capped: bool = False
    """Sampling stopped at the limit on output tokens."""
    derail_index: int | None = None
    old_logp_K: Array | None = None
    """From the weights that sampled the rollout, where the trainer kept them."""
    reference_K: Array | None = None
    """The KL reference's log-probs, where they are already known."""
    is_imitated: bool = False
    """An SFT row, which has no advantage."""


@dataclass(frozen=True)
class Readout:
    """What a loss needs from the output layer."""

    top_k: int = 0
    temperature: float = 1.0
    """It divides the logits before anything is read from them."""
    only_states: bool = False
    """The model stops before its output matrix."""
    sampler: Sampler | None = None
    """Also place each token in this sampler's distribution. No loss reads that."""


@dataclass(frozen=True, eq=False)
class Scores:
    """A model's view of one row."""

    logp_K: Array
    top_logits_KN: Array
    """The largest logits, in descending order."""
    top_ids_KN: Array
    states_KD: Array = field(default_factory=lambda: np.empty((0, 0)))
    """What the output matrix multiplies. It is given in place of the rest, if the readout asks for it."""
    places_K4: Array = field(default_factory=lambda: np.empty((0, 4)))
    """The table of `Places`, if the readout has a sampler."""

    @classmethod
    def of_states(cls, states_KD: Array) -> "Scores":
        return cls(np.empty(0), np.empty((0, 0)), np.empty((0, 0)), states_KD)

    def part(self, tokens: slice) -> "Scores":
        return Scores(
            self.logp_K[tokens], self.top_logits_KN[tokens], self.top_ids_KN[tokens], places_K4=self.places_K4[tokens]
        )

    @classmethod
    def join(cls, parts: Sequence["Scores"]) -> "Scores":
        return cls(
            np.concatenate([part.logp_K for part in parts]),
            np.concatenate([part.top_logits_KN for part in parts]),
            np.concatenate([part.top_ids_KN for part in parts]),
            places_K4=np.concatenate([part.places_K4 for part in parts]),
        )


@dataclass(frozen=True, eq=False)
class RowLoss:
    """One row's share of an update's loss, and its slope in each of the row's scores."""

    loss: float
    dlogp_K: Array
    dtop_KN: Array
    k3_mean: float | None = None
    outside_tokens: int | None = None
    """Of a loss on the sampler's support, as is the next."""
    logq_mean: float | None = None
    is_empty: bool = False
    """No token of the row counts. An update of such rows alone leaves the optimizer as it is."""
    token_swing: float = 0.0
    """The most, in squared slope, that one token can add or take away by crossing the edge of the support."""
    cut_swing: float = 0.0
    """The same for a derail's cut. It is 0 unless a small change of the log-probs would move the cut far."""
    miss_K: Array | float = 1.0
    """1 - p of each token: the share of a slope in its log-prob that reaches its logit."""

    def squared_slopes_K(self) -> Array:
        """In the logits, so a token that the model is sure of counts for nothing."""
        through_logp_K = np.square(self.dlogp_K * self.miss_K, dtype=np.float64)
        return through_logp_K + np.square(self.dtop_KN, dtype=np.float64).sum(axis=1)

    def sure_tokens(self) -> float:
        """How many tokens of equal slope would share the gradient as the row's do. One cut can sway them all."""
        squares_K = self.squared_slopes_K()
        if self.cut_swing or not squares_K.any():
            return 0.0
        return float(1 / np.square(squares_K / squares_K.sum()).sum())


def mean(values: Array) -> float:
    """In doubles. The mean of nothing is 0."""
    return float(values.mean(dtype=np.float64)) if len(values) else 0.0
