"""The arithmetic of the fold, on one block of one tensor: read it, add each adapter's change, round it to bf16.

Shapes: O outputs (rows), R rank, I inputs (columns), N the flat elements of a block.
"""

import math
import mmap
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from threading import Event

import numpy as np

from replay import bf16
from replay.bf16 import Array
from replay.checkpoints.tensors import StoredTensor, spans
from replay.errors import InputError
from replay.folding.adapter import InvalidFoldError, LowRank, shown
from replay.folding.product import exact_product, fast_product

BLOCK = 2**20
"""Elements handled at a time: enough rows for an efficient product, few enough to stay in the shared cache."""
NARROWING_SPAN = 2**16
"""Elements that numpy rounds to bf16 at a time. It makes several passes, which should stay in a core's own cache."""
CACHE_LINE = 64
"""In bytes."""
BF16_NAN = 0x7FC0
"""What any NaN becomes in a head. torch's scalar cast gives this, and its vector casts differ among themselves."""


@dataclass(frozen=True)
class Change:
    """What one adapter adds to some rows of a weight."""

    b_OR: Array
    a_RI: Array
    scale: float


@dataclass(frozen=True)
class Block:
    """Consecutive elements of a tensor. If they are to change, they are whole rows."""

    tensor: StoredTensor
    start: int
    stop: int
    changes: Sequence[Change] = ()

    @property
    def size(self) -> int:
        return self.stop - self.start


def blocks_of(tensor: StoredTensor, adapters: Sequence[LowRank]) -> Iterator[Block]:
    """A tensor's blocks in order. Its factors are read for the first, and let go with the last."""
    changes = [
        Change(factors.b.whole(), factors.a.whole(), adapter.scale)
        for adapter in adapters
        if (factors := adapter.factors.get(tensor.name))
    ]
    if not changes:
        for start, stop in spans(tensor.size, BLOCK):
            yield Block(tensor, start, stop)
        return
    rows, columns = tensor.shape
    block_count = math.ceil(rows / max(1, BLOCK // columns))
    for first, last in spans(rows, math.ceil(rows / block_count)):
        of_rows = [Change(change.b_OR[first:last], change.a_RI, change.scale) for change in changes]
        yield Block(tensor, first * columns, last * columns, of_rows)


class StoppedError(Exception):
    """The fold was given up, for a reason that another thread reports."""


class Workbench:
    """One thread's buffers. What it returns for one block is overwritten by the next."""

    def __init__(self, *, use_torch: bool, stop: Event) -> None:
        self._use_torch = use_torch
        self._stop = stop
        self._allocate(0)

    def _allocate(self, size: int) -> None:
        self._master_N = _aligned(size, "f4")
        self._spare_N = _aligned(size, "f4")
        self._head_N = _aligned(size, "u2")

    def master(self, block: Block) -> Array:
        """The block's values after the fold."""
        if block.size > len(self._master_N):
            self._allocate(max(block.size, BLOCK))
        with np.errstate(all="ignore"):
            master_N = self._read(block)
            for change in block.changes:
                if self._stop.is_set():
                    raise StoppedError
                master_N = self._add(change, master_N)
        return master_N

    def head(self, block: Block, master_N: Array) -> Array:
        """Those values as bf16 bits. Raises InvalidFoldError if they were changed and one is not finite."""
        head_N = self._narrowed(master_N)
        # No addition makes an infinity or a NaN finite again, so one look after the last adapter is enough.
        if self._is_finite(master_N):
            return head_N
        if block.changes:
            index = block.tensor.index(block.start + int(np.isfinite(master_N).argmin()))
            raise InvalidFoldError(f"{shown(block.tensor.name)} is not finite at {index} after the fold")
        head_N[np.isnan(master_N)] = BF16_NAN
        return head_N

    def _read(self, block: Block) -> Array:
        """fp32 values are left where they are mapped, which saves a copy."""
        bits_N = _mapped(block)
        if block.tensor.dtype == "F32":
            return np.require(bits_N.view(np.float32), requirements=["ALIGNED"])
        master_N = self._master_N[: block.size]
        if block.tensor.dtype == "BF16":
            np.left_shift(bits_N, 16, out=master_N.view(np.uint32), dtype=np.uint32)
        else:
            master_N[:] = bits_N.view(np.float16)
        return master_N

    def _add(self, change: Change, master_N: Array) -> Array:
        """The scaling and the addition each round, so they must not be fused with the product or each other."""
        product = fast_product if self._use_torch else exact_product
        # The sum replaces the change, so the two buffers take turns.
        buffer = self._spare_N if np.may_share_memory(master_N, self._master_N) else self._master_N
        change_N = buffer[: len(master_N)]
        product(change.b_OR, change.a_RI, change_N.reshape(len(change.b_OR), -1))
        change_N *= np.float32(change.scale)
        return np.add(master_N, change_N, out=change_N)

    def _narrowed(self, master_N: Array) -> Array:
        head_N = self._head_N[: len(master_N)]
        if self._use_torch:
            import torch

            torch.from_numpy(head_N).view(torch.bfloat16).copy_(torch.from_numpy(master_N))
        else:
            for start, stop in spans(len(master_N), NARROWING_SPAN):
                head_N[start:stop] = bf16.narrow(master_N[start:stop])
        return head_N

    def _is_finite(self, master_N: Array) -> bool:
        """A finite sum is the cheapest proof. One that is not may only have overflowed."""
        if self._use_torch:
            import torch

            if math.isfinite(torch.from_numpy(master_N).sum()):
                return True
        return bool(np.isfinite(master_N).all())


def _aligned(size: int, dtype: str) -> Array:
    """An empty array that starts on a cache line. numpy's own do not, so that many vector stores would touch two."""
    nbytes = size * np.dtype(dtype).itemsize
    raw = np.empty(nbytes + CACHE_LINE, np.uint8)
    skip = -raw.ctypes.data % CACHE_LINE
    return raw[skip : skip + nbytes].view(dtype)


def _mapped(block: Block) -> Array:
    """The block's bits. The mapping ends with the array, so resident memory does not grow.

    It is never written to, but torch only takes arrays that could be: hence a private mapping.
    """
    tensor = block.tensor
    first_byte = tensor.offset + block.start * tensor.width
    nbytes = block.size * tensor.width
    skip = first_byte % mmap.ALLOCATIONGRANULARITY
    with tensor.path.open("rb", buffering=0) as file:
        if os.fstat(file.fileno()).st_size < first_byte + nbytes:
            raise InputError(f"{tensor.path}: {shown(tensor.name)} is cut short; fetch the file again")
        mapping = mmap.mmap(file.fileno(), skip + nbytes, access=mmap.ACCESS_COPY, offset=first_byte - skip)
    return np.frombuffer(mapping, f"<u{tensor.width}", block.size, skip)
