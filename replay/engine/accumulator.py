"""One block's gradient. Tiles add to it in a fixed order: rows ascending, and within a row its tiles descending.

On disk it is the number of rows that it holds (8 bytes), then its values. The file is replaced atomically,
so it is its own resume point: rows that it already holds are not added again.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from replay.bf16 import Array
from replay.checkpoints.tensors import spans
from replay.engine import machine
from replay.engine.addends import Addend, Places
from replay.engine.blocks import Block, Piece
from replay.engine.settings import Tiling
from replay.engine.workers import Workers
from replay.models.products import SIDE_STEP
from replay.store.files import atomic

HEADER_BYTES = 8
ALIGNMENT = 16


@dataclass(frozen=True)
class Probes:
    """Weights at which the running sum is noted after each unit of rows, which gives each unit's own gradient."""

    positions: Mapping[str, Array] = field(default_factory=dict)
    """For each tensor, ascending flat indices."""
    unit_of_row: Sequence[int] = ()
    alone: bool = False
    """The gradient is formed nowhere else, which spares its memory and a third of the work."""

    @cached_property
    def units(self) -> int:
        return max(self.unit_of_row, default=-1) + 1

    def within(self, piece: Piece) -> tuple[slice, Array]:
        """Which of its tensor's probes lie in a piece, and where."""
        positions = self.positions.get(piece.tensor, np.empty(0, np.int64))
        first, last = np.searchsorted(positions, [piece.start, piece.start + piece.size])
        return slice(first, last), positions[first:last] - piece.start


NO_PROBES = Probes()


@dataclass(frozen=True)
class Ticket:
    """A tile's place in the queue for one block."""

    number: int
    unit: int | None
    """Set on the tile that finishes a row."""


class Placement:
    """Where each trained piece's gradient, and then its probes, lie among a block's values."""

    def __init__(self, block: Block, probes: Probes) -> None:
        self.gradient: dict[str, int] = {}
        self.probes: dict[str, int] = {}
        self.size = 0
        for piece in block.trained:
            probed = len(probes.within(piece)[1])
            summed = probed if probes.alone else piece.size
            self.gradient[piece.name] = self.size
            self.probes[piece.name] = self.size + summed
            used = summed + probes.units * probed
            self.size += -(-used // ALIGNMENT) * ALIGNMENT


@dataclass
class _Share:
    """Some rows of one gradient, with their own queue. Where it is formed at probes alone, `values` is just those."""

    rows: slice
    values: Tensor
    places: Places
    probe_sums_UP: Tensor
    serving: int = 0


def rows_held(path: Path) -> int:
    if not path.exists():
        return 0
    with path.open("rb") as file:
        return int.from_bytes(file.read(HEADER_BYTES), "little")


class Accumulator:
    def __init__(self, block: Block, path: Path, probes: Probes, tiling: Tiling, prototype: Tensor) -> None:
        self.path, self.rows = path, rows_held(path)
        self._saved_rows = self.rows
        self._block, self._probes, self._tiling = block, probes, tiling
        self._placement = Placement(block, probes)
        self._shares: dict[str, list[_Share]] = {}
        if self.rows:
            self.values = machine.large_tensor(self._placement.size, prototype.dtype, torch.device("cpu"))
            with path.open("rb") as file:
                file.seek(HEADER_BYTES)
                file.readinto(self.values.numpy().data)
        else:
            self.values = machine.large_tensor(self._placement.size, prototype.dtype, prototype.device).zero_()

    def move_to(self, device: torch.device) -> None:
        """Make it ready to be added to on this device."""
        if not self._shares:
            self.values = self.values.to(device)
            self._shares = {piece.name: self._split(piece) for piece in self._block.trained}

    def park_on_host(self) -> None:
        """Free the device's memory."""
        self._shares = {}
        self.values = self.values.cpu()

    def _split(self, piece: Piece) -> list[_Share]:
        placement, units = self._placement, self._probes.units
        summed = self.values[placement.gradient[piece.name] : placement.probes[piece.name]]
        positions = self._probes.within(piece)[1]
        sums_UP = self.values[placement.probes[piece.name] :][: units * len(positions)].view(units, len(positions))

        def places(flat: Array) -> Places:
            return Places(flat, torch.from_numpy(flat).to(self.values.device))

        if self._probes.alone:
            return [_Share(slice(None), summed, places(positions), sums_UP)] if len(positions) else []
        gradient = summed.view(piece.shape)
        width = piece.size // piece.shape[0]
        height = max(1, self._tiling.gradient_values // width)
        if height > SIDE_STEP:
            height -= height % SIDE_STEP  # A share's product then needs no padding.
        shares = []
        for start, stop in spans(piece.shape[0], height):
            first, last = np.searchsorted(positions, [start * width, stop * width])
            own = places(positions[first:last] - start * width)
            shares.append(_Share(slice(start, stop), gradient[start:stop], own, sums_UP[:, first:last]))
        return shares

    def holds(self, name: str) -> bool:
        return name in self._shares

    def queue(self, rows: Sequence[int]) -> list[Ticket | None]:
        """Start a sweep over tiles that belong to these rows. A row that is already held gets no ticket."""
        for shares in self._shares.values():
            for share in shares:
                share.serving = 0
        held = sum(row < self.rows for row in rows)
        tickets: list[Ticket | None] = [None] * held
        for index in range(held, len(rows)):
            ends_row = index + 1 == len(rows) or rows[index + 1] != rows[index]
            unit = self._probes.unit_of_row[rows[index]] if ends_row and self._probes.unit_of_row else None
            tickets.append(Ticket(index - held, unit))
        return tickets

    def add(self, name: str, ticket: Ticket | None, workers: Workers, addend: Addend) -> None:
        """Add to each share of a gradient, when the ticket's turn comes."""
        if ticket is None:
            return
        for share in self._shares[name]:
            at_probes = addend.at(share.places) if self._probes.alone else None
            with _turn(share, ticket, workers):
                if at_probes is None:
                    addend.add_to(share.values, share.rows)
                else:
                    share.values.add_(at_probes)
                if ticket.unit is not None and len(share.places.flat):
                    noted = share.values if self._probes.alone else share.values.take(share.places.flat)
                    share.probe_sums_UP[ticket.unit] = noted

    def save(self) -> None:
        if self.rows > self._saved_rows:
            with atomic(self.path) as file:
                file.write(self.rows.to_bytes(HEADER_BYTES, "little"))
                file.write(self.values.cpu().numpy().data)
            self._saved_rows = self.rows


@contextmanager
def _turn(share: _Share, ticket: Ticket, workers: Workers) -> Iterator[None]:
    workers.wait_for(lambda: share.serving == ticket.number)
    yield
    share.serving += 1
    workers.wake()
