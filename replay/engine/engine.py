"""The engine's front door: scores by a forward pass, and a batch's gradient by a forward and a backward pass."""

import hashlib
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path

import numpy as np

from replay.checkpoints.checkpoint import Checkpoint
from replay.engine import machine
from replay.engine.accumulator import NO_PROBES, Probes
from replay.engine.gradient import Gradient
from replay.engine.job import Job
from replay.engine.scorefiles import ScoreFiles, row_key
from replay.engine.settings import Settings
from replay.engine.team import CURRENT, Team
from replay.errors import SourceError
from replay.hashing import digest
from replay.progress import Progress
from replay.store.files import TEMPORARY_SUFFIX
from replay.store.store import Store
from replay.training.batch import Scores, TokenRow
from replay.training.objective import RowObjective
from replay.version import __version__

ARITHMETIC_VERSION = 1
"""Part of the key of cached scores and resume points. Raise it with any change to a layer's arithmetic."""


@dataclass(frozen=True)
class Engine:
    settings: Settings
    store: Store
    progress: Progress
    team: Team = field(default_factory=lambda: CURRENT.get() or Team())

    def score(self, checkpoint: Checkpoint, rows: Sequence[TokenRow], label: str, top_k: int = 0) -> list[Scores]:
        """Scores are cached for each row, so the reference model sees a rollout only once."""
        folder = self.store.folder("scores") / self._key(checkpoint)
        cache = ScoreFiles(folder, top_k)
        if wanted := [row for row in rows if cache.get(row) is None]:
            with self._scratch(digest([folder.name, [row_key(row, top_k) for row in wanted]])) as scratch:
                self._run(Job(label, checkpoint, self.settings, wanted, top_k, scratch, folder))
        return _collect(cache, rows)

    @contextmanager
    def gradient(
        self, checkpoint: Checkpoint, objectives: Sequence[RowObjective], probes: Probes = NO_PROBES
    ) -> Iterator[tuple[Gradient, list[Scores]]]:
        """Scratch files are removed if the caller finishes. If not, the same call goes on from them."""
        rows, top_k = [objective.row for objective in objectives], objectives[0].top_k
        label = f"Replaying in {self.settings.precision}"
        with self._scratch(digest([self._key(checkpoint), _fingerprint(objectives, probes)])) as scratch:
            job = Job(label, checkpoint, self.settings, rows, top_k, scratch, scratch / "scores", objectives, probes)
            yield self._run(job), _collect(job.scores, rows)

    def _run(self, job: Job) -> Gradient:
        self.team.broadcast(job)
        return job.run(self.team, self.progress)

    def _key(self, checkpoint: Checkpoint) -> str:
        setup = machine.describe(self.settings), asdict(self.settings.tiling)
        return digest([__version__, ARITHMETIC_VERSION, checkpoint.id, *setup])

    @contextmanager
    def _scratch(self, key: str) -> Iterator[Path]:
        folder = self.store.folder("scratch") / key
        with self.store.lock(key):
            folder.mkdir(exist_ok=True)
            for half_written in folder.glob(f".*{TEMPORARY_SUFFIX}"):
                half_written.unlink()
            yield folder
            shutil.rmtree(folder)


def _collect(files: ScoreFiles, rows: Sequence[TokenRow]) -> list[Scores]:
    found = [scores for row in rows if (scores := files.get(row))]
    if len(found) < len(rows):
        raise SourceError("the store's scores were removed during the replay; run the same command again")
    return found


def _fingerprint(objectives: Sequence[RowObjective], probes: Probes) -> str:
    hasher = hashlib.sha256(repr(list(probes.unit_of_row)).encode())
    for each in objectives:
        hasher.update(repr((row_key(each.row, each.top_k), each.objective, each.advantage, each.weight)).encode())
        hasher.update(b"" if each.reference_K is None else each.reference_K.tobytes())
    for name, positions in sorted(probes.positions.items()):
        hasher.update(name.encode() + positions.astype(np.int64).tobytes())
    return hasher.hexdigest()
