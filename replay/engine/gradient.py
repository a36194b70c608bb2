"""A batch's gradient while it is summed, and reading it back by tensor once it is."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from torch import Tensor

from replay.bf16 import Array
from replay.checkpoints.tensors import spans
from replay.engine.accumulator import HEADER_BYTES, Accumulator, Placement, Probes, rows_held
from replay.engine.blocks import Block, Piece
from replay.engine.memory import Home
from replay.engine.settings import Tiling

READ_VALUES = 2**22
"""About how many of the probes' sums are read at once."""
ASSUMED_DISK_RATE = 200e6
SAVE_OVERHEAD = 0.02
"""Resident gradients are saved after a wave whenever that costs no more than this share of the time."""


class Gradient:
    def __init__(
        self, blocks: Sequence[Block], folder: Path, probes: Probes, tiling: Tiling, prototype: Tensor
    ) -> None:
        self._folder, self.probes, self._tiling, self._prototype = folder, probes, tiling, prototype
        self._dtype = np.dtype(f"<f{prototype.element_size()}")
        self._resident: dict[str, Accumulator] = {}
        self._placements = {block.key: Placement(block, probes) for block in blocks}
        self._pieces: dict[str, list[tuple[Block, Piece]]] = {}
        for block in blocks:
            for piece in block.trained:
                self._pieces.setdefault(piece.tensor, []).append((block, piece))
        self._saved_at = time.monotonic()
        self._save_seconds: float | None = None

    def rows_held(self, block: Block) -> int:
        return rows_held(self._folder / block.key)

    @contextmanager
    def open(self, block: Block, rows_after: int, home: Home) -> Iterator[Accumulator]:
        """A block's accumulator for one sweep, after which it holds every row below `rows_after`."""
        accumulator = self._resident.get(block.key) or Accumulator(
            block, self._folder / block.key, self.probes, self._tiling, self._prototype
        )
        accumulator.move_to(self._prototype.device)
        yield accumulator
        accumulator.rows = max(accumulator.rows, rows_after)
        if home is Home.DISK:
            accumulator.save()
            return
        if home is Home.HOST:
            accumulator.park_on_host()
        self._resident[block.key] = accumulator

    def save_if_due(self) -> None:
        resident_bytes = sum(accumulator.values.nbytes for accumulator in self._resident.values())
        cost = resident_bytes / ASSUMED_DISK_RATE if self._save_seconds is None else self._save_seconds
        if cost <= SAVE_OVERHEAD * (time.monotonic() - self._saved_at):
            self.save()

    def save(self) -> None:
        began = time.monotonic()
        for accumulator in self._resident.values():
            accumulator.save()
        self._saved_at = time.monotonic()
        self._save_seconds = self._saved_at - began

    def release(self) -> None:
        """Move to disk, which frees the memory and lets a later run resume from the finished sum."""
        self.save()
        self._resident.clear()

    def _values(self, block: Block, start: int, length: int) -> Array:
        if block.key in self._resident:
            return self._resident[block.key].values[start : start + length].cpu().numpy()
        return np.fromfile(
            self._folder / block.key, self._dtype, length, offset=HEADER_BYTES + start * self._dtype.itemsize
        )

    def read(self, tensor: str, start: int, stop: int) -> Array:
        """Flat elements of one tensor's gradient, in the precision of the replay. A frozen tensor has none."""
        parts = []
        for block, piece in self._pieces[tensor]:
            first, last = max(start, piece.start), min(stop, piece.start + piece.size)
            if first < last:
                offset = self._placements[block.key].gradient[piece.name] + first - piece.start
                parts.append((first - start, self._values(block, offset, last - first)))
        if len(parts) == 1 and len(whole := parts[0][1]) == stop - start:
            # Adding zero turns -0 into 0, as the sum below does. A resident gradient's own memory is left alone.
            return np.add(whole, 0, out=whole if whole.flags.owndata else None)
        out = np.zeros(stop - start, self._dtype)
        for place, values in parts:
            out[place : place + len(values)] += values
        return out

    def unit_gradients(self, tensor: str, active_units: Array, run: slice = slice(None)) -> Array:
        """[active units, probes]: what each unit of rows added at a run of the tensor's probes, by default all."""
        start, stop, _ = run.indices(len(self.probes.positions[tensor]))
        sums_UP = np.zeros((len(active_units), stop - start), self._dtype)
        for block, piece in self._pieces[tensor]:
            columns, positions = self.probes.within(piece)
            first = max(start, columns.start)
            last = min(stop, columns.stop)
            if first >= last:
                continue
            origin = self._placements[block.key].probes[piece.name]
            width = len(positions)
            for low, high in spans(len(active_units), max(1, READ_VALUES // width)):
                units = active_units[low:high]
                noted = self._values(block, origin + units[0] * width, (units[-1] + 1 - units[0]) * width)
                wanted = noted.reshape(-1, width)[units - units[0], first - columns.start : last - columns.start]
                sums_UP[low:high, first - start : last - start] += wanted
        sums_UP[1:] = np.diff(sums_UP, axis=0)
        return sums_UP
