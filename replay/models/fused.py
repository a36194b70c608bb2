"""The delta rule by flash-linear-attention's kernels, which the real trainer uses. For bf16 on a GPU only."""

import importlib.util
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor

from replay.models.delta_rule import Gradients
from replay.models.ops import Context


@cache
def kernel() -> Any:
    if importlib.util.find_spec("fla") is None:
        return None
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule

    return chunk_gated_delta_rule


def applies(rounds: bool, on_gpu: bool) -> bool:
    return rounds and on_gpu and kernel() is not None


def fused_delta_rule(
    ctx: Context, q_TGK: Tensor, k_TGK: Tensor, v_THV: Tensor, g_TH: Tensor, beta_TH: Tensor
) -> tuple[Tensor, Callable[[Tensor], Gradients]]:
    """As `delta_rule`, with the kernel's own backward pass."""
    heads, repeats = v_THV.shape[1], v_THV.shape[1] // q_TGK.shape[1]
    empty_HKV = q_TGK.new_zeros(heads, q_TGK.shape[2], v_THV.shape[2])
    state_HKV = ctx.receive("state", ctx.tile - 1) if ctx.tile else empty_HKV
    inputs = [each.detach().requires_grad_() for each in (q_TGK, k_TGK, v_THV, g_TH, beta_TH, state_HKV)]
    with torch.enable_grad():
        q, k, v, g, beta, state = (each[None] for each in inputs)
        q, k = (each.repeat_interleave(repeats, dim=2).bfloat16() for each in (q, k))
        o, final = kernel()(
            q, k, v.bfloat16(), g=g, beta=beta.bfloat16(), scale=1.0, initial_state=state, output_final_state=True
        )
    if not ctx.is_last:
        ctx.send("state", final[0].detach())

    def back(do_THV: Tensor) -> Gradients:
        dfinal_HKV = empty_HKV if ctx.is_last else ctx.receive("dstate", ctx.tile + 1, consume=True)
        dq, dk, dv, dg, dbeta, dstate = torch.autograd.grad(
            [o, final], inputs, [do_THV[None].to(o.dtype), dfinal_HKV[None]]
        )
        if ctx.tile:
            ctx.send("dstate", dstate)
        return dq, dk, dv, dg, dbeta * beta_TH

    return o[0].detach().to(v_THV.dtype), back
