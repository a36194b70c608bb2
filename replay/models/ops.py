"""Operations on one tile of a rollout. Each returns its result and a pullback, which maps the result's gradient
to the input's and adds the weights' gradients as it goes.

The backward passes are written by hand, so that the order of every sum and the memory held are ours to fix.
A pullback may overwrite the gradient that it is given, and runs at most once.

Shapes: T tokens of the tile, D hidden, F the MLP's width, I and O a projection's inputs and outputs,
R an adapter's rank.
"""

import math
from collections.abc import Callable, Sequence
from typing import Protocol

import torch
from torch import Tensor
from torch.nn.functional import silu

from replay.models.model import DOWN, UP

Pullback = Callable[[Tensor], Tensor]


class Context(Protocol):
    """What the engine lends a layer for one tile."""

    @property
    def tile(self) -> int:
        """How many tiles of this rollout come before."""

    @property
    def position(self) -> int: ...

    @property
    def is_last(self) -> bool: ...

    @property
    def rounds(self) -> bool:
        """Whether this is a bf16 replay."""

    @property
    def rounds_convolution(self) -> bool:
        """Whether it is one of a trainer whose convolution is in bf16 too."""

    def round(self, values: Tensor) -> Tensor:
        """Marks where the real trainer holds bf16. A bf16 replay rounds in place; any other does nothing."""

    def has(self, name: str) -> bool: ...

    def weight(self, name: str) -> Tensor: ...

    def adapter_scale(self, projection: str) -> float | None:
        """What multiplies the projection's LoRA term, or None if it has none."""

    def trains(self, name: str) -> bool:
        """Whether a weight has a gradient."""

    def add_gradient(self, name: str, gradient: Tensor) -> None:
        """Add to a weight's gradient, unless it is frozen."""

    def add_product(self, name: str, dy_TO: Tensor, x_TI: Tensor) -> None:
        """Add dy.T @ x to a matrix's gradient. For a frozen one, the product is not formed."""

    def send(self, key: str, value: Tensor) -> None:
        """Leave a value for the rollout's other tiles."""

    def receive(self, key: str, tile: int, *, consume: bool = False) -> Tensor:
        """Wait for a value that another tile sends."""


def linear(ctx: Context, name: str, x_TI: Tensor) -> Tensor:
    """W x + b, plus scale * B A x where the projection has an adapter."""
    y_TO = x_TI @ ctx.weight(f"{name}.weight").T
    if ctx.has(f"{name}.bias"):
        y_TO += ctx.weight(f"{name}.bias")
    scale = ctx.adapter_scale(name)
    if scale is not None and ctx.rounds:
        adapted_TO = ctx.round(_down(ctx, name, x_TI) @ ctx.weight(f"{name}.{UP}").T)
        ctx.round(y_TO).add_(_scaled(ctx, adapted_TO, scale))
    elif scale is not None:
        y_TO.addmm_(_down(ctx, name, x_TI), ctx.weight(f"{name}.{UP}").T, alpha=scale)
    return ctx.round(y_TO)


def _scaled(ctx: Context, values: Tensor, scale: float) -> Tensor:
    """Of bf16 values. A power of two, which the usual scale is, leaves nothing to round."""
    return values * scale if _is_power_of_two(scale) else ctx.round(values * scale)


def _is_power_of_two(number: float) -> bool:
    return math.frexp(number)[0] == 0.5


def _down(ctx: Context, name: str, x_TI: Tensor) -> Tensor:
    return ctx.round(x_TI @ ctx.weight(f"{name}.{DOWN}").T)


def linear_back(ctx: Context, names: Sequence[str], x_TI: Tensor, gradients: Sequence[Tensor]) -> Tensor:
    """The pullback of one or more projections of the same input."""
    dx_TI = None
    for name, dy_TO in zip(names, gradients, strict=True):
        weight_OI = ctx.weight(f"{name}.weight")
        dx_TI = dy_TO @ weight_OI if dx_TI is None else ctx.round(dx_TI).addmm_(dy_TO, weight_OI)
        ddown_TR = _add_own_gradients(ctx, name, x_TI, dy_TO)
        if ddown_TR is not None:
            ctx.round(dx_TI).addmm_(ddown_TR, ctx.weight(f"{name}.{DOWN}"))
    assert dx_TI is not None
    return ctx.round(dx_TI)


def _add_own_gradients(ctx: Context, name: str, x_TI: Tensor, dy_TO: Tensor) -> Tensor | None:
    """Those of a projection's weight, bias and adapter. Returns that of A x, if there is an adapter."""
    ctx.add_product(f"{name}.weight", dy_TO, x_TI)
    if ctx.trains(f"{name}.bias"):
        ctx.add_gradient(f"{name}.bias", dy_TO.sum(0))
    scale = ctx.adapter_scale(name)
    if scale is None:
        return None
    if ctx.rounds and not _is_power_of_two(scale):
        # Otherwise it makes no difference to scale the rank-sized factors instead.
        dy_TO, scale = _scaled(ctx, dy_TO, scale), 1.0
    ddown_TR = ctx.round(dy_TO @ ctx.weight(f"{name}.{UP}")).mul_(scale)
    ctx.add_product(f"{name}.{UP}", dy_TO, _down(ctx, name, x_TI).mul_(scale))
    ctx.add_product(f"{name}.{DOWN}", ddown_TR, x_TI)
    return ddown_TR


def inverse_length(x: Tensor, scale: float, eps: float) -> Tensor:
    """1 / sqrt(scale * sum(x^2) + eps) over the last axis."""
    return torch.linalg.vector_norm(x, dim=-1, keepdim=True).square_().mul_(scale).add_(eps).rsqrt_()


def rms_norm(ctx: Context, name: str, x: Tensor, eps: float, zero_centred: bool) -> tuple[Tensor, Pullback]:
    width = x.shape[-1]
    gain = ctx.weight(name) + 1 if zero_centred else ctx.weight(name).clone()
    inverse = inverse_length(x, 1 / width, eps)
    unit = x * inverse
    if not zero_centred:
        ctx.round(unit)

    def back(dy: Tensor) -> Tensor:
        product = (dy * unit).reshape(-1, width)
        if ctx.trains(name):
            ctx.add_gradient(name, product.sum(0))
        along = (product @ gain).view(inverse.shape)
        return ctx.round(dy.mul_(gain).addcmul_(unit, along, value=-1 / width).mul_(inverse))

    return ctx.round(unit * gain), back


def silu_back(dy: Tensor, x: Tensor) -> Tensor:
    return torch.ops.aten.silu_backward.grad_input(dy, x, grad_input=dy)


def silu_gate(ctx: Context, gate: Tensor, value: Tensor) -> Tensor:
    return ctx.round(ctx.round(silu(gate)).mul_(value))


def gated_projection_back(ctx: Context, name: str, gate: Tensor, value: Tensor, dy_TO: Tensor) -> list[Tensor]:
    """The pullback of linear(silu_gate(gate, value)). The product is cheaper to make again than to keep."""
    open_gate = ctx.round(silu(gate))
    product = ctx.round(open_gate * value)
    dproduct = linear_back(ctx, [name], product, [dy_TO])
    dvalue = ctx.round(open_gate.mul_(dproduct))
    return [ctx.round(silu_back(ctx.round(dproduct.mul_(value)), gate)), dvalue]


def mlp(ctx: Context, x_TD: Tensor, *, is_lowest: bool = False) -> tuple[Tensor, Pullback]:
    """If it is the lowest part that trains, its input needs no gradient, and the pullback gives back what it got."""
    names = ("mlp.gate_proj", "mlp.up_proj")
    gate_TF, up_TF = (linear(ctx, name, x_TD) for name in names)

    def back(dy_TD: Tensor) -> Tensor:
        gradients = gated_projection_back(ctx, "mlp.down_proj", gate_TF, up_TF, dy_TD)
        if not is_lowest:
            return linear_back(ctx, names, x_TD, gradients)
        for name, gradient_TF in zip(names, gradients, strict=True):
            _add_own_gradients(ctx, name, x_TD, gradient_TF)
        return dy_TD

    return linear(ctx, "mlp.down_proj", silu_gate(ctx, gate_TF, up_TF)), back
