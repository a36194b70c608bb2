"""One pass of a model over rows, in waves. Every rank of a team runs the same job."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, pairwise
from pathlib import Path

import numpy as np

from replay.engine import machine
from replay.engine.accumulator import Placement, Probes
from replay.engine.blocks import Blocks
from replay.engine.gradient import Gradient
from replay.engine.loading import BlockSupply, LoadedWeights, Loader
from replay.engine.memory import MemoryPlan, plan_memory, waves
from replay.engine.scorefiles import ScoreFiles
from replay.engine.settings import Settings, Tiling
from replay.engine.stash import Stash
from replay.engine.stream import Stream
from replay.engine.team import Team
from replay.engine.tiles import Pack, packs_of, padded
from replay.engine.workers import Workers
from replay.errors import InputError
from replay.models.model import Model
from replay.progress import Progress
from replay.training.plan import RowObjective
from replay.training.rows import Readout, RowLoss, Scores, TokenRow
from replay.wording import size

PARTS_PER_RANK = 4
"""A wave passes through the ranks in parts, so that they work at the same time."""


@dataclass(frozen=True)
class Term:
    """One row's part in an update."""

    objective: RowObjective
    weight: float

    @property
    def has_gradient(self) -> bool:
        return self.weight != 0 and self.objective.has_gradient

    def loss(self, scores: Scores) -> RowLoss:
        return self.objective(scores, self.weight)


@dataclass(frozen=True)
class Job:
    label: str
    model: Model
    settings: Settings
    rows: Sequence[TokenRow]
    readout: Readout
    scratch: Path
    score_folder: Path
    terms: Sequence[Term] = ()
    """One for each row, or none for a forward pass alone."""
    trainables: frozenset[str] = frozenset()
    probes: Probes = Probes()
    is_one_of_many: bool = False
    """More passes over the same weights will follow, so even the embedding is worth keeping loaded."""
    pack_sizes: Sequence[int] = ()
    """How many consecutive rows share each pack. By default none do."""

    @property
    def _tiling(self) -> Tiling:
        return self.settings.tiling(self.model.layout.architecture.hidden)

    @cached_property
    def _runs(self) -> list[range]:
        sizes = self.pack_sizes or [1] * len(self.rows)
        return [range(start, stop) for start, stop in pairwise([0, *accumulate(sizes)])]

    @cached_property
    def scores(self) -> ScoreFiles:
        return ScoreFiles(self.score_folder, self.readout, (self.rows[run.start : run.stop] for run in self._runs))

    def run(self, team: Team, loaded: LoadedWeights, progress: Progress) -> Gradient:
        """Do this rank's part. The scores are left in their files."""
        settings = self.settings
        blocks = Blocks.of(self.model, self.trainables, self._tiling)
        loader = Loader(self.model, settings)
        lengths = [sum(padded(len(self.rows[row].tokens) - 1, self._tiling) for row in run) for run in self._runs]
        plan = self._memory_plan(blocks, loader, max(lengths), team, loaded, progress)
        gradient = Gradient(blocks.owned(), self.scratch, self.probes, self._tiling, machine.prototype(settings))
        done = team.least(self._resume_point(gradient, blocks, team))
        first = sum(run.stop <= done for run in self._runs)
        if done:
            progress.note(f"Resuming: {done:,} of {len(self.rows):,} rollouts are already done.")
        with machine.repeatable(settings), ExitStack() as stack:
            workers = Workers(plan.threads, machine.prepare_thread)
            stash = Stash(self.scratch / f"stash-{team.rank}", plan.stash_bytes, plan.host_stash_bytes, workers)
            resident = [block for block in blocks.owned(team.rank, team.size) if block.key in plan.resident_weights]
            supply = BlockSupply(loader, loaded, resident, workers)
            for each in (stash, supply, workers):
                stack.callback(each.close)
            stream = Stream(self.model, blocks, settings, plan, supply, workers, stash, team, progress)
            progress.start(self.label, stream.work(self._packs(range(first, len(lengths)))))
            wave_tokens = team.least(plan.wave_tokens)
            part_tokens = wave_tokens // (PARTS_PER_RANK * team.size) if team.size > 1 else wave_tokens
            for wave in waves(lengths, first, wave_tokens):
                self._run_wave(stream, waves(lengths[: wave.stop], wave.start, part_tokens), gradient)
                gradient.save_if_due()
        if not team.is_first:
            gradient.save()
        team.finish()
        return gradient

    def _memory_plan(
        self, blocks: Blocks, loader: Loader, longest: int, team: Team, loaded: LoadedWeights, progress: Progress
    ) -> MemoryPlan:
        free = machine.free_bytes(self.settings, reusable=loaded.nbytes)
        plan = plan_memory(
            self.model.layout.architecture,
            blocks,
            self.settings,
            free_bytes=free,
            threads=machine.thread_count(self.settings),
            longest_row=longest,
            training=bool(self.terms),
            rank=team.rank,
            ranks=team.size,
            host_bytes=machine.host_spill_bytes(self.settings),
            gradient_values=lambda block: Placement(block, self.probes).size,
            held_bytes=loader.held_bytes,
            keeps_embedding=self.is_one_of_many or self.settings.on_gpu,
        )
        if plan.least_bytes > free:
            progress.note(f"The memory budget is {size(plan.least_bytes - free)} too small; using as little as can be.")
        return plan

    def _resume_point(self, gradient: Gradient, blocks: Blocks, team: Team) -> int:
        if not self.terms:
            return 0
        trained = [block for block in blocks.owned(team.rank, team.size) if block.trained]
        held = min((gradient.rows_held(block) for block in trained), default=len(self.rows))
        return next((row for row in range(held) if self.scores.get(self.rows[row]) is None), held)

    def _packs(self, runs: range) -> list[Pack]:
        packs = []
        for run in self._runs[runs.start : runs.stop]:
            trains = bool(self.terms) and self.terms[run.start].has_gradient
            packs += packs_of(run, self.rows, self._tiling, trains=trains)
        return packs

    def _run_wave(self, stream: Stream, parts: Sequence[range], gradient: Gradient) -> None:
        stream.start_wave()
        packed = [self._packs(part) for part in parts]
        scores: dict[int, Scores] = {}
        for packs in packed:
            scores |= stream.forward(packs, self.readout)
        for row, each in scores.items():
            if not (np.isfinite(each.logp_K).all() and np.isfinite(each.states_KD).all()):
                raise InputError(f"{self.model.origin}: its log-probs are not finite; check the weights")
            self.scores.put(self.rows[row], each)
        if self.terms:
            losses = {row: self.terms[row].loss(each) for row, each in scores.items()}
            for packs in packed:
                stream.backward(packs, losses, gradient)
