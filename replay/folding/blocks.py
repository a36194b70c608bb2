"""The arithmetic of the fold, on one block of one tensor: read it, add each adapter's change, round it to bf16.

Shapes: O outputs (rows), R rank, I inputs (columns), N the flat elements of a block.
"""

import math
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
    """One thread's buffers. What `folded` returns is overwritten by its next call."""

    def __init__(self, *, use_torch: bool, stop: Event) -> None:
        self._use_torch = use_torch
        self._stop = stop
        self._allocate(0)

    def _allocate(self, size: int) -> None:
        self._master_N = np.empty(size, np.float32)
        self._scratch_N = np.empty(size, np.float32)
        self._head_N = np.empty(size, np.uint16)

    def folded(self, block: Block) -> tuple[Array, Array]:
        """The block's new values in the master, and their bits in the head."""
        if block.size > len(self._master_N):
            self._allocate(max(block.size, BLOCK))
        master_N = self._read(block)
        with np.errstate(all="ignore"):
            for change in block.changes:
                if self._stop.is_set():
                    raise StoppedError
                self._add(change, master_N)
            head_N = self._narrowed(master_N)
        # No addition makes an infinity or a NaN finite again, so one look after the last adapter is enough.
        is_finite_N = np.isfinite(master_N, out=self._scratch_N.view(np.bool_)[: block.size])
        if is_finite_N.all():
            return master_N, head_N
        if block.changes:
            index = block.tensor.index(block.start + int(is_finite_N.argmin()))
            raise InvalidFoldError(f"{shown(block.tensor.name)} is not finite at {index} after the fold")
        head_N[np.isnan(master_N)] = BF16_NAN
        return master_N, head_N

    def _read(self, block: Block) -> Array:
        master_N = self._master_N[: block.size]
        if block.tensor.dtype == "F32":
            _read_into(master_N, block)
            return master_N
        bits_N = self._head_N[: block.size]
        _read_into(bits_N, block)
        if block.tensor.dtype == "BF16":
            np.left_shift(bits_N, 16, out=master_N.view(np.uint32), dtype=np.uint32)
        else:
            master_N[:] = bits_N.view(np.float16)
        return master_N

    def _add(self, change: Change, master_N: Array) -> None:
        """The scaling and the addition each round, so they must not be fused with the product or each other."""
        product = fast_product if self._use_torch else exact_product
        change_N = self._scratch_N[: len(master_N)]
        product(change.b_OR, change.a_RI, change_N.reshape(len(change.b_OR), -1))
        change_N *= np.float32(change.scale)
        master_N += change_N

    def _narrowed(self, master_N: Array) -> Array:
        head_N = self._head_N[: len(master_N)]
        if self._use_torch:
            import torch

            torch.from_numpy(head_N).view(torch.bfloat16).copy_(torch.from_numpy(master_N))
        else:
            for start, stop in spans(len(master_N), NARROWING_SPAN):
                head_N[start:stop] = bf16.narrow(master_N[start:stop])
        return head_N


def _read_into(out_N: Array, block: Block) -> None:
    tensor = block.tensor
    with tensor.path.open("rb") as file:
        file.seek(tensor.offset + block.start * tensor.width)
        if file.readinto(out_N.data) != out_N.nbytes:
            raise InputError(f"{tensor.path}: {shown(tensor.name)} is cut short; fetch the file again")
