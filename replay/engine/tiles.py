"""A tile is a fixed run of one rollout's positions: the unit of work. Its context is a layer's view of it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from replay.bf16 import Array
from replay.checkpoints.tensors import spans
from replay.engine.accumulator import Accumulator, Ticket
from replay.engine.blocks import Block
from replay.engine.stash import Stash
from replay.engine.workers import Workers
from replay.training.rows import TokenRow


@dataclass(frozen=True, eq=False)
class Tile:
    row: int
    index: int
    start: int
    stop: int
    source: TokenRow
    trains: bool

    def __len__(self) -> int:
        return self.stop - self.start

    @property
    def inputs(self) -> Array:
        return self.source.tokens[self.start : self.stop]

    @property
    def scored(self) -> slice:
        """Which of the row's output tokens this tile predicts. None, if it lies inside the prompt."""
        offset = self.source.prompt_length - 1
        return slice(max(0, self.start - offset), max(0, self.stop - offset))

    @property
    def targets(self) -> Array:
        return self.source.targets[self.scored]


def tiles_of(row: int, source: TokenRow, tokens: int, trains: bool) -> list[Tile]:
    """The last token is only ever a target, so it is not run."""
    cuts = spans(len(source.tokens) - 1, tokens)
    return [Tile(row, index, start, stop, source, trains) for index, (start, stop) in enumerate(cuts)]


def backward_order(tiles: Sequence[Tile]) -> list[Tile]:
    return sorted((tile for tile in tiles if tile.trains), key=lambda tile: (tile.row, -tile.index))


@dataclass
class BlockInUse:
    """A block during a sweep. Weights come and go, so a pullback looks them up here instead of holding them."""

    block: Block
    rounds: bool
    rounds_convolution: bool
    workers: Workers
    stash: Stash
    weights: dict[str, Tensor] = field(default_factory=dict)
    accumulator: Accumulator | None = None
    tickets: dict[Tile, Ticket | None] = field(default_factory=dict)


class TileContext:
    """The engine's side of `replay.models.ops.Context`."""

    def __init__(self, use: BlockInUse, tile: Tile) -> None:
        self._use = use
        self._tile = tile
        self.tile = tile.index
        self.position = tile.start
        self.rounds = use.rounds
        self.rounds_convolution = use.rounds_convolution
        self.is_last = tile.stop == len(tile.source.tokens) - 1

    def round(self, values: Tensor) -> Tensor:
        return values.copy_(values.to(torch.bfloat16)) if self.rounds else values

    def has(self, name: str) -> bool:
        return name in self._use.weights

    def weight(self, name: str) -> Tensor:
        return self._use.weights[name]

    def adapter_scale(self, projection: str) -> float | None:
        return self._use.block.adapter_scales.get(projection)

    def trains(self, name: str) -> bool:
        return self._use.accumulator is not None and self._use.accumulator.holds(name)

    def add_gradient(self, name: str, gradient: Tensor) -> None:
        self.accumulate(name, lambda values, rows: values.add_(self.round(gradient[rows])))

    def add_product(self, name: str, dy_TO: Tensor, x_TI: Tensor) -> None:
        if self.rounds:
            self.accumulate(name, lambda values, rows: values.add_(self.round(dy_TO[:, rows].T @ x_TI)))
        else:
            self.accumulate(name, lambda values, rows: values.addmm_(dy_TO[:, rows].T, x_TI))

    def accumulate(self, name: str, add: Callable[[Tensor, slice], object]) -> None:
        """Call add(values, rows) on each share of a weight's gradient, in this tile's turn. A frozen one has none."""
        use = self._use
        if use.accumulator is not None and use.accumulator.holds(name):
            use.accumulator.add(name, use.tickets[self._tile], use.workers, add)

    def send(self, key: str, value: Tensor) -> None:
        self._use.stash.put((self._use.block.key, self._tile.row, self.tile, key), value)

    def receive(self, key: str, tile: int, *, consume: bool = False) -> Tensor:
        stash = self._use.stash
        return (stash.pop if consume else stash.get)((self._use.block.key, self._tile.row, tile, key))
