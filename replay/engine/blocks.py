"""A model cut into blocks, each small enough to hold with its gradient: a layer, or a slice of the vocabulary."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from functools import cached_property

from replay.checkpoints.tensors import spans
from replay.engine.settings import Tiling
from replay.models.layout import Layout, Shapes
from replay.models.model import Model

MATRIX = "matrix"
FINAL_NORM = "norm.weight"


@dataclass(frozen=True)
class Piece:
    """Consecutive rows of a model's tensor, under the name that a layer knows them by."""

    name: str
    tensor: str
    shape: tuple[int, ...]
    trains: bool
    first_row: int = 0

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def start(self) -> int:
        return self.first_row * math.prod(self.shape[1:])


@dataclass(frozen=True, eq=False)
class Block:
    key: str
    pieces: tuple[Piece, ...]
    adapter_scales: Mapping[str, float] = field(default_factory=dict)

    @cached_property
    def size(self) -> int:
        return sum(piece.size for piece in self.pieces)

    @cached_property
    def trained(self) -> tuple[Piece, ...]:
        """The pieces that have a gradient."""
        return tuple(piece for piece in self.pieces if piece.trains)

    @cached_property
    def gradient_size(self) -> int:
        return sum(piece.size for piece in self.trained)


@dataclass(frozen=True)
class Blocks:
    """A tied matrix appears twice, as input and as output. The two gradients are added only at the very end."""

    embedding: tuple[Block, ...]
    layers: tuple[Block, ...]
    final_norm: Block
    output: tuple[Block, ...]

    @classmethod
    def of(cls, model: Model, trainables: Collection[str], tiling: Tiling) -> "Blocks":
        shapes = {name: tensor.shape for name, tensor in model.tensors.items()}
        return cls._cut(model.layout, shapes, trainables, model.adapter_scales, tiling)

    @classmethod
    def of_layout(cls, layout: Layout, tiling: Tiling, *, trains: bool = True) -> "Blocks":
        """For estimates, which have no weights yet. Everything trains, or nothing."""
        shapes = layout.shapes()
        return cls._cut(layout, shapes, shapes if trains else (), {}, tiling)

    @classmethod
    def _cut(
        cls, layout: Layout, shapes: Shapes, trainables: Collection[str], scales: Mapping[str, float], tiling: Tiling
    ) -> "Blocks":
        architecture = layout.architecture

        def sliced(kind: str, tensor: str) -> tuple[Block, ...]:
            blocks = []
            for start, stop in spans(architecture.vocabulary, tiling.vocabulary_rows):
                piece = Piece(MATRIX, tensor, (stop - start, architecture.hidden), tensor in trainables, start)
                blocks.append(Block(f"{kind}-{start}", (piece,)))
            return tuple(blocks)

        def layer(index: int) -> Block:
            prefix = layout.layer_prefix(index)
            names = sorted(name for name in shapes if name.startswith(prefix))
            pieces = tuple(Piece(name.removeprefix(prefix), name, shapes[name], name in trainables) for name in names)
            own_scales = {name.removeprefix(prefix): each for name, each in scales.items() if name.startswith(prefix)}
            return Block(f"layer-{index}", pieces, own_scales)

        norm = Piece(FINAL_NORM, layout.final_norm, (architecture.hidden,), layout.final_norm in trainables)
        return cls(
            embedding=sliced("embedding", layout.embedding),
            layers=tuple(layer(index) for index in range(len(architecture.is_linear))),
            final_norm=Block("norm", (norm,)),
            output=sliced("output", layout.output),
        )

    def layers_of(self, rank: int, ranks: int) -> range:
        return range(len(self.layers) * rank // ranks, len(self.layers) * (rank + 1) // ranks)

    def owned(self, rank: int = 0, ranks: int = 1) -> list[Block]:
        """Each rank has its own blocks, so no gradient is ever summed across ranks."""
        blocks = list(self.embedding) if rank == 0 else []
        blocks += [self.layers[index] for index in self.layers_of(rank, ranks)]
        if rank == ranks - 1:
            blocks += [self.final_norm, *self.output]
        return blocks
