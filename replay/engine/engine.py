"""The engine's front door: scores by a forward pass, and a batch's gradient by a forward and a backward pass."""

import hashlib
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path

import numpy as np

from replay.engine import machine
from replay.engine.accumulator import NO_PROBES, Probes
from replay.engine.gradient import Gradient
from replay.engine.job import Job, Term
from replay.engine.loading import LoadedWeights
from replay.engine.scorefiles import ScoreFiles, row_key
from replay.engine.settings import Settings, Tiling
from replay.engine.team import CURRENT, Team
from replay.engine.tiles import packed_rows
from replay.errors import SourceError
from replay.hashing import digest
from replay.models.fused import UNUSED_NOTE
from replay.models.model import Model
from replay.progress import Progress
from replay.store.files import TEMPORARY_SUFFIX
from replay.store.store import Store
from replay.training.rows import Readout, Scores, TokenRow
from replay.version import __version__

ARITHMETIC_VERSION = 6
"""Part of the key of cached scores and resume points. Raise it with any change to a layer's arithmetic."""


@dataclass(frozen=True)
class Engine:
    settings: Settings
    store: Store
    progress: Progress
    team: Team = field(default_factory=lambda: CURRENT.get() or Team())
    loaded: LoadedWeights = field(default_factory=LoadedWeights)

    def in_precision(self, precision: str) -> "Engine":
        """The two share their loaded weights, wherever fp32 and bf16 hold them alike."""
        return replace(self, settings=replace(self.settings, precision=precision))

    def score(self, model: Model, rows: Sequence[TokenRow], readout: Readout, label: str) -> list[Scores]:
        """Scores are cached for each row, so the reference model sees a rollout only once."""
        folder = self.store.folder("scores") / self.key(model)
        packs = [rows[run.start : run.stop] for run in packed_rows(rows, self._tiling(model))]
        cache = ScoreFiles(folder, readout, packs)
        missing = [pack for pack in packs if any(cache.get(row) is None for row in pack)]
        if wanted := [row for pack in missing for row in pack]:
            sizes = [len(pack) for pack in missing]
            with self._scratch(digest([folder.name, [row_key(row, readout) for row in wanted]])) as scratch:
                self.run(Job(label, model, self.settings, wanted, readout, scratch, folder, pack_sizes=sizes))
        return [read_scores(cache, row) for row in rows]

    @contextmanager
    def gradient(
        self,
        model: Model,
        trainables: frozenset[str],
        terms: Sequence[Term],
        readout: Readout,
        probes: Probes = NO_PROBES,
    ) -> Iterator[tuple[Gradient, list[Scores]]]:
        """Scratch files are removed if the caller finishes. If not, the same call goes on from them."""
        rows = [term.objective.tokens for term in terms]
        key = digest([self.key(model), sorted(trainables), _fingerprint(terms, readout, probes)])
        runs = packed_rows(rows, self._tiling(model), [term.has_gradient for term in terms])
        with self._scratch(key) as scratch:
            job = Job(
                label=f"{'Sampling the noise' if probes.alone else 'Replaying'} in {self.settings.precision}",
                model=model,
                settings=self.settings,
                rows=rows,
                readout=readout,
                scratch=scratch,
                score_folder=scratch / "scores",
                terms=terms,
                trainables=trainables,
                probes=probes,
                pack_sizes=[len(run) for run in runs],
            )
            yield self.run(job), [read_scores(job.scores, row) for row in rows]

    def run(self, job: Job) -> Gradient:
        """On every rank."""
        self.team.broadcast(job)
        return job.run(self.team, self.loaded, self.progress)

    def key(self, model: Model) -> str:
        """Names all that decides the bytes of a result, besides its rows."""
        description = machine.describe(self.settings)
        description.pop(UNUSED_NOTE, None)  # An error's text can differ from run to run, and decides nothing.
        setup = description, asdict(self._tiling(model)), self.settings.narrow_convolution
        return digest([__version__, ARITHMETIC_VERSION, model.key, *setup])

    def _tiling(self, model: Model) -> Tiling:
        return self.settings.tiling(model.layout.architecture.hidden)

    @contextmanager
    def _scratch(self, key: str) -> Iterator[Path]:
        folder = self.store.folder("scratch") / key
        with self.store.lock(key):
            folder.mkdir(exist_ok=True)
            for half_written in folder.glob(f".*{TEMPORARY_SUFFIX}"):
                half_written.unlink()
            yield folder
            shutil.rmtree(folder)


def read_scores(files: ScoreFiles, row: TokenRow) -> Scores:
    """Of a row that a job has just run."""
    scores = files.get(row)
    if scores is None:
        raise SourceError("the store's scores were removed during the replay; run the same command again")
    return scores


def _fingerprint(terms: Sequence[Term], readout: Readout, probes: Probes) -> str:
    hasher = hashlib.sha256(repr((list(probes.unit_of_row), probes.alone)).encode())
    for term in terms:
        hasher.update(repr((row_key(term.objective.tokens, readout), term.objective.key, term.weight)).encode())
    for name, positions in sorted(probes.positions.items()):
        hasher.update(name.encode() + positions.astype(np.int64).tobytes())
    return hasher.hexdigest()
