"""The KL divergence of one model from another at each output token, over the whole vocabulary.

Each model runs as far as its final norm. The two sets of states then meet at the output matrices, one slice of the
vocabulary at a time, so that no whole distribution is ever held.
Shapes: K tokens of a tile, D hidden, V rows of a slice.
"""

import math
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from replay.checkpoints.tensors import spans
from replay.engine import machine
from replay.engine.blocks import Blocks
from replay.engine.engine import Engine, read_scores
from replay.engine.job import Job
from replay.engine.loading import Loader
from replay.engine.memory import USABLE_SHARE, waves
from replay.engine.scorefiles import ScoreFiles
from replay.engine.settings import Settings
from replay.engine.workers import Workers
from replay.models.model import Model
from replay.models.ops import times
from replay.progress import Portions
from replay.training.rows import Readout, TokenRow

STATES = Readout(only_states=True)
ON_DISK_TOKENS = 2**17
"""Each model is loaded once for this many tokens, whose states wait on disk: 4 GB for the 9B."""
STATES_MEMORY_SHARE = 0.25
"""Of the free memory. The output matrices are read once for as many states as fit in it."""
LEAST_TOKENS_IN_MEMORY = 2**11
BYTES_PER_LOGIT = 48
"""What a thread holds in `TileDivergence.add`: six doubles for each token of a tile and each row of a slice."""


class TileDivergence:
    """What one tile has learnt from the slices so far. Sums are carried in doubles, since they nearly cancel."""

    def __init__(self, new_KD: Tensor, old_KD: Tensor, *, rounds: bool) -> None:
        self._states = new_KD, old_KD
        self._rounds = rounds
        self._log_totals_2K = new_KD.new_full((2, len(new_KD)), -torch.inf, dtype=torch.float64)
        self._mean_gap_K = torch.zeros_like(self._log_totals_2K[0])

    def add(self, matrices_VD: Sequence[Tensor]) -> None:
        logits_2KV = torch.stack(
            [times(x_KD, matrix.T) for x_KD, matrix in zip(self._states, matrices_VD, strict=True)]
        )
        logits_2KV = (logits_2KV.bfloat16() if self._rounds else logits_2KV).double()
        gap_KV = logits_2KV[0] - logits_2KV[1]
        log_totals_2K = torch.logaddexp(self._log_totals_2K, logits_2KV.logsumexp(2))
        self._mean_gap_K *= (self._log_totals_2K[0] - log_totals_2K[0]).exp_()
        self._mean_gap_K += logits_2KV[0].sub_(log_totals_2K[0, :, None]).exp_().mul_(gap_KV).sum(1)
        self._log_totals_2K = log_totals_2K

    def total(self) -> float:
        """The sum over tokens of p_new (log p_new - log p_old)."""
        return float((self._mean_gap_K - self._log_totals_2K[0] + self._log_totals_2K[1]).sum())


def divergences(engine: Engine, new: Model, old: Model, rows: Sequence[TokenRow]) -> list[float]:
    """For each row, the sum over its output tokens."""
    lengths = [len(row.tokens) for row in rows]
    progress = Portions(engine.progress)
    progress.begin(f"Measuring the KL in {engine.settings.precision}", 2 * sum(lengths))
    engine = replace(engine, progress=progress)
    sums: list[float] = []
    for wave in waves(lengths, 0, ON_DISK_TOKENS):
        members = rows[wave.start : wave.stop]
        with engine.store.workspace() as folder:
            jobs = {
                name: Job("Scoring", model, engine.settings, members, STATES, folder, folder / name)
                for name, model in (("old", old), ("new", new))
            }
            for job in jobs.values():
                with progress.portion(sum(lengths[row] for row in wave)):
                    engine.run(job)
            token_bytes = 2 * old.layout.architecture.hidden * engine.settings.value_bytes
            room = int(STATES_MEMORY_SHARE * machine.free_bytes(engine.settings)) // token_bytes
            for part in waves([len(row.targets) for row in members], 0, max(room, LEAST_TOKENS_IN_MEMORY)):
                files = jobs["new"].scores, jobs["old"].scores
                sums += _from_states(engine, (new, old), files, members[part.start : part.stop])
    return sums


def _from_states(
    engine: Engine, models: Sequence[Model], files: Sequence[ScoreFiles], rows: Sequence[TokenRow]
) -> list[float]:
    settings = engine.settings
    tiling = settings.tiling(models[0].layout.architecture.hidden)
    device = machine.prototype(settings).device
    tiles: list[list[TileDivergence]] = []
    for row in rows:
        new_KD, old_KD = (torch.from_numpy(read_scores(each, row).states_KD).to(device) for each in files)
        cuts = [slice(*span) for span in spans(len(new_KD), tiling.tokens)]
        tiles.append([TileDivergence(new_KD[cut], old_KD[cut], rounds=settings.precision == "bf16") for cut in cuts])
    loaders = [Loader(model, settings) for model in models]
    slices = zip(*(Blocks.of(model, (), tiling).output for model in models), strict=True)
    threads = _threads_that_fit(models[0], settings)
    with machine.repeatable(settings), closing(Workers(threads, machine.prepare_thread)) as crew:
        for blocks in slices:
            matrices = [loader.piece(block.pieces[0]) for loader, block in zip(loaders, blocks, strict=True)]
            crew.map(partial(TileDivergence.add, matrices_VD=matrices), (tile for row in tiles for tile in row))
        return [math.fsum(tile.total() for tile in row) for row in tiles]


def _threads_that_fit(model: Model, settings: Settings) -> int:
    architecture = model.layout.architecture
    tiling = settings.tiling(architecture.hidden)
    slice_rows = min(architecture.vocabulary, tiling.vocabulary_rows)
    # Both models' slices, and the next two on their way in.
    matrices = 4 * slice_rows * architecture.hidden * settings.value_bytes
    spare = int(USABLE_SHARE * machine.free_bytes(settings)) - matrices
    return max(1, min(machine.thread_count(settings), spare // (BYTES_PER_LOGIT * tiling.tokens * slice_rows)))
