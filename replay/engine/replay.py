"""A batch and a recipe taken through the engine: derail cuts, the reference pass, then losses and the gradient."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from replay.checkpoints.checkpoint import Checkpoint
from replay.engine.accumulator import NO_PROBES, Probes
from replay.engine.engine import Engine
from replay.engine.gradient import Gradient
from replay.errors import InputError
from replay.models.layout import read_layout
from replay.training import rewards
from replay.training.batch import Batch, Scores, TokenRow
from replay.training.objective import RowLoss, RowObjective, row_weights
from replay.training.recipe import Recipe


@dataclass(frozen=True)
class Scored:
    """Some rows of a batch after the forward passes."""

    rows: Sequence[int]
    objectives: Sequence[RowObjective]
    scores: Sequence[Scores]
    losses: Sequence[RowLoss]

    @classmethod
    def of(cls, rows: Sequence[int], objectives: Sequence[RowObjective], scores: Sequence[Scores]) -> "Scored":
        return cls(rows, objectives, scores, [each(its) for each, its in zip(objectives, scores, strict=True)])

    @property
    def objective_loss(self) -> float:
        return math.fsum(loss.loss for loss in self.losses)


@dataclass(frozen=True)
class Replay:
    engine: Engine
    head: Checkpoint
    reference: Checkpoint | None
    """None when the recipe has no KL term."""
    batch: Batch
    recipe: Recipe

    def __post_init__(self) -> None:
        for checkpoint in filter(None, (self.head, self.reference)):
            vocabulary = read_layout(checkpoint).architecture.vocabulary
            for rollout in self.batch.rows:
                for field, ids in (("prompt", rollout.prompt), ("output", rollout.output)):
                    if ids.max() >= vocabulary:
                        raise InputError(
                            f"{rollout.origin}.{field}[{ids.argmax()}] is token id {ids.max()}, outside the "
                            f"vocabulary of {vocabulary}; check that the batch and the checkpoint belong together"
                        )

    def derail_cuts(self) -> list[int | None]:
        """Where each row derails by our own log-probs. Only rows that can be cut are run."""
        rule, rollouts = self.recipe.derail, self.batch.rows
        advantages = rewards.batch_advantages(self.batch, self.recipe)
        rows = [row for row, rollout in enumerate(rollouts) if rewards.can_derail(rollout, advantages[row], rule)]
        scores = self.engine.score(self.head, [TokenRow.of(rollouts[row]) for row in rows], "Finding derails")
        cuts = {row: rewards.derail_index(its.logp_K, rule) for row, its in zip(rows, scores, strict=True) if rule}
        return [cuts.get(row) for row in range(len(rollouts))]

    def objectives(self, cuts: Sequence[int | None], rows: Sequence[int] | None = None) -> list[RowObjective]:
        rollouts, recipe = self.batch.rows, self.recipe
        rows = range(len(rollouts)) if rows is None else rows
        lengths = [len(rollout.output) for rollout in rollouts]
        advantages, weights = rewards.batch_advantages(self.batch, recipe), row_weights(lengths, recipe.objective)
        tokens = [TokenRow.of(rollouts[r], rewards.kept_tokens(lengths[r], cuts[r], recipe.derail)) for r in rows]
        scores = self.engine.score(self.reference, tokens, "Scoring the reference") if self.reference else None
        return [
            RowObjective(
                tokens[i], recipe.objective, advantages[row], weights[row], scores[i].logp_K if scores else None
            )
            for i, row in enumerate(rows)
        ]

    def forward(self, cuts: Sequence[int | None], rows: Sequence[int]) -> Scored:
        objectives = self.objectives(cuts, rows)
        tokens = [objective.row for objective in objectives]
        return Scored.of(
            rows, objectives, self.engine.score(self.head, tokens, "Scoring the head", objectives[0].top_k)
        )

    @contextmanager
    def backward(self, cuts: Sequence[int | None], probes: Probes = NO_PROBES) -> Iterator[tuple[Scored, Gradient]]:
        objectives = self.objectives(cuts)
        with self.engine.gradient(self.head, objectives, probes) as (gradient, scores):
            yield Scored.of(range(len(objectives)), objectives, scores), gradient
