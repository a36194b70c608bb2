"""One pass of a checkpoint over rows, in waves. Every rank of a team runs the same job."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from replay.checkpoints.checkpoint import Checkpoint
from replay.engine import machine
from replay.engine.accumulator import Probes
from replay.engine.blocks import Blocks
from replay.engine.gradient import Gradient
from replay.engine.memory import MemoryPlan, plan_memory, waves
from replay.engine.scorefiles import ScoreFiles
from replay.engine.settings import Settings
from replay.engine.stash import Stash
from replay.engine.stream import Stream
from replay.engine.team import Team
from replay.engine.tiles import Tile, tiles_of
from replay.engine.workers import Workers
from replay.errors import InputError
from replay.models.layout import Layout, read_layout
from replay.progress import Progress
from replay.training.batch import Scores, TokenRow
from replay.training.objective import RowObjective
from replay.wording import size

PARTS_PER_RANK = 4
"""A wave passes through the ranks in parts, so that they work at the same time."""


@dataclass(frozen=True)
class Job:
    label: str
    checkpoint: Checkpoint
    settings: Settings
    rows: Sequence[TokenRow]
    top_k: int
    scratch: Path
    score_folder: Path
    objectives: Sequence[RowObjective] = ()
    """One for each row, or none for a forward pass alone."""
    probes: Probes = Probes()

    @property
    def scores(self) -> ScoreFiles:
        return ScoreFiles(self.score_folder, self.top_k)

    def run(self, team: Team, progress: Progress) -> Gradient:
        layout, prototype = read_layout(self.checkpoint), machine.prototype(self.settings)
        blocks = Blocks.of(layout, self.settings.tiling)
        plan = self._plan(layout, blocks, team, progress)
        gradient = Gradient(blocks.owned(), self.scratch, self.probes, self.settings.tiling, prototype)
        first = team.least(self._resume_point(gradient, blocks, team))
        if first:
            progress.note(f"Resuming: {first:,} of {len(self.rows):,} rollouts are already done.")
        with machine.repeatable(self.settings), ExitStack() as stack:
            workers = Workers(plan.threads, machine.prepare_thread)
            stash = Stash(self.scratch / f"stash-{team.rank}", plan.stash_bytes, workers)
            stack.callback(stash.close)
            stack.callback(workers.close)
            rounds = self.settings.precision == "bf16"
            stream = Stream(self.checkpoint, layout, blocks, plan, prototype, rounds, workers, stash, team, progress)
            progress.start(self.label, stream.work(self._tiles(range(first, len(self.rows)))))
            lengths, wave_tokens = [len(row.tokens) for row in self.rows], team.least(plan.wave_tokens)
            for wave in waves(lengths, first, wave_tokens):
                part_tokens = wave_tokens // (PARTS_PER_RANK * team.size) if team.size > 1 else wave_tokens
                self._run_wave(stream, waves(lengths[: wave.stop], wave.start, part_tokens), gradient)
                gradient.save_if_due()
        if not team.is_first:
            gradient.save()
        team.finish()
        return gradient

    def _plan(self, layout: Layout, blocks: Blocks, team: Team, progress: Progress) -> MemoryPlan:
        free = machine.free_bytes(self.settings)
        plan = plan_memory(
            layout.architecture,
            blocks,
            self.settings,
            free_bytes=free,
            threads=machine.thread_count(self.settings),
            longest_row=max(len(row.tokens) for row in self.rows),
            training=bool(self.objectives),
            rank=team.rank,
            ranks=team.size,
        )
        if plan.least_bytes > free:
            progress.note(f"The memory budget is {size(plan.least_bytes - free)} too small; using as little as can be.")
        return plan

    def _resume_point(self, gradient: Gradient, blocks: Blocks, team: Team) -> int:
        if not self.objectives:
            return 0
        held = min((gradient.rows_held(block) for block in blocks.owned(team.rank, team.size)), default=len(self.rows))
        return next((row for row in range(held) if self.scores.get(self.rows[row]) is None), held)

    def _tiles(self, rows: range) -> list[Tile]:
        tokens = self.settings.tiling.tokens
        trains = {row for row in rows if self.objectives and self.objectives[row].has_gradient}
        return [tile for row in rows for tile in tiles_of(row, self.rows[row], tokens, row in trains)]

    def _run_wave(self, stream: Stream, parts: Sequence[range], gradient: Gradient) -> None:
        stream.start_wave()
        tiled = [self._tiles(part) for part in parts]
        scores: dict[int, Scores] = {}
        for tiles in tiled:
            scores |= stream.forward(tiles, self.top_k)
        for row, each in scores.items():
            if not np.isfinite(each.logp_K).all():
                raise InputError(f"{self.checkpoint.folder}: its log-probs are not finite; check the weights")
            self.scores.put(self.rows[row], each)
        if self.objectives:
            losses = {row: self.objectives[row](each) for row, each in scores.items()}
            for tiles in tiled:
                stream.backward(tiles, losses, gradient)
