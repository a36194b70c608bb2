"""The product B A of two fp32 factors, in the order that the publisher calls fixed-order-v1.

Each element starts at +0 and takes one fused multiply-add for each k, from 0 up. `exact_product` gives those bits on
any processor. `fast_product` gives them where torch's library happens to work that way, as MKL does given FMA
instructions: a hash that matches proves it right, and one that differs proves nothing. Even MKL gives +0 for a sum
that underflows to -0, which shows where the weight is -0 too.

Shapes: O outputs (rows), R rank, I inputs (columns), N chosen elements.
"""

import numpy as np

from replay.bf16 import Array
from replay.checkpoints.tensors import spans
from replay.folding.modes import keeping_subnormals, plain_torch

MIN_FAST_ROWS = 32
MIN_FAST_COLUMNS = 64
"""MKL was seen to sum in another order under 4 rows or 16 columns. These leave room for its wider kernels."""
MIN_FAST_RANK = 2
"""At rank 1 it only multiplies, which keeps a -0 that adding to +0 would not."""
EXACT_TILE = 2**17
"""Elements summed at a time. The working arrays stay in the cache, and each numpy call is long enough for threads."""
DROPPED_BITS = np.uint32(2**29 - 1)
"""Those of a double that the cast to a normal fp32 number rounds away."""
MIDPOINT = np.uint32(2**28)
"""Their value halfway between two fp32 numbers."""
SMALLEST_SAFE_TERM = 2.0**-101
"""A term has 48 bits, so from here up it is a multiple of 2^-149, and a subnormal sum of such terms is exact."""


def fast_product(b_OR: Array, a_RI: Array, out_OI: Array | None = None) -> Array:
    """B A by torch. A small product is padded with zeros, to keep it from the library's special cases."""
    import torch

    rows, columns = len(b_OR), a_RI.shape[1]
    if out_OI is None:
        out_OI = np.empty((rows, columns), np.float32)
    more_rows = max(0, MIN_FAST_ROWS - rows)
    more_columns = max(0, MIN_FAST_COLUMNS - columns)
    more_rank = max(0, MIN_FAST_RANK - len(a_RI))
    if more_rows or more_columns or more_rank:
        tall_OR = np.pad(b_OR, ((0, more_rows), (more_rank, 0)))
        wide_RI = np.pad(a_RI, ((more_rank, 0), (0, more_columns)))
        out_OI[:] = fast_product(tall_OR, wide_RI)[:rows, :columns]
        return out_OI
    b_OR = np.require(b_OR, requirements=["C", "W"])
    a_RI = np.require(a_RI, requirements=["C", "W"])
    with plain_torch(), keeping_subnormals():
        torch.mm(torch.from_numpy(b_OR), torch.from_numpy(a_RI), out=torch.from_numpy(out_OI))
    return out_OI


def exact_product(b_OR: Array, a_RI: Array, out_OI: Array | None = None) -> Array:
    """B A with each fused multiply-add done in doubles, one element at a time: no BLAS and no FMA instruction."""
    rows, columns = len(b_OR), a_RI.shape[1]
    if out_OI is None:
        out_OI = np.empty((rows, columns), np.float32)
    with keeping_subnormals(), np.errstate(all="ignore"):
        has_tiny_terms = _smallest(b_OR) * _smallest(a_RI) < SMALLEST_SAFE_TERM
        b_OR = b_OR.astype(np.float64)
        a_RI = a_RI.astype(np.float64)
        for start, stop in spans(rows, max(1, EXACT_TILE // max(1, columns))):
            out_OI[start:stop] = _exact_tile(b_OR[start:stop], a_RI, has_tiny_terms)
    return out_OI


def _smallest(values: Array) -> float:
    """The least magnitude other than 0."""
    return float(np.min(np.abs(values), where=values != 0, initial=np.inf))


def _exact_tile(b_OR: Array, a_RI: Array, has_tiny_terms: bool) -> Array:
    """A term is exact as a double, but its sum is rounded twice: to a double, and then to fp32.

    The second rounding can only go astray from a midpoint, so only those sums are repaired. Subnormal numbers have
    their midpoints at other bits, so where they might arise every sum is.
    """
    shape = (len(b_OR), a_RI.shape[1])
    total_OI = np.zeros(shape, np.float32)
    sum_OI = np.empty(shape, np.float64)
    dropped_OI = np.empty(shape, np.uint32)
    is_midpoint_OI = np.empty(shape, np.bool_)
    for b_O, a_I in zip(b_OR.T, a_RI, strict=True):
        np.multiply(b_O[:, None], a_I, out=sum_OI)
        if has_tiny_terms:
            total_OI[:] = _sum_rounded_to_odd(sum_OI, total_OI)
            continue
        sum_OI += total_OI
        np.copyto(dropped_OI, sum_OI.view(np.uint64), casting="unsafe")
        dropped_OI &= DROPPED_BITS
        np.equal(dropped_OI, MIDPOINT, out=is_midpoint_OI)
        if is_midpoint_OI.any():
            row_N, column_N = np.divmod(np.flatnonzero(is_midpoint_OI), shape[1])
            sum_OI[row_N, column_N] = _sum_rounded_to_odd(b_O[row_N] * a_I[column_N], total_OI[row_N, column_N])
        total_OI[:] = sum_OI
    return total_OI


def _sum_rounded_to_odd(term: Array, total: Array) -> Array:
    """Doubles that round to fp32 as the true sums do: an inexact sum gets an odd last bit, so it is no midpoint."""
    nearest = term + total
    # Knuth's two-sum: nearest + error is exactly term + total.
    total_share = nearest - term
    error = (term - (nearest - total_share)) + (total - total_share)
    is_even = (nearest.view(np.uint64) & 1) == 0
    must_move = is_even & (np.abs(error) > 0)
    return np.nextafter(nearest, np.copysign(np.inf, error), out=nearest, where=must_move)
