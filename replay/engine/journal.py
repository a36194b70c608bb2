"""Where a long replay keeps its place: a numbered folder for each update, of which only the needed few are kept.

Every file is read back against its hash. A point that fails is passed over, so rot costs time and never accuses.
"""

import io
import json
import os
import shutil
import time
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from replay.bf16 import Array
from replay.checkpoints.tensors import Tensors, read_tensors
from replay.checkpoints.writing import write_tensors
from replay.hashing import file_sha256, sha256
from replay.store.files import atomic, write_bytes

JOURNAL_VERSION = 3
"""Part of a journal's name, so that one in another form is never opened."""
WEIGHTS = "weights"
LISTING = "point"
SYNC_SECONDS = 60.0
"""A point is forced to the disk this often, and kept until the next is. A power cut loses no more than that."""


@dataclass(frozen=True)
class History:
    """One entry for each update so far."""

    losses: Sequence[float] = ()
    gradient_norms: Sequence[float] = ()
    """Before clipping."""
    idle: Sequence[int] = ()
    """The updates in which no token counted, and which left the optimizer as it was."""
    notes: Sequence[str] = ()
    """The hash of each update's `RowNotes`, where those are taken."""
    squared_slopes: Sequence[float] = ()
    """Summed over the update's tokens."""
    swings: Sequence[float] = ()
    """The most of that which one rounding could add or take away."""

    def __len__(self) -> int:
        return len(self.losses)


@dataclass(frozen=True)
class RowNotes:
    """What each row gave to one update. Shapes: N rows, P probes."""

    gradients_NP: Array
    tokens_N: Array
    """Each row's `RowLoss.sure_tokens`."""


@dataclass(frozen=True)
class Point:
    """The trainables after some updates, and their optimizer's moments by name."""

    history: History
    weights: Tensors
    moments: Mapping[str, Tensors] = field(default_factory=dict)


class Journal:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._synced: int | None = None
        self._synced_at = time.monotonic()

    def numbers(self) -> list[int]:
        """Of the points that may be there, the newest first."""
        return sorted((int(path.name) for path in self.folder.glob("[0-9]*") if path.name.isdigit()), reverse=True)

    def read(self, number: int) -> Point | None:
        """None unless the point is whole."""
        folder = self.folder / str(number)
        with suppress(OSError):
            checksum, _, body = (folder / LISTING).read_bytes().partition(b"\n")
            if checksum != sha256(body).encode():
                return None
            listing = json.loads(body)
            history = History(**listing["history"])
            files = {folder / name: sha for name, sha in listing["files"].items()}
            notes = {self._notes_path(update): sha for update, sha in enumerate(history.notes)}
            if all(file_sha256(path) == sha for path, sha in (files | notes).items()):
                tensors = {path.name: read_tensors(path, sha) for path, sha in files.items()}
                return Point(history, tensors.pop(WEIGHTS), tensors)
        return None

    def write(
        self,
        history: History,
        shapes: Mapping[str, tuple[int, ...]],
        moments: Sequence[str],
        chunks: Iterable[Sequence[Array]],
    ) -> Point:
        """Each chunk holds the next weights, and then each of their moments."""
        folder = self.folder / str(len(history))
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir()
        paths = [folder / name for name in (WEIGHTS, *moments)]
        written = write_tensors(paths, shapes, chunks)
        files = {path.name: next(iter(each.values())).file_sha256 for path, each in zip(paths, written, strict=True)}
        # A point without moments ends a stage, and all of the next stage rests on it.
        is_due = not moments or time.monotonic() - self._synced_at > SYNC_SECONDS
        for path in paths if is_due else ():
            with path.open("r+b") as file:
                os.fsync(file.fileno())
        body = json.dumps({"history": vars(history), "files": files}).encode()
        with atomic(folder / LISTING, durable=is_due) as listing:
            listing.write(sha256(body).encode() + b"\n" + body)
        if is_due:
            self._synced, self._synced_at = len(history), time.monotonic()
        return Point(history, written[0], dict(zip(moments, written[1:], strict=True)))

    def resume_from(self, number: int) -> None:
        """A point that was read back is kept until a newer one is sure."""
        self._synced = number

    def keep_only(self, numbers: Collection[int]) -> None:
        for number in self.numbers():
            if number not in numbers and number != self._synced:
                shutil.rmtree(self.folder / str(number))

    def _notes_path(self, update: int) -> Path:
        return self.folder / f"notes-{update}"

    def write_notes(self, update: int, notes: RowNotes) -> str:
        """Returns their hash."""
        body = io.BytesIO()
        for array in (notes.gradients_NP, notes.tokens_N):
            np.save(body, array, allow_pickle=False)
        write_bytes(self._notes_path(update), body.getvalue())
        return sha256(body.getvalue())

    def read_notes(self, update: int) -> RowNotes:
        with self._notes_path(update).open("rb") as file:
            return RowNotes(np.load(file, allow_pickle=False), np.load(file, allow_pickle=False))
