"""A plan of many updates taken through the engine. It can stop after any of them, and go on in another process.

Frozen weights stay loaded from one update to the next, as far as memory allows. The adapter and its moments pass
between updates through the journal's files, so every rank can read them and each update is a resume point.
A row's pre-pass runs shortly before its first update, on the adapter that its stage began with.
"""

import math
import shutil
from bisect import bisect_right
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from replay.bf16 import Array
from replay.engine.accumulator import NO_PROBES, Probes
from replay.engine.engine import Engine, read_scores
from replay.engine.gradient import Gradient
from replay.engine.job import Job, Term
from replay.engine.journal import JOURNAL_VERSION, History, Journal, Point, RowNotes
from replay.engine.parallel import ordered_map
from replay.engine.run import require_known_tokens
from replay.engine.scorefiles import ScoreFiles
from replay.engine.step import OptimizerState, Step
from replay.hashing import digest, sha256
from replay.models.model import UP, Model, adapted_module
from replay.progress import Portions
from replay.training.plan import Plan, RowObjective
from replay.training.rows import Readout, RowLoss, Scores, TokenRow
from replay.wording import count

UPDATE_COST = 2.3
"""A forward and a backward pass with frozen weights, in units of a forward pass. See benchmarks/training.py."""
PRE_PASS_TOKENS = 2**14
"""Small updates share a pre-pass of about this size, which keeps every thread busy. It changes no result."""


class Course:
    """`model` holds the adapter's start. `probes` are flat positions in its factors, at which each row is noted."""

    def __init__(self, engine: Engine, plan: Plan, model: Model, probes: Mapping[str, Array], folder: Path) -> None:
        self._engine = engine
        self._plan = plan
        self._model = model
        self._probes = probes
        self._journal = Journal(folder)
        self._stage_starts = plan.stage_starts
        self._objectives: dict[int, RowObjective] = {}
        factors = {name: tensor for name, tensor in model.tensors.items() if adapted_module(name)}
        self._stage_point = self.point = Point(History(), factors)
        self._resume()

    @classmethod
    @contextmanager
    def opened(cls, engine: Engine, plan: Plan, model: Model, probes: Mapping[str, Array]) -> Iterator["Course"]:
        """As far along as any earlier run took it. Its files stay in the store, finished or not."""
        require_known_tokens(model, (row for stage in plan.stages for row in stage.rows))
        noted = {name: sha256(positions.astype(np.int64).tobytes()) for name, positions in probes.items()}
        key = digest([JOURNAL_VERSION, engine.key(model), plan.key, noted])
        folder = engine.store.folder("replays") / key
        with engine.store.lock(key):
            folder.mkdir(exist_ok=True)
            yield cls(engine, plan, model, probes, folder)

    @property
    def done(self) -> int:
        return len(self.point.history)

    def notes(self, update: int) -> RowNotes:
        """Its rows are the update's, in order, and its probes are in the order of the tensors' names."""
        return self._journal.read_notes(update)

    def _place(self, update: int) -> tuple[int, int]:
        """An update's stage, and its place in that."""
        stage = bisect_right(self._stage_starts, update) - 1
        return stage, update - self._stage_starts[stage]

    def _resume(self) -> None:
        for number in self._journal.numbers():
            point = self._journal.read(number)
            stage_start = number - self._place(number)[1]
            stage_point = self._journal.read(stage_start) if stage_start else self.point
            if point and stage_point:
                self.point, self._stage_point = point, stage_point
                self._journal.resume_from(number)
                return

    def run_to(self, updates: int) -> None:
        """Go on until that many are done. This is what takes hours."""
        if self.done >= updates:
            return
        precision = self._engine.settings.precision
        tokens = self._plan.tokens_by_update()[:updates]
        progress = Portions(self._engine.progress)
        total = sum(new + UPDATE_COST * own for new, own in tokens[self.done :])
        progress.begin(f"Replaying {count(updates - self.done, 'update')} in {precision}", total)
        engine = replace(self._engine, progress=progress)
        while self.done < updates:
            span = self._next_span(tokens)
            with progress.portion(sum(tokens[update][0] for update in span)):
                self._prepare(engine, span)
            for update in span:
                with progress.portion(UPDATE_COST * tokens[update][1]):
                    self._update(engine)

    def _next_span(self, tokens: Sequence[tuple[int, int]]) -> range:
        """The next updates that share one pre-pass. A stage's first update stands alone, since it needs none."""
        number, place = self._place(self.done)
        limit = self.done + 1 if place == 0 else min(len(tokens), self._stage_starts[number + 1])
        stop, size = self.done, 0
        while stop < limit and size < PRE_PASS_TOKENS:
            size += tokens[stop][1]
            stop += 1
        return range(self.done, stop)

    def _scores_folder(self, stage: int) -> Path:
        return self._journal.folder / f"scores-{stage}"

    def _prepare(self, engine: Engine, span: range) -> None:
        number, place = self._place(span.start)
        stage = self._plan.stages[number]
        if place <= 1:
            self._objectives.clear()  # Those of a first update hold for it alone.
        rows = {row for minibatch in stage.minibatches[place : place + len(span)] for row, _ in minibatch}
        if new := sorted(rows - self._objectives.keys()):
            scorer = _StageScorer(engine, self._stage_model(), self._scores_folder(number), is_first_update=place == 0)
            self._objectives |= zip(new, stage.loss.prepare([stage.rows[row] for row in new], scorer), strict=True)

    def _stage_model(self) -> Model:
        """While every B is 0 the adapter adds nothing, so it is left out."""
        factors = self._stage_point.weights
        if self._stage_point.history or any(each.values().any() for name, each in factors.items() if name.endswith(UP)):
            return self._model.with_tensors(factors)
        return self._model.without_adapter()

    def _update(self, engine: Engine) -> None:
        number, place = self._place(self.done)
        stage, point = self._plan.stages[number], self.point
        terms = [Term(self._objectives[row], weight) for row, weight in stage.minibatches[place]]
        scratch = self._journal.folder / f"update-{self.done}"
        scratch.mkdir(exist_ok=True)
        job = Job(
            label="Updating",
            model=self._model.with_tensors(point.weights),
            settings=engine.settings,
            rows=[term.objective.tokens for term in terms],
            readout=stage.loss.readout,
            scratch=scratch,
            # A first update's scores are the pre-pass of its rows.
            score_folder=self._scores_folder(number) if place == 0 else scratch / "scores",
            terms=terms,
            trainables=frozenset(point.weights),
            probes=Probes(self._probes, range(len(terms))) if self._probes else NO_PROBES,
            is_one_of_many=True,
        )
        gradient = engine.run(job)
        rows = [_RowResult.of(term.loss(read_scores(job.scores, term.objective.tokens))) for term in terms]
        first = self.done - place
        state = OptimizerState(place - sum(update >= first for update in point.history.idle), point.moments)
        is_idle = all(row.is_empty for row in rows)
        step = Step(point.weights, gradient.read, stage.optimizer, state, engine.settings.cpu_threads, is_idle=is_idle)
        notes = [self._take_notes(gradient, terms, rows)] if self._probes else []
        history = History(
            losses=[*point.history.losses, math.fsum(row.loss for row in rows)],
            gradient_norms=[*point.history.gradient_norms, step.preclip_norm],
            idle=[*point.history.idle, *([self.done] if is_idle else [])],
            notes=[*point.history.notes, *notes],
            squared_slopes=[*point.history.squared_slopes, math.fsum(row.squared_slopes for row in rows)],
            swings=[*point.history.swings, max(row.swing for row in rows)],
        )
        self._commit(step, history, ends_stage=place + 1 == len(stage.minibatches))
        shutil.rmtree(scratch)
        if self._stage_point is self.point:
            shutil.rmtree(self._scores_folder(number), ignore_errors=True)

    def _take_notes(self, gradient: Gradient, terms: Sequence[Term], rows: Sequence["_RowResult"]) -> str:
        active = np.flatnonzero([term.has_gradient for term in terms])
        gradients_NP = np.zeros((len(terms), sum(map(len, self._probes.values()))), np.float32)
        gradients_NP[active] = np.hstack([gradient.unit_gradients(name, active) for name in sorted(self._probes)])
        return self._journal.write_notes(self.done, RowNotes(gradients_NP, np.array([row.tokens for row in rows])))

    def _commit(self, step: Step, history: History, *, ends_stage: bool) -> None:
        """The optimizer starts afresh with each stage, so a stage's last moments are not kept."""
        moments = () if ends_stage else step.optimizer.moments

        def columns(chunk: tuple[str, int, int]) -> Sequence[Array]:
            weights, new_moments = step.result(*chunk)
            return [weights, *new_moments[: len(moments)]]

        shapes = {name: tensor.shape for name, tensor in step.weights.items()}
        chunks = ordered_map(columns, step.chunks(), self._engine.settings.cpu_threads)
        self.point = self._journal.write(history, shapes, moments, chunks)
        if ends_stage:
            self._stage_point = self.point
        self._journal.keep_only({self.done, len(self._stage_point.history)})


@dataclass(frozen=True)
class _RowResult:
    """A row's loss without its slopes, which for a whole real batch would take gigabytes."""

    loss: float
    is_empty: bool
    tokens: float
    squared_slopes: float
    swing: float

    @classmethod
    def of(cls, loss: RowLoss) -> "_RowResult":
        return cls(
            loss.loss,
            loss.is_empty,
            loss.sure_tokens(),
            float(loss.squared_slopes_K().sum()),
            max(loss.token_swing, loss.cut_swing),
        )


@dataclass(frozen=True)
class _StageScorer:
    """The `Scorer` of one stage. Its scores are kept until the stage ends."""

    engine: Engine
    model: Model
    folder: Path
    is_first_update: bool

    def policy(self, rows: Sequence[TokenRow], readout: Readout, label: str) -> Iterator[Scores]:
        files = ScoreFiles(self.folder, readout)
        if wanted := [row for row in rows if files.get(row) is None]:
            settings = self.engine.settings
            self.engine.run(
                Job(label, self.model, settings, wanted, readout, self.folder, self.folder, is_one_of_many=True)
            )
        return (read_scores(files, row) for row in rows)

    def reference(self, rows: Sequence[TokenRow], readout: Readout) -> list[Scores]:
        raise ValueError("the loss has a KL term, and a course has no reference")
