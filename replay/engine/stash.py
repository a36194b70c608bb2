"""Tensors that outlive a task: in memory up to a budget, and on disk beyond it."""

import itertools
import shutil
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from replay.engine.workers import Workers

Key = tuple[Hashable, ...]


@dataclass(frozen=True)
class _Spilled:
    path: Path
    shape: torch.Size
    dtype: torch.dtype
    device: torch.device

    def load(self) -> Tensor:
        tensor = torch.empty(self.shape, dtype=self.dtype)
        with self.path.open("rb") as file:
            file.readinto(tensor.numpy().data)
        return tensor.to(self.device)


class Stash:
    def __init__(self, folder: Path, budget: int, workers: Workers) -> None:
        self._folder, self._free, self._workers = folder, budget, workers
        self._entries: dict[Key, Tensor | _Spilled] = {}
        self._names = itertools.count()
        self.close()

    def close(self) -> None:
        shutil.rmtree(self._folder, ignore_errors=True)

    def put(self, key: Key, tensor: Tensor) -> None:
        """A key that is already there is left alone: a tile that runs again sends the same values."""
        if key in self._entries:
            return
        with self._workers.changed:
            fits = tensor.nbytes <= self._free
            self._free -= tensor.nbytes if fits else 0
        self._entries[key] = tensor.contiguous() if fits else self._spill(tensor)
        self._workers.wake()

    def get(self, key: Key) -> Tensor:
        self._workers.wait_for(lambda: key in self._entries)
        entry = self._entries[key]
        return entry.load() if isinstance(entry, _Spilled) else entry

    def pop(self, key: Key) -> Tensor:
        tensor = self.get(key)
        self.discard(key)
        return tensor

    def discard(self, key: Key) -> None:
        entry = self._entries.pop(key)
        if isinstance(entry, _Spilled):
            entry.path.unlink()
        else:
            with self._workers.changed:
                self._free += entry.nbytes

    def discard_where(self, unwanted: Callable[[Key], bool]) -> None:
        for key in [key for key in self._entries if unwanted(key)]:
            self.discard(key)

    def _spill(self, tensor: Tensor) -> _Spilled:
        self._folder.mkdir(parents=True, exist_ok=True)
        path = self._folder / str(next(self._names))
        path.write_bytes(tensor.contiguous().cpu().numpy().data)
        return _Spilled(path, tensor.shape, tensor.dtype, tensor.device)
