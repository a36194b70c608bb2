"""The fixed units of work. A tile is a run of one rollout's positions, and a pack is the tiles that share products.

A long rollout's tiles are each a pack of their own. Consecutive short rollouts share one, since a product over few
tokens spends its time reading the matrix. A row's last bits can depend on its pack, so only the rows decide packs.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, pairwise

import numpy as np

from replay.bf16 import Array
from replay.checkpoints.tensors import spans
from replay.engine.settings import Tiling
from replay.training.rows import TokenRow


@dataclass(frozen=True, eq=False)
class Tile:
    row: int
    index: int
    start: int
    stop: int
    source: TokenRow

    def __len__(self) -> int:
        return self.stop - self.start

    @property
    def is_last(self) -> bool:
        return self.stop == len(self.source.tokens) - 1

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


@dataclass(frozen=True, eq=False)
class Pack:
    tiles: Sequence[Tile]
    trains: bool

    def __len__(self) -> int:
        return self.cuts[-1].stop

    @cached_property
    def cuts(self) -> list[slice]:
        """Where each tile lies among the pack's tokens."""
        return _cuts(len(tile) for tile in self.tiles)

    @cached_property
    def scored_cuts(self) -> list[slice]:
        """Where each tile lies among the pack's targets."""
        return _cuts(len(tile.targets) for tile in self.tiles)

    @cached_property
    def inputs(self) -> Array:
        return np.concatenate([tile.inputs for tile in self.tiles])

    @cached_property
    def targets(self) -> Array:
        return np.concatenate([tile.targets for tile in self.tiles])

    @cached_property
    def scoring_cuts(self) -> list[slice]:
        """Each tile's tokens that predict a target."""
        return [slice(cut.stop - len(tile.targets), cut.stop) for tile, cut in zip(self.tiles, self.cuts, strict=True)]


def _cuts(lengths: Iterable[int]) -> list[slice]:
    return [slice(start, stop) for start, stop in pairwise([0, *accumulate(lengths)])]


def padded(tokens: int, tiling: Tiling) -> int:
    """What a tile counts for in memory, since the delta rule pads it to whole chunks."""
    return -(-tokens // tiling.delta_chunk) * tiling.delta_chunk


def packed_rows(rows: Sequence[TokenRow], tiling: Tiling, trains: Sequence[bool] = ()) -> list[range]:
    """Runs of rows that share a pack. A long row, or one with no target, stands alone."""
    runs: list[range] = []
    room = 0
    for number, row in enumerate(rows):
        size = padded(len(row.tokens) - 1, tiling)
        has_targets = len(row.targets) > 0
        if runs and has_targets and size <= room and (not trains or trains[number] == trains[number - 1]):
            runs[-1] = range(runs[-1].start, number + 1)
            room -= size
        else:
            runs.append(range(number, number + 1))
            room = tiling.tokens - size if has_targets else 0
    return runs


def packs_of(run: range, rows: Sequence[TokenRow], tiling: Tiling, *, trains: bool) -> list[Pack]:
    """The last token of a row is only ever a target, so it is not run."""
    tiles = [
        Tile(row, index, start, stop, rows[row])
        for row in run
        for index, (start, stop) in enumerate(spans(len(rows[row].tokens) - 1, tiling.tokens))
    ]
    return [Pack(tiles, trains)] if len(run) > 1 else [Pack([tile], trains) for tile in tiles]


def backward_order(packs: Sequence[Pack]) -> list[Pack]:
    return sorted((pack for pack in packs if pack.trains), key=lambda pack: (pack.tiles[0].row, -pack.tiles[0].index))
