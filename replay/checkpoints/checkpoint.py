"""A checkpoint is a flat folder. Its id is the digest of {file name: SHA-256}."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open

from replay import bf16, jsontext
from replay.bf16 import Array
from replay.errors import InputError
from replay.hashing import digest
from replay.wording import brief

SHARD_SUFFIX = ".safetensors"
INDEX_FILE = "model.safetensors.index.json"
CHUNK = 2**18
"""Elements handled at a time. Sums are taken per chunk, so this is part of the summation order."""

_FLOATS = {"F16": "<f2", "F32": "<f4", "F64": "<f8"}


def spans(length: int, step: int = CHUNK) -> Iterator[tuple[int, int]]:
    for start in range(0, length, step):
        yield start, min(start + step, length)


@dataclass(frozen=True)
class StoredTensor:
    name: str
    path: Path
    dtype: str
    shape: tuple[int, ...]
    offset: int
    nbytes: int

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def bits(self, start: int = 0, stop: int | None = None) -> Array:
        """Flat elements as unsigned integers of their own width."""
        width = max(1, self.nbytes // max(1, self.size))
        out = np.empty((self.size if stop is None else stop) - start, f"<u{width}")
        with self.path.open("rb") as file:
            file.seek(self.offset + start * width)
            if file.readinto(out.data) != out.nbytes:
                raise InputError(f"{self.path}: {self.name} is cut short; fetch the file again")
        return out

    def rows(self, indices: Array) -> Array:
        """The bits of some rows of a bf16 matrix."""
        out = np.empty((len(indices), self.shape[1]), "<u2")
        with self.path.open("rb", buffering=0) as file:
            for row, index in zip(out, indices.tolist(), strict=True):
                file.seek(self.offset + index * row.nbytes)
                file.readinto(row.data)
        return out

    def decode(self, bits: Array) -> Array:
        if self.dtype == "BF16":
            return bf16.widen(bits)
        return bits.view(_FLOATS[self.dtype]) if self.dtype in _FLOATS else bits.astype(np.float64)

    def values(self, start: int = 0, stop: int | None = None) -> Array:
        return self.decode(self.bits(start, stop))

    def at(self, positions: Array) -> Array:
        """The values at some flat positions."""
        width = self.nbytes // self.size
        return self.decode(np.array(np.memmap(self.path, f"<u{width}", "r", self.offset, self.size)[positions]))

    def index(self, flat: int) -> list[int]:
        return [int(axis) for axis in np.unravel_index(flat, self.shape)]


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    files: Mapping[str, str]
    """File name to SHA-256, already checked against the bytes."""

    @property
    def id(self) -> str:
        return digest(dict(self.files))

    @cached_property
    def tensors(self) -> dict[str, StoredTensor]:
        """Every tensor, in the order of the shards and of the bytes within each."""
        tensors: dict[str, StoredTensor] = {}
        for shard in sorted(name for name in self.files if name.endswith(SHARD_SUFFIX)):
            for tensor in _read_shard(self.folder / shard):
                if tensor.name in tensors:
                    other = tensors[tensor.name].path.name
                    raise InputError(f"{tensor.path}: {brief(tensor.name)} is also in {other}; keep one of the two")
                tensors[tensor.name] = tensor
        if not tensors:
            raise InputError(f"{self.folder}: no tensors in any {SHARD_SUFFIX} file; other formats are never loaded")
        return tensors

    def json(self, name: str) -> dict[str, Any]:
        if name not in self.files:
            raise InputError(f"{self.folder}: {name} is missing; give the whole checkpoint")
        value = jsontext.load(self.folder / name)
        if not isinstance(value, dict):
            raise InputError(f"{self.folder / name}: the top level is not an object; give an unedited checkpoint")
        return value


def layout_differences(first: Checkpoint, second: Checkpoint) -> dict[str, tuple[str, str]]:
    """The tensors that are missing, extra, or of another type or shape, with what each checkpoint holds."""

    def kind(checkpoint: Checkpoint, name: str) -> str:
        tensor = checkpoint.tensors.get(name)
        return f"{tensor.dtype} {list(tensor.shape)}" if tensor else "no such tensor"

    kinds = {name: (kind(first, name), kind(second, name)) for name in sorted(first.tensors | second.tensors)}
    return {name: pair for name, pair in kinds.items() if pair[0] != pair[1]}


def _read_shard(path: Path) -> list[StoredTensor]:
    try:
        with safe_open(path, "numpy"):
            pass
    except SafetensorError as error:
        raise InputError(f"{path}: not a valid safetensors file ({brief(error, 120)}); fetch it again") from error
    with path.open("rb") as file:
        header_bytes = int.from_bytes(file.read(8), "little")
        header = jsontext.parse(file.read(header_bytes), str(path))
    header.pop("__metadata__", None)
    tensors = []
    for name, entry in header.items():
        begin, end = entry["data_offsets"]
        tensor = StoredTensor(name, path, entry["dtype"], tuple(entry["shape"]), 8 + header_bytes + begin, end - begin)
        if tensor.nbytes < tensor.size:
            raise InputError(f"{path}: {brief(name)} is {tensor.dtype}; packed number formats are not supported")
        tensors.append(tensor)
    return sorted(tensors, key=lambda tensor: (tensor.offset, tensor.nbytes))
