"""What the engine lends a layer: weights, a place for their gradients, and the rollout's other tiles.

A layer works on a pack: one tile of a long rollout, or several whole short ones, which share each product. Whatever
looks along a rollout runs on each of the pack's tiles apart.

Shapes: T tokens, I and O a projection's inputs and outputs.
"""

from collections.abc import Callable, Sequence
from typing import Protocol

import torch
from torch import Tensor

Pullback = Callable[[Tensor], Tensor]
PullbackToMany = Callable[[Tensor], Sequence[Tensor]]


class Context(Protocol):
    """For one pack."""

    @property
    def rounds(self) -> bool:
        """Whether this is a bf16 replay."""

    @property
    def rounds_convolution(self) -> bool:
        """Whether it is one of a trainer whose convolution is in bf16 too."""

    @property
    def pulls_back(self) -> bool:
        """Whether the pullback will be called. If not, what only it would need may be overwritten, which is faster."""

    def round(self, values: Tensor) -> Tensor:
        """Marks where the real trainer holds bf16. A bf16 replay rounds in place; any other does nothing."""

    def operand(self, values: Tensor) -> Tensor:
        """The same for values that only meet weights in products. It may give them in bf16, if those are."""

    def has(self, name: str) -> bool: ...

    def weight(self, name: str) -> Tensor:
        """In the replay's number type, but a matrix is in bf16 where the machine multiplies in that."""

    def adapter_scale(self, projection: str) -> float | None:
        """What multiplies the projection's LoRA term, or None if it has none."""

    def trains(self, name: str) -> bool:
        """Whether a weight has a gradient."""

    def add_sum(self, name: str, terms: Tensor) -> None:
        """Add to a vector's gradient, unless it is frozen. Tokens are on the first axis, and the vector on the last."""

    def add_product(self, name: str, dy_TO: Tensor, x_TI: Tensor) -> None:
        """Add dy.T @ x to a matrix's gradient. For a frozen one, the product is not formed."""

    def tiles(self) -> Sequence[tuple[slice, "TileContext"]]:
        """Each tile, and where its tokens lie in the pack."""


class TileContext(Context, Protocol):
    """For one tile."""

    @property
    def tile(self) -> int:
        """How many tiles of this rollout come before."""

    @property
    def position(self) -> int: ...

    @property
    def is_last(self) -> bool: ...

    @property
    def delta_chunk(self) -> int:
        """The tokens that the delta rule solves for at once."""

    @property
    def attention_block(self) -> int:
        """The most queries, and the most keys, that attention compares at once."""

    def add_gradient(self, name: str, gradient: Tensor) -> None:
        """Add to a weight's gradient, unless it is frozen."""

    def send(self, key: str, value: Tensor) -> None:
        """Leave a value for the rollout's other tiles."""

    def receive(self, key: str, tile: int, *, consume: bool = False) -> Tensor:
        """Wait for a value that another tile sends."""


def along_rollouts(
    ctx: Context, mix: Callable[..., tuple[Tensor, PullbackToMany]], inputs: Sequence[Tensor]
) -> tuple[Tensor, PullbackToMany]:
    """Call mix(tile's context, *its part of the inputs) for each tile. The pullback gives each input's gradient."""
    tiles = ctx.tiles()
    if len(tiles) == 1:
        return mix(tiles[0][1], *inputs)
    outputs, pullbacks = zip(*(mix(tile, *(each[cut] for each in inputs)) for cut, tile in tiles), strict=True)

    def back(dy: Tensor) -> list[Tensor]:
        gradients = [pullback(dy[cut]) for pullback, (cut, _) in zip(pullbacks, tiles, strict=True)]
        return [torch.cat(parts) for parts in zip(*gradients, strict=True)]

    return torch.cat(outputs), back
