"""The gated delta rule in chunks. For each token and head, with state S:

    S = exp(g) S;  n = beta (v - k S);  S = S + k' n;  o = q S

Inside a chunk the n solve a triangular system, so only the hand-over of S between chunks is sequential.

Shapes: T tokens, N chunks, C tokens of a chunk, G key heads, R value heads for each, H = G x R, K and V head sizes.
"""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import pad

from replay.models.context import TileContext

LOG_DECAY_FLOOR = -60.0
"""A factor of exp(-60) is lost in any sum, and smaller ones take the processor's slow path."""

Gradients = tuple[Tensor, Tensor, Tensor, Tensor, Tensor]


def _chunked(x_THE: Tensor, chunk: int) -> Tensor:
    """To [N, H, C, E]. Padding has k = 0 and g = 0, so it leaves the state alone."""
    if short := -len(x_THE) % chunk:
        x_THE = pad(x_THE, (0, 0, 0, 0, 0, short))
    return x_THE.unflatten(0, (-1, chunk)).transpose(1, 2)


def _unchunked(x_NHCE: Tensor, tokens: int) -> Tensor:
    return x_NHCE.transpose(1, 2).flatten(0, 1)[:tokens]


def _decay(log: Tensor) -> Tensor:
    return log.clamp(LOG_DECAY_FLOOR, 0).exp_()


def _per_value_head(shared_NGCE: Tensor, own_NHCE: Tensor) -> Tensor:
    """The product of something that a key head's value heads share and something that each has."""
    return (shared_NGCE.unsqueeze(2) * own_NHCE.unflatten(1, (shared_NGCE.shape[1], -1))).flatten(1, 2)


def _per_key_head(x_NHCE: Tensor, groups: int) -> Tensor:
    first, *others = x_NHCE.unflatten(1, (groups, -1)).unbind(2)
    return sum(others, first).contiguous()


def _add_product(out: Tensor, left: Tensor, right: Tensor) -> Tensor:
    out.flatten(0, 1).baddbmm_(left.flatten(0, 1), right.flatten(0, 1))
    return out


def delta_rule(
    ctx: TileContext, q_TGK: Tensor, k_TGK: Tensor, v_THV: Tensor, g_TH: Tensor, beta_TH: Tensor
) -> tuple[Tensor, Callable[[Tensor], Gradients]]:
    """The pullback gives the gradients of q, k, v, g and log(beta)."""
    tokens, groups, key_size = q_TGK.shape
    chunk = ctx.delta_chunk
    q_NGCK, k_NGCK = _chunked(q_TGK, chunk).contiguous(), _chunked(k_TGK, chunk).contiguous()
    beta_NHC1 = _chunked(beta_TH[..., None], chunk).contiguous()
    log_NHC1 = _chunked(g_TH[..., None], chunk).cumsum(2)
    from_start_NHC1, to_end_NHC1 = _decay(log_NHC1), _decay(log_NHC1[:, :, -1:] - log_NHC1)
    whole_NH11 = from_start_NHC1[:, :, -1:]
    decay_NHCC = (log_NHC1 - log_NHC1.mT).clamp_(LOG_DECAY_FLOOR, 0).exp_().tril_()
    kk_NGCC, qk_NGCC = k_NGCK @ k_NGCK.mT, q_NGCK @ k_NGCK.mT
    system_NHCC = _per_value_head(kk_NGCC, decay_NHCC).mul_(beta_NHC1)
    identity = torch.eye(chunk, dtype=q_TGK.dtype, device=q_TGK.device)
    inverse_NHCC = ctx.round(torch.linalg.solve_triangular(system_NHCC, identity, upper=False, unitriangular=True))

    def scaled() -> tuple[Tensor, Tensor, Tensor]:
        """The keys that read the state, the keys that write it, and the queries that read it."""
        pairs = (k_NGCK, beta_NHC1 * from_start_NHC1), (k_NGCK, to_end_NHC1), (q_NGCK, from_start_NHC1)
        read, write, query = (ctx.round(_per_value_head(*pair)) for pair in pairs)
        return read, write, query

    read_NHCK, write_NHCK, query_NHCK = scaled()
    v_NHCV = _chunked(v_THV, chunk)
    chunks, heads, _, value_size = v_NHCV.shape
    residual_NHCV = torch.mul(v_NHCV, beta_NHC1, out=v_NHCV.new_empty(v_NHCV.shape))
    new_NHCV = torch.empty_like(residual_NHCV)
    states_NHKV = q_TGK.new_empty(chunks, heads, key_size, value_size)
    state_HKV = ctx.receive("state", ctx.tile - 1) if ctx.tile else torch.zeros_like(states_NHKV[0])
    states_NHKV[0] = state_HKV
    for n in range(chunks):
        torch.bmm(inverse_NHCC[n], residual_NHCV[n].baddbmm_(read_NHCK[n], states_NHKV[n], alpha=-1), out=new_NHCV[n])
        if n + 1 < chunks or not ctx.is_last:
            state_HKV = states_NHKV[n + 1] if n + 1 < chunks else torch.empty_like(state_HKV)
            torch.mul(states_NHKV[n], whole_NH11[n], out=state_HKV).baddbmm_(write_NHCK[n].mT, ctx.round(new_NHCV[n]))
    if not ctx.is_last:
        ctx.send("state", state_HKV)
    o_NHCV = _add_product(query_NHCK @ ctx.round(states_NHKV), _per_value_head(qk_NGCC, decay_NHCC), new_NHCV)

    def back(do_THV: Tensor) -> Gradients:
        do_NHCV = _chunked(do_THV, chunk).contiguous()
        read_NHCK, write_NHCK, query_NHCK = scaled()
        dnew_NHCV = _per_value_head(qk_NGCC, decay_NHCC).mT @ do_NHCV
        solved_NHCV = torch.empty_like(dnew_NHCV)
        # Entry n is the gradient of the state that enters chunk n.
        dstates = states_NHKV.new_empty(chunks + 1, heads, key_size, value_size)
        torch.matmul(query_NHCK.mT, do_NHCV, out=dstates[:-1])
        dstates[-1] = 0 if ctx.is_last else ctx.receive("dstate", ctx.tile + 1, consume=True)
        for n in reversed(range(chunks)):
            torch.bmm(inverse_NHCC[n].mT, dnew_NHCV[n].baddbmm_(write_NHCK[n], dstates[n + 1]), out=solved_NHCV[n])
            dstates[n].addcmul_(dstates[n + 1], whole_NH11[n]).baddbmm_(read_NHCK[n].mT, solved_NHCV[n], alpha=-1)
        if ctx.tile:
            ctx.send("dstate", dstates[0].clone())

        dlog_beta_NHC1 = dnew_NHCV.copy_(solved_NHCV).mul_(new_NHCV).sum(-1, keepdim=True)
        dquery_NHCK, dwrite_NHCK = do_NHCV @ states_NHKV.mT, new_NHCV @ dstates[1:].mT
        minus_dread_NHCK = solved_NHCV @ states_NHKV.mT
        dqk_NHCC = (do_NHCV @ new_NHCV.mT).mul_(decay_NHCC)
        dkk_NHCC = (solved_NHCV @ new_NHCV.mT).mul_(decay_NHCC).mul_(-beta_NHC1).tril_(-1)

        pairs_NHCC = _per_value_head(qk_NGCC, dqk_NHCC).add_(_per_value_head(kk_NGCC, dkk_NHCC)).tril_(-1)
        dlog_NHC = pairs_NHCC.sum(-1).sub_(pairs_NHCC.sum(-2))
        dlog_NHC += query_NHCK.mul_(dquery_NHCK).addcmul_(read_NHCK, minus_dread_NHCK, value=-1).sum(-1)
        written_NHC = write_NHCK.mul_(dwrite_NHCK).sum(-1)[..., :-1]
        dlog_NHC[..., :-1] -= written_NHC
        dlog_NHC[..., -1] += written_NHC.sum(-1) + dstates[1:].mul_(states_NHKV).sum((-1, -2)) * whole_NH11[..., 0, 0]

        dqk_NGCC, dkk_NGCC = _per_key_head(dqk_NHCC, groups), _per_key_head(dkk_NHCC, groups)
        dq_NGCK = _add_product(_per_key_head(dquery_NHCK.mul_(from_start_NHC1), groups), dqk_NGCC, k_NGCK)
        dwrite_NHCK.mul_(to_end_NHC1).addcmul_(minus_dread_NHCK, beta_NHC1 * from_start_NHC1, value=-1)
        dk_NGCK = _add_product(_per_key_head(dwrite_NHCK, groups), dqk_NGCC.mT, q_NGCK)
        _add_product(dk_NGCK, dkk_NGCC + dkk_NGCC.mT, k_NGCK)
        dg_NHC1 = dlog_NHC.flip(-1).cumsum(-1).flip(-1)[..., None]
        gradients = dq_NGCK, dk_NGCK, solved_NHCV.mul_(beta_NHC1), dg_NHC1, dlog_beta_NHC1
        dq, dk, dv, dg, dlog_beta = (_unchunked(gradient, tokens) for gradient in gradients)
        return dq, dk, dv, dg[..., 0], dlog_beta[..., 0]

    return _unchunked(o_NHCV, tokens), back
