"""A tensor inside a safetensors file, read a slice at a time so that its size never matters."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from io import BufferedReader
from pathlib import Path

import numpy as np
from safetensors import SafetensorError, safe_open

from replay import bf16, jsontext
from replay.bf16 import Array
from replay.checkpoints import numbers
from replay.errors import InputError
from replay.sources.download import refuse_placeholder
from replay.wording import brief

CHUNK = 2**18
"""Elements handled at a time. Sums are taken per chunk, so this is part of the summation order."""
WEIGHT_TYPES = ("BF16", "F16", "F32")
UNIT_ROUNDOFF = {"BF16": 2.0**-8, "F16": 2.0**-11, "F32": 2.0**-24, "F64": 2.0**-53}
"""The largest share of a value that rounding to each type can change."""

_CUT_SHORT = ("incomplete", "headertoosmall", "invalidheaderlength")
"""In what the safetensors library says of a file whose length is not the one in its header."""


def spans(length: int, step: int = CHUNK) -> Iterator[tuple[int, int]]:
    """The start and stop of each consecutive piece."""
    for start in range(0, length, step):
        yield start, min(start + step, length)


def encode(values: Array, dtype: str) -> Array:
    """The bits of fp32 values, rounded to one of the weight types."""
    if dtype == "BF16":
        return bf16.narrow(values)
    narrowed = values.astype(numbers.NATIVE_TYPES[dtype], copy=False)
    return narrowed.view(f"<u{narrowed.itemsize}")


def decode(bits: Array, dtype: str) -> Array:
    """The numbers that some bits stand for. Floats come in at least fp32, and integers as doubles."""
    values = numbers.exact(bits, dtype)
    return values.astype(np.float64) if values.dtype.kind in "iu" else values


def rounded(values: Array, dtype: str) -> Array:
    """fp32 values as a tensor of this type would hold them."""
    return decode(encode(values, dtype), dtype)


@dataclass(frozen=True)
class StoredTensor:
    name: str
    path: Path
    dtype: str
    shape: tuple[int, ...]
    offset: int
    nbytes: int
    file_sha256: str
    """With the offset and `held_as`, it names the content. Caches are keyed by these."""
    held_as: str | None = None
    """A type that values are rounded to as they are read, where a trainer holds the tensor in a narrower one."""

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def width(self) -> int:
        """The bytes of one element."""
        return max(1, self.nbytes // max(1, self.size))

    def bits(self, start: int = 0, stop: int | None = None) -> Array:
        """Flat elements as unsigned integers of their own width."""
        length = (self.size if stop is None else stop) - start
        if packed := numbers.PACKED_BITS.get(self.dtype):
            first, skip = divmod(start * packed, 8)
            raw = self._read(first, math.ceil((skip + length * packed) / 8), "u1")
            return numbers.unpack(raw, packed, skip, length)
        return self._read(start * self.width, length, f"<u{self.width}")

    def _read(self, first_byte: int, length: int, dtype: str) -> Array:
        out = np.empty(length, dtype)
        with self.path.open("rb") as file:
            file.seek(self.offset + first_byte)
            self._fill(out, file)
        return out

    def _fill(self, out: Array, file: BufferedReader) -> None:
        if file.readinto(out.data) != out.nbytes:
            raise InputError(f"{self.path}: {self.name} is cut short; fetch the file again")

    def pieces(self, start: int, stop: int, buffer: Array) -> Iterator[Array]:
        """The bits of flat elements of whole bytes, read into one buffer. Each piece overwrites the one before."""
        with self.path.open("rb") as file:
            file.seek(self.offset + start * self.width)
            for first, last in spans(stop - start, len(buffer)):
                piece = buffer[: last - first]
                self._fill(piece, file)
                yield piece

    def row_bits(self, indices: Array) -> Array:
        """The bits of some rows of a matrix."""
        out = np.empty((len(indices), self.shape[1]), f"<u{self.width}")
        with self.path.open("rb", buffering=0) as file:
            for row, index in zip(out, indices.tolist(), strict=True):
                file.seek(self.offset + index * row.nbytes)
                file.readinto(row.data)
        return out

    def decode(self, bits: Array) -> Array:
        values = decode(bits, self.dtype)
        if self.held_as in (None, self.dtype):
            return values
        return rounded(values, str(self.held_as))

    def values(self, start: int = 0, stop: int | None = None) -> Array:
        """Flat elements as numbers."""
        return self.decode(self.bits(start, stop))

    def at(self, positions: Array) -> Array:
        """The values at some flat positions."""
        mapped = np.memmap(self.path, f"<u{self.width}", "r", self.offset, self.size)
        return self.decode(np.array(mapped[positions]))

    def whole(self) -> Array:
        """All of a small tensor, in its own shape. Integers stay integers."""
        values = numbers.exact(self.bits(), self.dtype) if self.held_as is None else self.values()
        return values.reshape(self.shape)

    def index(self, flat: int) -> list[int]:
        """A flat position as an index on each axis."""
        return [int(axis) for axis in np.unravel_index(flat, self.shape)]


Tensors = Mapping[str, StoredTensor]
"""A model's weights, an adapter, a master, a gradient or an optimizer's moments."""


def first_difference(first: StoredTensor, second: StoredTensor) -> int | None:
    """The first flat position at which two tensors of one shape and type hold other bits."""
    for start, stop in spans(first.size):
        differing = np.flatnonzero(first.bits(start, stop) != second.bits(start, stop))
        if len(differing):
            return start + int(differing[0])
    return None


def shard_fault(path: Path) -> str | None:
    """Why a file is not a safetensors file, if it is not."""
    try:
        with safe_open(path, "numpy"):
            return None
    except SafetensorError as error:
        is_cut = any(words in str(error).lower().replace(" ", "") for words in _CUT_SHORT)
        cause = f"cut short or padded, at {path.stat().st_size:,} bytes" if is_cut else brief(error, 120)
        return f"not a valid safetensors file ({cause})"


def read_tensors(path: Path, file_sha256: str) -> dict[str, StoredTensor]:
    """The tensors of one file, in the order of their bytes. Only the header is read."""
    if fault := shard_fault(path):
        refuse_placeholder(path, str(path))
        raise InputError(f"{path}: {fault}; fetch it again")
    with path.open("rb") as file:
        header_bytes = int.from_bytes(file.read(8), "little")
        header = jsontext.parse(file.read(header_bytes), str(path))
    header.pop("__metadata__", None)
    tensors = []
    for name, entry in header.items():
        begin, end = entry["data_offsets"]
        tensor = StoredTensor(
            name=name,
            path=path,
            dtype=entry["dtype"],
            shape=tuple(entry["shape"]),
            offset=8 + header_bytes + begin,
            nbytes=end - begin,
            file_sha256=file_sha256,
        )
        if tensor.dtype not in numbers.KNOWN_TYPES:
            raise InputError(f"{path}: {brief(name)} is {tensor.dtype}, an unknown type; upgrade grpo-replay")
        tensors.append(tensor)
    tensors.sort(key=lambda tensor: (tensor.offset, tensor.nbytes))
    return {tensor.name: tensor for tensor in tensors}
