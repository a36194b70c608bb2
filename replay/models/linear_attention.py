"""Qwen3.5's linear-attention block: a short convolution, the gated delta rule, and a gated norm.

Shapes: T tokens, D hidden, C convolution channels, G key heads, H value heads, K and V head sizes.
"""

from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import silu, softplus

from replay.models import fused
from replay.models.config import Architecture, DeltaShape
from replay.models.context import Context, Pullback, PullbackToMany, TileContext, along_rollouts
from replay.models.delta_rule import delta_rule
from replay.models.ops import (
    gated_projection_back,
    inverse_length,
    linear,
    linear_back,
    rms_norm,
    silu_back,
    silu_gate,
)

_PROJECTIONS = tuple(f"linear_attn.in_proj_{part}" for part in ("qkv", "z", "b", "a"))
_KERNEL = "linear_attn.conv1d.weight"
L2_EPS = 1e-6


def linear_attention(ctx: Context, model: Architecture, x_TD: Tensor) -> tuple[Tensor, Pullback]:
    assert model.delta is not None
    mixed_TC, z, b_TH, a_TH = (linear(ctx, name, x_TD) for name in _PROJECTIONS)
    beta_TH = ctx.round(b_TH.sigmoid_())
    rate_H = -ctx.weight("linear_attn.A_log").exp()
    g_TH = rate_H * softplus(a_TH.add_(ctx.weight("linear_attn.dt_bias")))
    o_THV, back_mix = along_rollouts(ctx, partial(_mix, model.delta), [mixed_TC, g_TH, beta_TH])
    o_THV, back_norm = rms_norm(ctx, "linear_attn.norm.weight", ctx.round(o_THV.contiguous()), model.eps, False)
    normed = o_THV.flatten(1)

    def back(dy_TD: Tensor) -> Tensor:
        dz, dnormed = gated_projection_back(ctx, "linear_attn.out_proj", z, normed, dy_TD)
        dmixed_TC, dg_TH, dlog_beta_TH = back_mix(back_norm(dnormed.to(o_THV.dtype).view(o_THV.shape)))
        da_TH = dg_TH * rate_H * a_TH.sigmoid()
        ctx.add_sum("linear_attn.A_log", dg_TH * g_TH)
        ctx.add_sum("linear_attn.dt_bias", da_TH)
        db_TH = ctx.round(dlog_beta_TH * (1 - beta_TH))
        return linear_back(ctx, _PROJECTIONS, x_TD, [dmixed_TC, dz, db_TH, ctx.round(da_TH)])

    return linear(ctx, "linear_attn.out_proj", silu_gate(ctx, z, normed)), back


def _mix(
    shape: DeltaShape, ctx: TileContext, mixed_TC: Tensor, g_TH: Tensor, beta_TH: Tensor
) -> tuple[Tensor, PullbackToMany]:
    """The pullback gives the gradient of log(beta), and not of beta."""
    mixed_TC, back_convolve = _convolve(ctx, mixed_TC)
    q, k, v = mixed_TC.split([shape.keys, shape.keys, shape.values], dim=1)
    q_TGK, back_q = _l2_norm(ctx, q.unflatten(1, (shape.key_heads, -1)), shape.key_size**-0.5)
    k_TGK, back_k = _l2_norm(ctx, k.unflatten(1, (shape.key_heads, -1)), 1.0)
    rule = fused.fused_delta_rule if fused.applies(ctx.rounds, q.is_cuda) else delta_rule
    o_THV, back_rule = rule(ctx, q_TGK, k_TGK, v.unflatten(1, (shape.value_heads, -1)), g_TH, beta_TH)

    def back(do_THV: Tensor) -> list[Tensor]:
        dq_TGK, dk_TGK, dv_THV, dg_TH, dlog_beta_TH = back_rule(do_THV)
        dmixed_TC = torch.cat([part.flatten(1) for part in (back_q(dq_TGK), back_k(dk_TGK), dv_THV)], dim=1)
        return [back_convolve(ctx.round(dmixed_TC)), dg_TH, dlog_beta_TH]

    return o_THV, back


def _l2_norm(ctx: Context, x_TGK: Tensor, scale: float) -> tuple[Tensor, Pullback]:
    factor = inverse_length(x_TGK, 1.0, L2_EPS).mul_(scale)
    y_TGK = ctx.round(x_TGK * factor)

    def back(dy_TGK: Tensor) -> Tensor:
        along = (dy_TGK * y_TGK).sum(-1, keepdim=True)
        return dy_TGK.addcmul_(y_TGK, along, value=-1 / scale**2).mul_(factor)

    return y_TGK, back


def _convolve(ctx: TileContext, x_TC: Tensor) -> tuple[Tensor, Pullback]:
    """A causal depthwise convolution, then SiLU.

    A fused kernel rounds only after the SiLU, and torch's own before it too. A bf16 replay must follow its trainer,
    since the two give clearly different gradients in the early layers.
    """
    tokens = len(x_TC)
    taps = ctx.weight(_KERNEL)[:, 0].T.contiguous()
    reach = len(taps) - 1
    before = ctx.receive("tail", ctx.tile - 1) if ctx.tile else x_TC.new_zeros(reach, x_TC.shape[1])
    padded = torch.cat([before, x_TC])
    if not ctx.is_last:
        ctx.send("tail", padded[tokens:].clone())
    sum_TC = padded[reach:] * taps[reach]
    for tap in range(reach):
        sum_TC.addcmul_(padded[tap : tap + tokens], taps[tap])
    if ctx.rounds_convolution:
        ctx.round(sum_TC)

    def back(dy_TC: Tensor) -> Tensor:
        dsum_TC = silu_back(dy_TC, sum_TC)
        if ctx.rounds_convolution:
            ctx.round(dsum_TC)
        if ctx.trains(_KERNEL):
            dtaps = [torch.mul(dsum_TC, padded[tap : tap + tokens], out=sum_TC).sum(0) for tap in range(reach + 1)]
            ctx.add_gradient(_KERNEL, torch.stack(dtaps, dim=1)[:, None])
        dpadded = padded
        dpadded[:reach] = 0
        torch.mul(dsum_TC, taps[reach], out=dpadded[reach:])
        for tap in range(reach):
            dpadded[tap : tap + tokens].addcmul_(dsum_TC, taps[tap])
        if not ctx.is_last:
            dpadded[tokens:] += ctx.receive("dtail", ctx.tile + 1, consume=True)
        if ctx.tile:
            ctx.send("dtail", dpadded[:reach].clone())
        return ctx.operand(dpadded[reach:])

    return ctx.round(silu(sum_TC, inplace=not ctx.pulls_back)), back
