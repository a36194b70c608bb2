"""One decoder layer: a mixer and an MLP, each behind a norm and beside a residual path."""

from collections.abc import Callable

from torch import Tensor

from replay.models.attention import attention
from replay.models.config import Architecture
from replay.models.context import Context, Pullback
from replay.models.linear_attention import linear_attention
from replay.models.ops import mlp, rms_norm

Branch = Callable[[Tensor], tuple[Tensor, Pullback]]
MLP_PREFIX = "mlp."
_MLP_NORM = "post_attention_layernorm.weight"


def decoder_layer(
    ctx: Context, model: Architecture, layer: int, x_TD: Tensor, *, stops_at_mlp: bool = False
) -> tuple[Tensor, Pullback]:
    """With `stops_at_mlp`, nothing below the MLP trains. The pullback then ends there, and its result means nothing."""
    mixer = linear_attention if model.is_linear[layer] else attention
    x_TD, back_mixer = _residual(ctx, model, "input_layernorm.weight", lambda x: mixer(ctx, model, x), x_TD)
    if stops_at_mlp:
        y_TD, back_mlp = mlp(ctx, rms_norm(ctx, _MLP_NORM, x_TD, model.eps, model.zero_centred_norm)[0], is_lowest=True)
        return ctx.round(y_TD.add_(x_TD)), back_mlp
    x_TD, back_mlp = _residual(ctx, model, _MLP_NORM, lambda x: mlp(ctx, x), x_TD)
    return x_TD, lambda dy_TD: back_mixer(back_mlp(dy_TD))


def _residual(ctx: Context, model: Architecture, norm: str, branch: Branch, x_TD: Tensor) -> tuple[Tensor, Pullback]:
    normed_TD, back_norm = rms_norm(ctx, norm, x_TD, model.eps, model.zero_centred_norm, is_operand=True)
    y_TD, back_branch = branch(normed_TD)
    return ctx.round(y_TD.add_(x_TD)), lambda dy_TD: ctx.round(back_norm(back_branch(dy_TD)).add_(dy_TD))
