"""A model cut into blocks, each small enough to hold with its gradient: a layer, or a slice of the vocabulary."""

import math
from dataclasses import dataclass
from functools import cached_property

from replay.checkpoints.checkpoint import spans
from replay.engine.settings import Tiling
from replay.models.layout import Layout, layer_shapes

MATRIX = "matrix"
FINAL_NORM = "norm.weight"


@dataclass(frozen=True)
class Piece:
    """Consecutive rows of a checkpoint tensor, under the name that a layer knows them by."""

    name: str
    tensor: str
    shape: tuple[int, ...]
    first_row: int = 0

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def start(self) -> int:
        return self.first_row * math.prod(self.shape[1:])


@dataclass(frozen=True)
class Block:
    key: str
    pieces: tuple[Piece, ...]

    @cached_property
    def size(self) -> int:
        return sum(piece.size for piece in self.pieces)


@dataclass(frozen=True)
class Blocks:
    """A tied matrix appears twice, as input and as output. The two gradients are added only at the very end."""

    embedding: tuple[Block, ...]
    layers: tuple[Block, ...]
    final_norm: Block
    output: tuple[Block, ...]

    @classmethod
    def of(cls, layout: Layout, tiling: Tiling) -> "Blocks":
        model = layout.architecture

        def sliced(kind: str, tensor: str) -> tuple[Block, ...]:
            return tuple(
                Block(f"{kind}-{start}", (Piece(MATRIX, tensor, (stop - start, model.hidden), start),))
                for start, stop in spans(model.vocabulary, tiling.vocabulary_rows)
            )

        def layer(index: int) -> Block:
            shapes, prefix = layer_shapes(model, index), layout.layer_prefix(index)
            return Block(f"layer-{index}", tuple(Piece(name, prefix + name, shape) for name, shape in shapes.items()))

        return cls(
            sliced("embedding", layout.embedding),
            tuple(layer(index) for index in range(len(model.is_linear))),
            Block("norm", (Piece(FINAL_NORM, layout.final_norm, (model.hidden,)),)),
            sliced("output", layout.output),
        )

    def layers_of(self, rank: int, ranks: int) -> range:
        return range(len(self.layers) * rank // ranks, len(self.layers) * (rank + 1) // ranks)

    def owned(self, rank: int = 0, ranks: int = 1) -> list[Block]:
        """Each rank has its own blocks, so no gradient is ever summed across ranks."""
        return [
            *(self.embedding if rank == 0 else ()),
            *(self.layers[index] for index in self.layers_of(rank, ranks)),
            *((self.final_norm, *self.output) if rank == ranks - 1 else ()),
        ]
