"""Checkpoints and scratch files of any size that take no disk, with a count of the bytes that pass through them."""

import io
import math
import os
import threading
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest.mock import patch

from replay.checkpoints.checkpoint import Checkpoint
from replay.checkpoints.writing import shard_header
from replay.hashing import digest
from replay.models.config import read_architecture
from replay.models.layout import Layout
from simulator.wire import write

WEIGHTS = "model.safetensors"
LARGE_BYTES = 2**12
"""Reads and writes from this size are left out."""
LEADING_ZEROS = bytes(64)
"""A write that starts with these is a tensor from the device. A file of scores starts with its checksum."""


def sparse_checkpoint(folder: Path, config: Mapping[str, Any]) -> Checkpoint:
    """Its weights are zeros in bf16. Its hashes are made up, since a true one takes a read of the whole file."""
    shapes = Layout(read_architecture(dict(config), "config"), "model.").shapes()
    write(folder / "config.json", dict(config))
    with (folder / WEIGHTS).open("wb") as file:
        header_bytes = file.write(shard_header(shapes, "BF16", width=2))
        file.truncate(header_bytes + 2 * sum(math.prod(shape) for shape in shapes.values()))
    return Checkpoint(folder, {name: digest([folder.name, name]) for name in ("config.json", WEIGHTS)})


class Traffic:
    """Bytes by file, of `readinto` and of `write`."""

    def __init__(self) -> None:
        self.read: Counter[Path] = Counter()
        self.written: Counter[Path] = Counter()
        self.lock = threading.Lock()


class _HollowFile(io.FileIO):
    def __init__(self, path: Path, mode: str, traffic: Traffic) -> None:
        super().__init__(path, mode)
        self._path = path
        self._traffic = traffic

    def readinto(self, buffer: Any) -> int:
        """A large buffer is left as it is."""
        size = memoryview(buffer).nbytes
        if size < LARGE_BYTES:
            size = super().readinto(buffer) or 0
        else:
            size = min(size, os.fstat(self.fileno()).st_size - self.tell())
            self.seek(size, os.SEEK_CUR)
        with self._traffic.lock:
            self._traffic.read[self._path] += size
        return size

    def write(self, data: Any) -> int:
        view = memoryview(data)
        if view.nbytes < LARGE_BYTES or view.cast("B")[: len(LEADING_ZEROS)] != LEADING_ZEROS:
            return super().write(data)
        end = self.seek(view.nbytes, os.SEEK_CUR)
        self.truncate(max(end, os.fstat(self.fileno()).st_size))
        with self._traffic.lock:
            self._traffic.written[self._path] += view.nbytes
        return view.nbytes


@contextmanager
def hollow_files(folder: Path) -> Iterator[Traffic]:
    """For the binary files that `Path.open` opens under a folder. Only writes that are left out are counted."""
    traffic, plain_open = Traffic(), Path.open

    def hollow_open(path: Path, mode: str = "r", *args: Any, **options: Any) -> Any:
        if "b" in mode and path.is_relative_to(folder):
            return _HollowFile(path, mode, traffic)
        return plain_open(path, mode, *args, **options)

    with patch.object(Path, "open", hollow_open), patch.object(os, "fsync", lambda _: None):
        yield traffic
