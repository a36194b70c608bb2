"""A plan of one update taken through the engine. `course` takes those of many."""

import math
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace

from replay.checkpoints.tensors import Tensors
from replay.engine.accumulator import NO_PROBES, Probes
from replay.engine.engine import Engine
from replay.engine.gradient import Gradient
from replay.engine.job import Term
from replay.engine.step import Step
from replay.errors import InputError
from replay.models.model import Model, adapted_module
from replay.training.plan import Plan
from replay.training.rows import Readout, Row, RowLoss, Scores, TokenRow
from replay.training.sampler import Sampler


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

    is_first_update = True

    def __init__(self, engine: Engine, plan: Plan, start: Start, sampler: Sampler | None = None) -> None:
        """With a sampler, the scores of `forward` and `update` also place each token in its distribution."""
        self._engine = engine
        self._plan = plan
        self._sampler = sampler
        self._model = start.model
        self._reference = start.reference
        tensors = start.model.tensors
        factors = [name for name in tensors if adapted_module(name)]
        names = plan.trainables.select([name for name in tensors if not adapted_module(name)], factors)
        self._trainables: Tensors = {name: (start.master or tensors)[name] for name in names}
        for model in filter(None, (start.model, start.reference)):
            require_known_tokens(model, (row for stage in plan.stages for row in stage.rows))

    @property
    def _readout(self) -> Readout:
        return replace(self._plan.stages[0].loss.readout, sampler=self._sampler)

    def policy(self, rows: Sequence[TokenRow], readout: Readout, label: str) -> list[Scores]:
        return self._engine.score(self._model, rows, readout, label)

    def reference(self, rows: Sequence[TokenRow], readout: Readout) -> list[Scores]:
        if self._reference is None:
            raise ValueError("the loss has a KL term, and the run has no reference")
        return self._engine.score(self._reference, rows, readout, "Scoring the reference")

    def forward(self, rows: Sequence[int]) -> Scored:
        """Some rows of the update, with no backward pass."""
        stage = self._plan.stages[0]
        weights = dict(stage.minibatches[0])
        objectives = stage.loss.prepare([stage.rows[row] for row in rows], self)
        terms = [Term(objective, weights[row]) for row, objective in zip(rows, objectives, strict=True)]
        scores = self.policy([objective.tokens for objective in objectives], self._readout, "Scoring the head")
        self._engine.loaded.clear()
        return Scored.of(rows, terms, scores)

    def forward_again(self, earlier: Scored, rows: Sequence[int]) -> Scored:
        """Some rows of an update that another run made. Their pre-pass is taken from it, the reference's included."""
        terms = [earlier.terms[row] for row in rows]
        tokens = [term.objective.tokens for term in terms]
        scores = self.policy(tokens, self._plan.stages[0].loss.readout, "Sampling the noise")
        self._engine.loaded.clear()
        return Scored.of(rows, terms, scores)

    def probe_again(
        self, stack: ExitStack, earlier: Scored, rows: Sequence[int], probes: Probes
    ) -> tuple[Scored, Gradient]:
        """The same with a backward pass, for a gradient that is formed at the probes alone."""
        terms = [earlier.terms[row] for row in rows]
        readout = self._plan.stages[0].loss.readout
        passes = self._engine.gradient(
            self._model, frozenset(probes.positions), terms, readout, replace(probes, alone=True)
        )
        gradient, scores = stack.enter_context(passes)
        self._engine.loaded.clear()
        return Scored.of(rows, terms, scores), gradient

    def update(self, stack: ExitStack, probes: Probes = NO_PROBES) -> Update:
        """It can be read as long as the stack. Resident weights stay loaded, for a pass in a second precision."""
        engine = self._engine
        (stage,) = self._plan.stages
        (minibatch,) = stage.minibatches
        objectives = stage.loss.prepare(stage.rows, self)
        terms = [Term(objectives[row], weight) for row, weight in minibatch]
        passes = engine.gradient(self._model, frozenset(self._trainables), terms, self._readout, probes)
        gradient, scores = stack.enter_context(passes)
        threads = engine.settings.cpu_threads
        step = Step(self._trainables, gradient.read, stage.optimizer, threads=threads, progress=engine.progress)
        return Update(Scored.of([row for row, _ in minibatch], terms, scores), gradient, step)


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
