"""Causal attention, one tile against one tile at a time, so that no length-squared matrix is ever built.

Shapes: T tokens of this tile, S of an earlier one, H heads, G key/value heads, E head size,
M = T x the query heads that share a key/value head.
"""

from collections.abc import Callable
from functools import lru_cache, partial

import numpy as np
import torch
from torch import Tensor

from replay.models.config import Architecture
from replay.models.context import Context, Pullback, PullbackToMany, TileContext, along_rollouts
from replay.models.ops import linear, linear_back, rms_norm

_PROJECTIONS = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")


def attention(ctx: Context, model: Architecture, x_TD: Tensor) -> tuple[Tensor, Pullback]:
    shape, tokens = model.attention, len(x_TD)
    size = shape.head_size
    q_all, k_all, v_all = (linear(ctx, name, x_TD) for name in _PROJECTIONS)
    q_THE = q_all.view(tokens, shape.heads, -1)[..., :size]
    gate_THE = ctx.round(q_all.view(tokens, shape.heads, -1)[..., size:].sigmoid()) if shape.gated else None
    k_TGE, v_TGE = (each.view(tokens, shape.kv_heads, size) for each in (k_all, v_all))
    o_THE, back_mix = along_rollouts(ctx, partial(_mix, model), [q_THE, k_TGE, v_TGE])

    def mixed() -> Tensor:
        return (o_THE if gate_THE is None else ctx.round(gate_THE * o_THE)).reshape(tokens, -1)

    def back(dy_TD: Tensor) -> Tensor:
        do_THE = linear_back(ctx, ["self_attn.o_proj"], mixed(), [dy_TD]).view(tokens, -1, size)
        dgate = []
        if gate_THE is not None:
            dgate.append(ctx.round(torch.ops.aten.sigmoid_backward(do_THE * o_THE, gate_THE)))
            ctx.round(do_THE.mul_(gate_THE))
        dq_THE, dk_TGE, dv_TGE = back_mix(do_THE)
        gradients = [torch.cat([dq_THE, *dgate], dim=-1), dk_TGE, dv_TGE]
        return linear_back(ctx, _PROJECTIONS, x_TD, [gradient.view(tokens, -1) for gradient in gradients])

    return linear(ctx, "self_attn.o_proj", mixed()), back


def _mix(
    model: Architecture, ctx: TileContext, q_THE: Tensor, k_TGE: Tensor, v_TGE: Tensor
) -> tuple[Tensor, PullbackToMany]:
    tokens, groups, size = k_TGE.shape
    q_THE, back_q = _position(ctx, model, "self_attn.q_norm.weight", q_THE)
    k_TGE, back_k = _position(ctx, model, "self_attn.k_norm.weight", k_TGE)
    kv_2GTE = torch.stack([k_TGE.transpose(0, 1), v_TGE.transpose(0, 1)])
    q_GME = q_THE.transpose(0, 1).reshape(groups, -1, size) * size**-0.5
    o_GME, back_attend = _attend(ctx, q_GME, kv_2GTE)

    def back(do_THE: Tensor) -> list[Tensor]:
        dq_GME, dkv_2GTE = back_attend(do_THE.transpose(0, 1).reshape(groups, -1, size))
        dq_THE = back_q(ctx.round(dq_GME.mul_(size**-0.5)).view(-1, tokens, size).transpose(0, 1).contiguous())
        dk_TGE, dv_TGE = ctx.round(dkv_2GTE).transpose(1, 2).contiguous()
        return [dq_THE, back_k(dk_TGE), dv_TGE]

    return o_GME.view(-1, tokens, size).transpose(0, 1), back


def _position(ctx: TileContext, model: Architecture, norm: str, x_THE: Tensor) -> tuple[Tensor, Pullback]:
    """The head norm, where the model has one, then the rotary embedding."""
    back_norm = None
    if model.attention.qk_norm:
        x_THE, back_norm = rms_norm(ctx, norm, x_THE, model.eps, model.zero_centred_norm)
    table = _rotary_table(model.attention.frequencies, ctx.position, len(x_THE))
    cos, sin = ctx.round(table.to(x_THE.device, x_THE.dtype, copy=True))

    def back(dy_THE: Tensor) -> Tensor:
        dx_THE = _rotate(ctx, dy_THE, cos, -sin)
        return back_norm(dx_THE) if back_norm else dx_THE

    return _rotate(ctx, x_THE, cos, sin), back


@lru_cache(maxsize=64)
def _rotary_table(frequencies: tuple[float, ...], position: int, tokens: int) -> Tensor:
    """The trainer forms each angle in fp32, and far into a rollout that rounding is large enough to matter."""
    angles = np.arange(position, position + tokens, dtype=np.float32)[:, None, None] * np.array(frequencies, np.float32)
    return torch.from_numpy(np.stack([np.cos(angles, dtype=np.float64), np.sin(angles, dtype=np.float64)]))


def _rotate(ctx: Context, x_THE: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    half = cos.shape[-1]
    first, second = x_THE[..., :half], x_THE[..., half : 2 * half]
    first_sin, second_sin = ctx.round(first * sin), ctx.round(second * sin)
    ctx.round(first.mul_(cos)).sub_(second_sin)
    ctx.round(second.mul_(cos)).add_(first_sin)
    return ctx.round(x_THE)


@lru_cache(maxsize=4)
def _future_mask(tokens: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.full((tokens, tokens), -torch.inf, dtype=dtype, device=device).triu_(1)


def _attend(
    ctx: TileContext, q_GME: Tensor, kv_2GTE: Tensor
) -> tuple[Tensor, Callable[[Tensor], tuple[Tensor, Tensor]]]:
    tokens = kv_2GTE.shape[2]
    if not ctx.is_last:
        ctx.send("kv", kv_2GTE)

    def block(tile: int) -> tuple[Tensor, Tensor]:
        kv_2GSE = kv_2GTE if tile == ctx.tile else ctx.receive("kv", tile)
        scores_GMS = torch.bmm(q_GME, kv_2GSE[0].mT)
        if tile == ctx.tile:
            scores_GMS.view(-1, tokens, tokens).add_(_future_mask(tokens, q_GME.dtype, q_GME.device))
        return scores_GMS, kv_2GSE

    o_GME, total_GM1 = torch.zeros_like(q_GME), torch.zeros_like(q_GME[..., :1])
    top_GM1 = torch.full_like(total_GM1, -torch.inf)
    for tile in range(ctx.tile + 1):
        scores_GMS, kv_2GSE = block(tile)
        new_top_GM1 = torch.maximum(top_GM1, scores_GMS.amax(-1, keepdim=True))
        shrink_GM1, top_GM1 = top_GM1.sub_(new_top_GM1).exp_(), new_top_GM1
        total_GM1.mul_(shrink_GM1).add_(scores_GMS.sub_(top_GM1).exp_().sum(-1, keepdim=True))
        o_GME.mul_(shrink_GM1).baddbmm_(ctx.round(scores_GMS), kv_2GSE[1])
    ctx.round(o_GME.div_(total_GM1))
    log_total_GM1 = total_GM1.log_().add_(top_GM1)

    def back(do_GME: Tensor) -> tuple[Tensor, Tensor]:
        along_GM1 = (do_GME * o_GME).sum(-1, keepdim=True)
        dq_GME = torch.zeros_like(q_GME)
        for tile in range(ctx.tile + 1):
            scores_GMS, kv_2GSE = block(tile)
            p_GMS = scores_GMS.sub_(log_total_GM1).exp_()
            dscores_GMS = ctx.round(torch.bmm(do_GME, kv_2GSE[1].mT).sub_(along_GM1).mul_(p_GMS))
            dq_GME.baddbmm_(dscores_GMS, kv_2GSE[0])
            # Each tile's key and value gradients are handed down from the last tile, which fixes their order.
            dkv = torch.zeros_like(kv_2GSE) if ctx.is_last else ctx.receive(f"dkv{tile}", ctx.tile + 1, consume=True)
            dkv[0].baddbmm_(dscores_GMS.mT, q_GME)
            dkv[1].baddbmm_(ctx.round(p_GMS).mT, do_GME)
            if tile < ctx.tile:
                ctx.send(f"dkv{tile}", dkv)
        return dq_GME, dkv

    return o_GME, back
