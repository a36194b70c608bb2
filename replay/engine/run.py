"""A plan taken through the engine, update by update.

Frozen weights stay loaded from one update to the next, as far as memory allows. Trainables and moments pass between
updates through a file, so that their size never matters and every rank can read them.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path

from replay.bf16 import Array
from replay.checkpoints.tensors import Tensors
from replay.checkpoints.writing import write_tensors
from replay.engine.accumulator import NO_PROBES, Probes
from replay.engine.engine import Engine
from replay.engine.gradient import Gradient
from replay.engine.job import Term
from replay.engine.parallel import ordered_map
from replay.engine.step import OptimizerState, Step
from replay.errors import InputError
from replay.models.model import Model, adapted_module
from replay.training.plan import Plan, Stage
from replay.training.rows import Readout, Row, RowLoss, Scores, TokenRow


@dataclass(frozen=True)
class Start:
    """The weights that a plan starts from."""

    model: Model
    reference: Model | None = None
    master: Tensors | None = None
    """The trainables in fp32, where the optimizer carries them apart from the model."""


@dataclass(frozen=True)
class Scored:
    """Some rows of a stage after a forward pass."""

    rows: Sequence[int]
    terms: Sequence[Term]
    scores: Sequence[Scores]
    losses: Sequence[RowLoss]

    @classmethod
    def of(cls, rows: Sequence[int], terms: Sequence[Term], scores: Sequence[Scores]) -> "Scored":
        return cls(rows, terms, scores, [term.loss(each) for term, each in zip(terms, scores, strict=True)])

    @property
    def objective_loss(self) -> float:
        return math.fsum(each.loss for each in self.losses)


@dataclass(frozen=True)
class Update:
    scored: Scored
    gradient: Gradient
    step: Step


class Run:
    """One replay of a plan. It is also the `Scorer` of the plan's losses."""

    def __init__(self, engine: Engine, plan: Plan, start: Start) -> None:
        self._engine = engine
        self._plan = plan
        self._model = start.model
        self._reference = start.reference
        self._state = OptimizerState()
        tensors = start.model.tensors
        factors = [name for name in tensors if adapted_module(name)]
        names = plan.trainables.select([name for name in tensors if not adapted_module(name)], factors)
        self._trainables: Tensors = {name: (start.master or tensors)[name] for name in names}
        for model in filter(None, (start.model, start.reference)):
            require_known_tokens(model, (row for stage in plan.stages for row in stage.rows))

    def policy(self, rows: Sequence[TokenRow], readout: Readout, label: str) -> list[Scores]:
        return self._engine.score(self._model, rows, readout, label)

    def reference(self, rows: Sequence[TokenRow], readout: Readout) -> list[Scores]:
        if self._reference is None:
            raise ValueError("the loss has a KL term, and the run has no reference")
        return self._engine.score(self._reference, rows, readout, "Scoring the reference")

    def forward(self, rows: Sequence[int]) -> Scored:
        """Some rows of the first update, with no backward pass."""
        stage = self._plan.stages[0]
        weights = dict(stage.minibatches[0])
        objectives = stage.loss.prepare([stage.rows[row] for row in rows], self)
        terms = [Term(objective, weights[row]) for row, objective in zip(rows, objectives, strict=True)]
        scores = self.policy([objective.tokens for objective in objectives], stage.loss.readout, "Scoring the head")
        self._engine.loaded.clear()
        return Scored.of(rows, terms, scores)

    def updates(self, stack: ExitStack, probes: Probes = NO_PROBES) -> Iterator[Update]:
        """Each update in turn. One can be read until the next is asked for, and the last as long as the stack."""
        files = stack.enter_context(ExitStack())
        scratch = stack.enter_context(ExitStack())
        previous: Step | None = None
        for stage in self._plan.stages:
            objectives = None
            for minibatch in stage.minibatches:
                if previous:
                    self._commit(previous, files, keeps_moments=objectives is not None)
                    scratch.close()
                if objectives is None:
                    objectives = stage.loss.prepare(stage.rows, self)
                terms = [Term(objectives[row], weight) for row, weight in minibatch]
                update = self._update(stage, [row for row, _ in minibatch], terms, probes, scratch)
                previous = update.step
                yield update
        self._engine.loaded.clear()

    def _update(self, stage: Stage, rows: list[int], terms: list[Term], probes: Probes, scratch: ExitStack) -> Update:
        engine = self._engine
        passes = engine.gradient(self._model, frozenset(self._trainables), terms, stage.loss.readout, probes)
        gradient, scores = scratch.enter_context(passes)
        threads = engine.settings.cpu_threads
        is_idle = all(term.objective.is_empty for term in terms)
        step = Step(
            self._trainables, gradient.read, stage.optimizer, self._state, threads, engine.progress, is_idle=is_idle
        )
        return Update(Scored.of(rows, terms, scores), gradient, step)

    def _commit(self, step: Step, files: ExitStack, *, keeps_moments: bool) -> None:
        """Make a step's result the weights of the next update, and remove the files of the one before."""
        moments = step.optimizer.moments if keeps_moments else ()
        with ExitStack() as draft:
            folder = draft.enter_context(self._engine.store.workspace())
            weights, *carried = self._write(step, [folder / name for name in ("weights", *moments)])
            files.close()
            files.enter_context(draft.pop_all())
        old = self._model.tensors
        held = {name: replace(new, held_as=old[name].held_as or old[name].dtype) for name, new in weights.items()}
        self._model = self._model.with_tensors(held)
        self._trainables = weights if self._plan.trainables.has_master else held
        updates_done = step.state.updates_done + (0 if step.is_idle else 1)
        self._state = OptimizerState(updates_done if keeps_moments else 0, dict(zip(moments, carried, strict=True)))

    def _write(self, step: Step, paths: Sequence[Path]) -> list[Tensors]:
        def columns(chunk: tuple[str, int, int]) -> Sequence[Array]:
            weights, moments = step.result(*chunk)
            return [weights, *moments][: len(paths)]

        shapes = {name: tensor.shape for name, tensor in step.weights.items()}
        return write_tensors(paths, shapes, ordered_map(columns, step.chunks(), self._engine.settings.cpu_threads))


def require_known_tokens(model: Model, rows: Iterable[Row]) -> None:
    """Raises InputError for a token id that the model's embedding has no row for."""
    vocabulary = model.layout.architecture.vocabulary
    for row in rows:
        prompt = row.tokens.tokens[: row.tokens.prompt_length]
        for field, ids in (("prompt", prompt), ("output", row.tokens.targets)):
            if ids.max(initial=0) >= vocabulary:
                raise InputError(
                    f"{row.origin}.{field}[{ids.argmax()}] is token id {ids.max()}, outside the "
                    f"vocabulary of {vocabulary}; check that the batch and the checkpoint belong together"
                )
