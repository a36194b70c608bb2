"""Tensors that outlive a task: on the device up to a budget, then in the memory of a GPU's host, then on disk."""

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


@dataclass(frozen=True)
class _Parked:
    """A GPU's tensor, in the host's memory."""

    on_host: Tensor
    device: torch.device

    def load(self) -> Tensor:
        return self.on_host.to(self.device)


class Stash:
    def __init__(self, folder: Path, budget: int, host_budget: int, workers: Workers) -> None:
        self._folder, self._free, self._host_free, self._workers = folder, budget, host_budget, workers
        self._entries: dict[Key, Tensor | _Parked | _Spilled] = {}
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
            fits_host = not fits and tensor.nbytes <= self._host_free
            self._free -= tensor.nbytes if fits else 0
            self._host_free -= tensor.nbytes if fits_host else 0
        if fits:
            self._entries[key] = tensor.contiguous()
        elif fits_host:
            self._entries[key] = _Parked(tensor.contiguous().cpu(), tensor.device)
        else:
            self._entries[key] = self._spill(tensor)
        self._workers.wake()

    def get(self, key: Key) -> Tensor:
        self._workers.wait_for(lambda: key in self._entries)
        entry = self._entries[key]
        return entry if isinstance(entry, Tensor) else entry.load()

    def pop(self, key: Key) -> Tensor:
        tensor = self.get(key)
        self.discard(key)
        return tensor

    def discard(self, key: Key) -> None:
        entry = self._entries.pop(key)
        if isinstance(entry, _Spilled):
            entry.path.unlink()
            return
        with self._workers.changed:
            if isinstance(entry, _Parked):
                self._host_free += entry.on_host.nbytes
            else:
                self._free += entry.nbytes

    def discard_where(self, unwanted: Callable[[Key], bool]) -> None:
        for key in [key for key in self._entries if unwanted(key)]:
            self.discard(key)

    def _spill(self, tensor: Tensor) -> _Spilled:
        self._folder.mkdir(parents=True, exist_ok=True)
        path = self._folder / str(next(self._names))
        path.write_bytes(tensor.contiguous().cpu().numpy().data)
        return _Spilled(path, tensor.shape, tensor.dtype, tensor.device)
