"""The engine's side of `replay.models.context`: a block in use, and a pack's or a tile's view of it."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from replay.engine import machine
from replay.engine.accumulator import Accumulator, Ticket
from replay.engine.addends import Addend, Product, Whole
from replay.engine.blocks import Block
from replay.engine.settings import Settings, Tiling
from replay.engine.stash import Stash
from replay.engine.tiles import Tile
from replay.engine.workers import Workers

ALL = slice(None)


@dataclass(frozen=True)
class Arithmetic:
    """How a pass computes."""

    tiling: Tiling
    rounds: bool
    rounds_convolution: bool
    multiplies_in_bf16: bool

    @classmethod
    def of(cls, settings: Settings, hidden: int) -> "Arithmetic":
        rounds = settings.precision == "bf16"
        rounds_convolution = rounds and settings.narrow_convolution
        return cls(settings.tiling(hidden), rounds, rounds_convolution, machine.multiplies_in_bf16(settings))


@dataclass
class BlockInUse:
    """A block during a sweep. Weights come and go, so a pullback looks them up here instead of holding them."""

    block: Block
    arithmetic: Arithmetic
    workers: Workers
    stash: Stash
    weights: dict[str, Tensor] = field(default_factory=dict)
    accumulator: Accumulator | None = None
    tickets: dict[Tile, Ticket | None] = field(default_factory=dict)


class PackContext:
    """`cuts` says where each tile lies in the tensors at hand. Each tile adds its own gradient, in its own turn."""

    def __init__(
        self, use: BlockInUse, tiles: Sequence[Tile], cuts: Sequence[slice], *, pulls_back: bool = True
    ) -> None:
        self._use = use
        self.pulls_back = pulls_back
        self._parts = list(zip(cuts, tiles, strict=True))
        self.rounds = use.arithmetic.rounds
        self.rounds_convolution = use.arithmetic.rounds_convolution

    def round(self, values: Tensor) -> Tensor:
        return values.copy_(values.to(torch.bfloat16)) if self.rounds else values

    def operand(self, values: Tensor) -> Tensor:
        return values.bfloat16() if self._use.arithmetic.multiplies_in_bf16 else self.round(values)

    def has(self, name: str) -> bool:
        return name in self._use.weights

    def weight(self, name: str) -> Tensor:
        return self._use.weights[name]

    def adapter_scale(self, projection: str) -> float | None:
        return self._use.block.adapter_scales.get(projection)

    def trains(self, name: str) -> bool:
        return self._use.accumulator is not None and self._use.accumulator.holds(name)

    def add_sum(self, name: str, terms: Tensor) -> None:
        if self.trains(name):
            for cut, tile in self._parts:
                self.add(name, tile, Whole(self.round(terms[cut].reshape(-1, terms.shape[-1]).sum(0))))

    def add_product(self, name: str, dy_TO: Tensor, x_TI: Tensor) -> None:
        if not self.trains(name):
            return
        rounding = self.round if self.rounds else None
        if self._use.arithmetic.multiplies_in_bf16:
            dy_TO, x_TI, rounding = dy_TO.bfloat16(), x_TI.bfloat16(), None
        for cut, tile in self._parts:
            self.add(name, tile, Product(dy_TO[cut], x_TI[cut], rounding))

    def add(self, name: str, tile: Tile, addend: Addend) -> None:
        """Add to a weight's gradient when the tile's turn comes. A frozen weight has none."""
        use = self._use
        if use.accumulator is not None and use.accumulator.holds(name):
            use.accumulator.add(name, use.tickets[tile], use.workers, addend)

    def tiles(self) -> list[tuple[slice, "TileContext"]]:
        return [(cut, TileContext(self._use, tile, pulls_back=self.pulls_back)) for cut, tile in self._parts]


class TileContext(PackContext):
    def __init__(self, use: BlockInUse, tile: Tile, *, pulls_back: bool = True) -> None:
        super().__init__(use, [tile], [ALL], pulls_back=pulls_back)
        self._tile = tile
        self.tile = tile.index
        self.position = tile.start
        self.is_last = tile.is_last
        self.delta_chunk = use.arithmetic.tiling.delta_chunk
        self.attention_block = use.arithmetic.tiling.attention_block

    def add_gradient(self, name: str, gradient: Tensor) -> None:
        self.add(name, self._tile, Whole(self.round(gradient)))

    def send(self, key: str, value: Tensor) -> None:
        self._use.stash.put((self._use.block.key, self._tile.row, self.tile, key), value)

    def receive(self, key: str, tile: int, *, consume: bool = False) -> Tensor:
        stash = self._use.stash
        return (stash.pop if consume else stash.get)((self._use.block.key, self._tile.row, tile, key))
