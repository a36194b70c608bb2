"""Operations on one pack of tokens. Each returns its result and a pullback, which maps the result's gradient
to the input's and adds the weights' gradients as it goes.

The backward passes are written by hand, so that the order of every sum and the memory held are ours to fix.
A pullback may overwrite the gradient that it is given, and runs at most once.

Shapes: T tokens of the pack, D hidden, F the MLP's width, I and O a projection's inputs and outputs,
R an adapter's rank.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import silu

from replay.models.context import Context, Pullback
from replay.models.model import DOWN, UP
from replay.models.products import multiply, multiply_add


def is_narrow(matrix: Tensor) -> bool:
    """Whether products with it are taken in bf16. They sum in fp32 and round once, like a rounded fp32 product."""
    return matrix.dtype == torch.bfloat16


def times(x_TI: Tensor, matrix_IO: Tensor) -> Tensor:
    """x @ matrix, in the replay's number type."""
    return (x_TI.bfloat16() @ matrix_IO).float() if is_narrow(matrix_IO) else multiply(x_TI, matrix_IO)


def rounded_times(ctx: Context, x_TI: Tensor, matrix_IO: Tensor) -> Tensor:
    """The same, as the trainer would hold it."""
    product_TO = times(x_TI, matrix_IO)
    return product_TO if is_narrow(matrix_IO) else ctx.round(product_TO)


def _add_times(ctx: Context, total_TO: Tensor, x_TI: Tensor, matrix_IO: Tensor) -> None:
    if is_narrow(matrix_IO):
        total_TO.copy_(total_TO.bfloat16().addmm_(x_TI.bfloat16(), matrix_IO))
    else:
        ctx.round(multiply_add(total_TO, x_TI, matrix_IO))


def linear(ctx: Context, name: str, x_TI: Tensor) -> Tensor:
    """W x + b, plus scale * B A x where the projection has an adapter."""
    weight_IO = ctx.weight(f"{name}.weight").T
    if ctx.has(f"{name}.bias"):
        y_TO = ctx.round(times(x_TI, weight_IO).add_(ctx.weight(f"{name}.bias")))
    else:
        y_TO = rounded_times(ctx, x_TI, weight_IO)
    scale = ctx.adapter_scale(name)
    if scale is None:
        return y_TO
    down_TR, up_RO = _down(ctx, name, x_TI), ctx.weight(f"{name}.{UP}").T
    if ctx.rounds:
        return ctx.round(y_TO.add_(_scaled(ctx, rounded_times(ctx, down_TR, up_RO), scale)))
    return y_TO.addmm_(down_TR, up_RO, alpha=scale)


def _scaled(ctx: Context, values: Tensor, scale: float) -> Tensor:
    """Of bf16 values. A power of two, which the usual scale is, leaves nothing to round."""
    return values * scale if _is_power_of_two(scale) else ctx.round(values * scale)


def _is_power_of_two(number: float) -> bool:
    return math.frexp(number)[0] == 0.5


def _down(ctx: Context, name: str, x_TI: Tensor) -> Tensor:
    return rounded_times(ctx, x_TI, ctx.weight(f"{name}.{DOWN}").T)


def linear_back(ctx: Context, names: Sequence[str], x_TI: Tensor, gradients: Sequence[Tensor]) -> Tensor:
    """The pullback of one or more projections of the same input."""
    dx_TI = None
    for name, dy_TO in zip(names, gradients, strict=True):
        weight_OI = ctx.weight(f"{name}.weight")
        if dx_TI is None:
            dx_TI = rounded_times(ctx, dy_TO, weight_OI)
        else:
            _add_times(ctx, dx_TI, dy_TO, weight_OI)
        ddown_TR = _add_own_gradients(ctx, name, x_TI, dy_TO)
        if ddown_TR is not None:
            _add_times(ctx, dx_TI, ddown_TR, ctx.weight(f"{name}.{DOWN}"))
    assert dx_TI is not None
    return dx_TI


def _add_own_gradients(ctx: Context, name: str, x_TI: Tensor, dy_TO: Tensor) -> Tensor | None:
    """Those of a projection's weight, bias and adapter. Returns that of A x, if there is an adapter."""
    ctx.add_product(f"{name}.weight", dy_TO, x_TI)
    ctx.add_sum(f"{name}.bias", dy_TO)
    scale = ctx.adapter_scale(name)
    if scale is None:
        return None
    if ctx.rounds and not _is_power_of_two(scale):
        # Otherwise it makes no difference to scale the rank-sized factors instead.
        dy_TO, scale = _scaled(ctx, dy_TO, scale), 1.0
    ddown_TR = rounded_times(ctx, dy_TO, ctx.weight(f"{name}.{UP}")).mul_(scale)
    ctx.add_product(f"{name}.{UP}", dy_TO, _down(ctx, name, x_TI).mul_(scale))
    ctx.add_product(f"{name}.{DOWN}", ddown_TR, x_TI)
    return ddown_TR


def inverse_length(x: Tensor, scale: float, eps: float) -> Tensor:
    """1 / sqrt(scale * sum(x^2) + eps) over the last axis."""
    return torch.linalg.vector_norm(x, dim=-1, keepdim=True).square_().mul_(scale).add_(eps).rsqrt_()


def rms_norm(
    ctx: Context, name: str, x: Tensor, eps: float, zero_centred: bool, *, is_operand: bool = False
) -> tuple[Tensor, Pullback]:
    """With `is_operand`, the result only goes into projections."""
    width = x.shape[-1]
    gain = ctx.weight(name) + 1 if zero_centred else ctx.weight(name).clone()
    inverse = inverse_length(x, 1 / width, eps)
    unit = x * inverse
    if not zero_centred:
        ctx.round(unit)

    def back(dy: Tensor) -> Tensor:
        product = dy * unit
        ctx.add_sum(name, product)
        along = (product.reshape(-1, width) @ gain).view(inverse.shape)
        return ctx.round(dy.mul_(gain).addcmul_(unit, along, value=-1 / width).mul_(inverse))

    y = unit * gain if ctx.pulls_back else unit.mul_(gain)
    return ctx.operand(y) if is_operand else ctx.round(y), back


def silu_back(dy: Tensor, x: Tensor) -> Tensor:
    return torch.ops.aten.silu_backward.grad_input(dy, x, grad_input=dy)


def silu_gate(ctx: Context, gate: Tensor, value: Tensor) -> Tensor:
    return ctx.operand(ctx.round(silu(gate, inplace=not ctx.pulls_back)).mul_(value))


def gated_projection_back(ctx: Context, name: str, gate: Tensor, value: Tensor, dy_TO: Tensor) -> list[Tensor]:
    """The pullback of linear(silu_gate(gate, value)), as operands. The product is cheaper to make again than keep."""
    open_gate = ctx.round(silu(gate))
    product = ctx.operand(open_gate * value)
    dproduct = linear_back(ctx, [name], product, [dy_TO])
    dvalue = ctx.operand(open_gate.mul_(dproduct))
    return [ctx.operand(silu_back(ctx.round(dproduct.mul_(value)), gate)), dvalue]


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
