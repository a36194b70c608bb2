"""A plan says how rows become new weights. A publisher writes it, and the engine runs it.

    for each stage:   the loss prepares the stage's rows, on the weights that it begins with
                      the optimizer starts afresh
        for each minibatch:   gradient of the weighted sum of its rows' losses; clip; optimizer step

A single GRPO step is one stage with one minibatch.
"""

import hashlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from typing import Protocol

from replay.bf16 import Array
from replay.hashing import digest, sha256
from replay.training.rows import Readout, Row, RowLoss, Scores, TokenRow

Shapes = Mapping[str, tuple[int, ...]]


class Scorer(Protocol):
    """The forward passes that the engine lends to a loss's pre-pass."""

    @property
    def is_first_update(self) -> bool:
        """Whether the rows are wanted for the stage's first update, which runs on those same weights."""

    def policy(self, rows: Sequence[TokenRow], readout: Readout, label: str) -> Iterable[Scores]:
        """Scores from the weights that the stage began with."""

    def reference(self, rows: Sequence[TokenRow], readout: Readout) -> list[Scores]:
        """Scores from the KL reference."""


class RowObjective(Protocol):
    """One row's loss as a function of its scores. All else that it needs was fixed in the pre-pass."""

    @property
    def tokens(self) -> TokenRow: ...

    @property
    def has_gradient(self) -> bool:
        """False spares the row its backward pass."""

    @property
    def key(self) -> str:
        """Names all that decides the loss besides the tokens. Resume points are keyed by it."""

    def __call__(self, scores: Scores, weight: float) -> RowLoss: ...


class Loss(Protocol):
    @property
    def readout(self) -> Readout: ...

    def prepare(self, rows: Sequence[Row], scorer: Scorer) -> Sequence[RowObjective]:
        """The pre-pass of some of a stage's rows: one objective for each."""


class Rule(Protocol):
    """One update, with all that depends on whole tensors already decided, so that it applies to any slice."""

    def apply(self, name: str, w: Array, g: Array, moments: Sequence[Array]) -> tuple[Array, Sequence[Array]]:
        """New weights and moments, from the old ones and the clipped gradient."""


Measure = Callable[[Callable[[str, Array, Array], Sequence[Array]]], Mapping[str, Sequence[float]]]
"""Given a function of a tensor's name, weights and clipped gradient: each tensor's norm of each of its results."""


class Optimizer(Protocol):
    @property
    def max_gradient_norm(self) -> float: ...

    @property
    def moments(self) -> tuple[str, ...]:
        """The names of the values that it carries for each weight. They start at zero."""

    def rule(self, shapes: Shapes, measure: Measure, updates_done: int) -> Rule: ...


@dataclass(frozen=True)
class Weights:
    """The model's own weights train."""

    frozen: frozenset[str] = frozenset()

    def select(self, weights: Iterable[str], factors: Iterable[str]) -> list[str]:
        return [name for name in weights if name not in self.frozen]


@dataclass(frozen=True)
class Lora:
    """Only the factors of the model's adapter train."""

    def select(self, weights: Iterable[str], factors: Iterable[str]) -> list[str]:
        return list(factors)


Minibatch = Sequence[tuple[int, float]]
"""The rows of one update, each with what multiplies its loss. Gradients are summed in this order."""


@dataclass(frozen=True, eq=False)
class Stage:
    rows: Sequence[Row]
    loss: Loss
    optimizer: Optimizer
    minibatches: Sequence[Minibatch]


@dataclass(frozen=True, eq=False)
class Plan:
    trainables: Weights | Lora
    stages: Sequence[Stage]

    @property
    def updates(self) -> int:
        return sum(len(stage.minibatches) for stage in self.stages)

    @property
    def stage_starts(self) -> list[int]:
        """How many updates come before each stage, and last how many there are."""
        return [0, *accumulate(len(stage.minibatches) for stage in self.stages)]

    @cached_property
    def key(self) -> str:
        """Names all that decides a training of many updates, besides its model."""
        hasher = hashlib.sha256()
        for stage in self.stages:
            hasher.update(repr((stage.loss, stage.optimizer, stage.minibatches)).encode())
            for row in stage.rows:
                facts = row.advantage, row.capped, row.is_imitated, row.tokens.prompt_length, len(row.tokens.tokens)
                hasher.update(repr(facts).encode() + row.tokens.tokens.tobytes())
        return hasher.hexdigest()

    def rows_by_update(self) -> Iterator[tuple[list[Row], list[Row]]]:
        """For each update, the rows that first need a pre-pass for it, and its own rows."""
        for stage in self.stages:
            seen = {row for minibatch in stage.minibatches[:1] for row, _ in minibatch}
            for minibatch in stage.minibatches:
                new = [stage.rows[row] for row, _ in minibatch if row not in seen]
                seen.update(row for row, _ in minibatch)
                yield [row for row in new if not row.is_imitated], [stage.rows[row] for row, _ in minibatch]

    def tokens_by_update(self) -> list[tuple[int, int]]:
        """The same, as numbers of tokens."""

        def tokens(rows: Iterable[Row]) -> int:
            return sum(len(row.tokens.tokens) for row in rows)

        return [(tokens(new), tokens(own)) for new, own in self.rows_by_update()]


def objective_key(settings: object, *arrays: Array | None) -> str:
    """A `RowObjective.key`, from settings with a faithful repr and the arrays of the pre-pass."""
    return digest([repr(settings), [None if each is None else sha256(each.tobytes()) for each in arrays]])
