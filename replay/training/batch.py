"""Rollouts in training order. A row is a rollout's position in the whole batch."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from replay.bf16 import Array


@dataclass(frozen=True, eq=False)
class Rollout:
    prompt: Array
    output: Array
    score: float
    """The reward before any penalty."""
    capped: bool
    origin: str = ""
    """The file and field that it came from, for messages."""


@dataclass(frozen=True)
class Batch:
    groups: tuple[tuple[Rollout, ...], ...]

    @cached_property
    def rows(self) -> tuple[Rollout, ...]:
        return tuple(rollout for group in self.groups for rollout in group)


@dataclass(frozen=True, eq=False)
class TokenRow:
    """What a model scores: a prompt, then the output tokens that count."""

    tokens: Array
    prompt_length: int

    @classmethod
    def of(cls, rollout: Rollout, kept: int | None = None) -> "TokenRow":
        """Layers are causal, so leaving out a masked tail changes nothing before it."""
        return cls(np.concatenate([rollout.prompt, rollout.output[:kept]]).astype(np.int64), len(rollout.prompt))

    @property
    def targets(self) -> Array:
        return self.tokens[self.prompt_length :]


@dataclass(frozen=True, eq=False)
class Scores:
    """A model's view of one row's K output tokens."""

    logp_K: Array
    top_logits_KN: Array
    """The N largest logits, in descending order. N is 0 unless the objective needs them."""
    top_ids_KN: Array

    @classmethod
    def join(cls, parts: "list[Scores]") -> "Scores":
        columns = ((part.logp_K, part.top_logits_KN, part.top_ids_KN) for part in parts)
        return cls(*(np.concatenate(column) for column in zip(*columns, strict=True)))
