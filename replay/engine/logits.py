"""The output layer fused with the log-softmax, one slice of the vocabulary at a time.

Shapes: K scored tokens of a pack, D hidden, V rows of a slice, N top logits.
"""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from replay.bf16 import Array
from replay.engine.blocks import MATRIX
from replay.models.context import Context
from replay.models.ops import rounded_times, times
from replay.training.rows import Readout, Scores

COMB_TEETH = 16
"""A comb is this many evenly spaced columns, whose maximum vector instructions take quickly."""


class _Largest:
    """The largest logits of each token in the slices so far, in descending order, with their ids."""

    def __init__(self, count: int, tokens: int, prototype: Tensor) -> None:
        self._count = count
        self.logits_KN = prototype.new_empty(tokens, 0)
        self.ids_KN = prototype.new_empty(tokens, 0, dtype=torch.int64)

    def merge(self, logits_KV: Tensor, first_id: int) -> None:
        count = min(self._count, logits_KV.shape[1])
        if not count:
            return
        top_KN, ids_KN = _largest(logits_KV, count)
        if first_id:
            both = torch.cat([self.logits_KN, top_KN], dim=1)
            top_KN, order_KN = both.topk(min(self._count, both.shape[1]))
            ids_KN = torch.cat([self.ids_KN, ids_KN + first_id], dim=1).gather(1, order_KN)
        self.logits_KN, self.ids_KN = top_KN, ids_KN


class PackLogits:
    """What one pack has learnt from the slices so far. Slices come in order, so the sums have one order."""

    def __init__(self, targets: Array, readout: Readout, prototype: Tensor) -> None:
        self._targets_K1 = torch.from_numpy(targets).to(prototype.device)[:, None]
        self._sampler = sampler = readout.sampler
        self._temperature = readout.temperature
        self._log_total_K1 = prototype.new_full((len(targets), 1), -torch.inf)
        self._target_logit_K1 = prototype.new_zeros(len(targets), 1)
        self._top = _Largest(readout.top_k, len(targets), prototype)
        self._drawable = _Largest(sampler.candidates if sampler else 0, len(targets), prototype)
        self._kept: dict[int, tuple[Tensor, Tensor]] = {}

    def _tempered(self, values_KV: Tensor) -> Tensor:
        return values_KV if self._temperature == 1 else values_KV.div_(self._temperature)

    def _logits(self, ctx: Context, x_KD: Tensor) -> Tensor:
        return self._tempered(rounded_times(ctx, x_KD, ctx.weight(MATRIX).T))

    def forward(self, ctx: Context, first_id: int, x_KD: Tensor, *, keep: bool) -> None:
        logits_KV = self._logits(ctx, x_KD)
        columns_K1, inside_K1 = _columns(self._targets_K1, first_id, logits_KV)
        self._target_logit_K1 += logits_KV.gather(1, columns_K1) * inside_K1
        self._top.merge(logits_KV, first_id)
        if self._sampler:
            end = self._sampler.vocabulary
            self._drawable.merge(logits_KV if end is None else logits_KV[:, : max(0, end - first_id)], first_id)
        weights_KV, peak_K1 = _exponentials(logits_KV)
        self._log_total_K1 = torch.logaddexp(self._log_total_K1, weights_KV.sum(1, keepdim=True).log_().add_(peak_K1))
        if keep:
            self._kept[first_id] = weights_KV, peak_K1

    def scores(self) -> Scores:
        parts = (self._target_logit_K1 - self._log_total_K1)[:, 0], self._top.logits_KN, self._top.ids_KN
        scores = Scores(*(part.cpu().numpy() for part in parts))
        if self._sampler is None:
            return scores
        read = self._drawable.logits_KN, self._drawable.ids_KN, self._targets_K1[:, 0], self._target_logit_K1[:, 0]
        with np.errstate(invalid="ignore"):  # The job refuses logits that are not finite.
            places = self._sampler.places(*(part.cpu().numpy() for part in read))
        return replace(scores, places_K4=places.table_K4)

    def backward(self, ctx: Context, first_id: int, x_KD: Tensor, dlogp_K: Array, dtop_KN: Array) -> Tensor:
        """This slice's share of the gradient of x."""
        matrix_VD = ctx.weight(MATRIX)
        kept = self._kept.pop(first_id, None)
        if not dlogp_K.any() and not ctx.trains(MATRIX):
            return self._from_top_alone(ctx, first_id, matrix_VD, dtop_KN)
        weights_KV, peak_K1 = kept or _exponentials(self._logits(ctx, x_KD))
        dlogp_K1 = torch.from_numpy(dlogp_K).to(x_KD.device)[:, None]
        dlogits_KV = weights_KV.mul_((peak_K1 - self._log_total_K1).exp_().mul_(-dlogp_K1))
        for ids, slopes in ((self._targets_K1, dlogp_K1), (self._top.ids_KN, torch.from_numpy(dtop_KN))):
            columns, inside = _columns(ids, first_id, dlogits_KV)
            dlogits_KV.scatter_add_(1, columns, slopes.to(x_KD.device) * inside)
        dlogits_KV = ctx.operand(self._tempered(dlogits_KV))
        dx_KD = times(dlogits_KV, matrix_VD)
        ctx.add_product(MATRIX, dlogits_KV, x_KD)
        return dx_KD

    def _from_top_alone(self, ctx: Context, first_id: int, matrix_VD: Tensor, dtop_KN: Array) -> Tensor:
        """A loss on the support has slopes in a few logits of each token, so only those rows of the matrix are read."""
        columns_KN = self._top.ids_KN - first_id
        slopes_KN = ctx.round(self._tempered(torch.tensor(dtop_KN, device=matrix_VD.device)))
        is_needed_KN = (columns_KN >= 0) & (columns_KN < len(matrix_VD)) & (slopes_KN != 0)
        counts_K = is_needed_KN.sum(1)
        return embedding_bag(
            columns_KN[is_needed_KN],
            matrix_VD,
            offsets=counts_K.cumsum(0) - counts_K,
            mode="sum",
            per_sample_weights=slopes_KN[is_needed_KN].to(matrix_VD.dtype),
        ).to(self._top.logits_KN.dtype)


def _largest(logits_KV: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """As `topk`, which is slow on long rows, though a tie may fall otherwise.

    The largest values lie in the combs whose own largest are largest.
    """
    combs, rest = divmod(logits_KV.shape[1], COMB_TEETH)
    if rest or combs < 4 * count:
        return logits_KV.topk(count)
    best_KN = logits_KV.view(-1, COMB_TEETH, combs).amax(1).topk(count, sorted=False).indices
    teeth = torch.arange(0, logits_KV.shape[1], combs, device=logits_KV.device)
    columns = (best_KN[:, :, None] + teeth).flatten(1)
    top_KN, places_KN = logits_KV.gather(1, columns).topk(count)
    return top_KN, columns.gather(1, places_KN)


def _columns(ids: Tensor, first_id: int, logits_KV: Tensor) -> tuple[Tensor, Tensor]:
    """Each id's column in this slice, and whether it has one."""
    columns = (ids - first_id).clamp_(0, logits_KV.shape[1] - 1)
    return columns, columns + first_id == ids


def _exponentials(logits_KV: Tensor) -> tuple[Tensor, Tensor]:
    peak_K1 = logits_KV.amax(1, keepdim=True)
    return logits_KV.sub_(peak_K1).exp_(), peak_K1
