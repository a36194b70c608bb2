"""Causal attention, a block of tokens against a block at a time, so that no length-squared matrix is ever built.

Shapes: T tokens of this tile, S of the keys at hand, H heads, G key/value heads, E head size,
M = T x the query heads that share a key/value head.
"""

from collections.abc import Callable, Iterator
from functools import lru_cache, partial

import numpy as np
import torch
from torch import Tensor

from replay.checkpoints.tensors import spans
from replay.models.config import Architecture
from replay.models.context import Context, Pullback, PullbackToMany, TileContext, along_rollouts
from replay.models.ops import linear, linear_back, rms_norm
from replay.models.products import multiply, multiply_add

_PROJECTIONS = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")
DIAGONAL_STEPS = 2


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
    o_GME, back_attend = _attend(ctx, _by_group(q_THE.mul_(size**-0.5), groups), kv_2GTE)

    def back(do_THE: Tensor) -> list[Tensor]:
        dq_GME, dkv_2GTE = back_attend(_by_group(do_THE, groups))
        dq_THE = back_q(_by_token(ctx.round(dq_GME.mul_(size**-0.5)), tokens))
        dk_TGE, dv_TGE = ctx.round(dkv_2GTE).transpose(1, 2).contiguous()
        return [dq_THE, back_k(dk_TGE), dv_TGE]

    return _by_token(o_GME, tokens), back


def _by_group(x_THE: Tensor, groups: int) -> Tensor:
    """To [G, M, E], in which a run of tokens is a run of rows."""
    return x_THE.unflatten(1, (groups, -1)).transpose(0, 1).flatten(1, 2).contiguous()


def _by_token(x_GME: Tensor, tokens: int) -> Tensor:
    return x_GME.unflatten(1, (tokens, -1)).transpose(0, 1).flatten(1, 2).contiguous()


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


def _blocks(ctx: TileContext, tile: int, queries: int, keys: int) -> Iterator[tuple[slice, slice, bool]]:
    """This tile's tokens and the keys of one tile that they see, and whether some of these lie in their future."""
    for start, stop in spans(keys, ctx.attention_block):
        if tile < ctx.tile:
            seeing = spans(queries, ctx.attention_block)
        else:
            # Most of the square on the diagonal is masked, so it is cut in steps.
            for first, last in spans(stop - start, ctx.attention_block // DIAGONAL_STEPS):
                yield slice(start + first, start + last), slice(start, start + last), True
            seeing = ((stop + first, stop + last) for first, last in spans(queries - stop, ctx.attention_block))
        for first, last in seeing:
            yield slice(first, last), slice(start, stop), False


def _attend(
    ctx: TileContext, q_GME: Tensor, kv_2GTE: Tensor
) -> tuple[Tensor, Callable[[Tensor], tuple[Tensor, Tensor]]]:
    tokens = kv_2GTE.shape[2]
    repeats = q_GME.shape[1] // tokens
    if not ctx.is_last:
        ctx.send("kv", kv_2GTE)

    def keys_of(tile: int) -> Tensor:
        return kv_2GTE if tile == ctx.tile else ctx.receive("kv", tile)

    def scored(tile: int, kv_2GSE: Tensor) -> Iterator[tuple[slice, slice, Tensor]]:
        for queries, keys, is_masked in _blocks(ctx, tile, tokens, kv_2GSE.shape[2]):
            rows = slice(queries.start * repeats, queries.stop * repeats)
            scores_GMS = multiply(q_GME[:, rows], kv_2GSE[0, :, keys].mT)
            if is_masked:
                side = queries.stop - queries.start
                mask = _future_mask(ctx.attention_block // DIAGONAL_STEPS, q_GME.dtype, q_GME.device)[
                    :side, None, :side
                ]
                scores_GMS.unflatten(1, (side, repeats))[..., -side:].add_(mask)
            yield rows, keys, scores_GMS

    o_GME, total_GM1 = torch.zeros_like(q_GME), torch.zeros_like(q_GME[..., :1])
    top_GM1 = torch.full_like(total_GM1, -torch.inf)
    for tile in range(ctx.tile + 1):
        kv_2GSE = keys_of(tile)
        for rows, keys, scores_GMS in scored(tile, kv_2GSE):
            new_top_GM1 = torch.maximum(top_GM1[:, rows], scores_GMS.amax(-1, keepdim=True))
            shrink_GM1 = (top_GM1[:, rows] - new_top_GM1).exp_()
            top_GM1[:, rows] = new_top_GM1
            total_GM1[:, rows].mul_(shrink_GM1).add_(scores_GMS.sub_(new_top_GM1).exp_().sum(-1, keepdim=True))
            multiply_add(o_GME[:, rows].mul_(shrink_GM1), ctx.round(scores_GMS), kv_2GSE[1, :, keys])
    ctx.round(o_GME.div_(total_GM1))
    log_total_GM1 = total_GM1.log_().add_(top_GM1)

    def back(do_GME: Tensor) -> tuple[Tensor, Tensor]:
        along_GM1 = (do_GME * o_GME).sum(-1, keepdim=True)
        dq_GME = torch.zeros_like(q_GME)
        for tile in range(ctx.tile + 1):
            kv_2GSE = keys_of(tile)
            # Each tile's key and value gradients are handed down from the last tile, which fixes their order.
            dkv = torch.zeros_like(kv_2GSE) if ctx.is_last else ctx.receive(f"dkv{tile}", ctx.tile + 1, consume=True)
            for rows, keys, scores_GMS in scored(tile, kv_2GSE):
                p_GMS = scores_GMS.sub_(log_total_GM1[:, rows]).exp_()
                dscores_GMS = multiply(do_GME[:, rows], kv_2GSE[1, :, keys].mT).sub_(along_GM1[:, rows]).mul_(p_GMS)
                multiply_add(dq_GME[:, rows], ctx.round(dscores_GMS), kv_2GSE[0, :, keys])
                multiply_add(dkv[0, :, keys], dscores_GMS.mT, q_GME[:, rows])
                multiply_add(dkv[1, :, keys], ctx.round(p_GMS).mT, do_GME[:, rows])
            if tile < ctx.tile:
                ctx.send(f"dkv{tile}", dkv)
        return dq_GME, dkv

    return o_GME, back
