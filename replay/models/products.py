"""Matrix products, by the faster of torch's two CPU libraries.

torch gives fp32 products to MKL, which uses AVX-512 on Intel's CPUs only. On AMD's Zen 5, oneDNN is twice as fast.
The choice follows from the processor and the shapes, never from a timing, so it is the same in every run.

Shapes: [M, K] times [K, N], or a batch of those.
"""

import math
import os
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

LEAST_MULTIPLICATIONS = 2**26
"""oneDNN compiles a kernel for each new shape, which a smaller product does not repay."""
SIDE_STEP = 64
PADDING_STEP = 256
"""A side that is no multiple of the first is padded to one of the second. A kernel takes about 1 MB, and each rollout's
last tile would otherwise need its own."""
MOST_PADDED_WORK = 1.5
FPMATH_VARIABLES = ("ONEDNN_DEFAULT_FPMATH_MODE", "DNNL_DEFAULT_FPMATH_MODE")
"""Either can make oneDNN round fp32 factors to bf16."""


def cpu_capabilities() -> dict[str, Any]:
    """Empty in older releases of torch, which cannot say."""
    return getattr(torch.cpu, "get_capabilities", dict)()


@cache
def prefers_onednn() -> bool:
    return (
        cpu_capabilities().get("cpu_name", "").startswith("AMD")
        and torch.backends.cpu.get_cpu_capability() == "AVX512"
        and hasattr(torch.ops.mkldnn, "_linear_pointwise")
        and not any(name in os.environ for name in FPMATH_VARIABLES)
    )


def _padded(side: int) -> int:
    return side if side % SIDE_STEP == 0 else side + -side % PADDING_STEP


def _suits_onednn(left: Tensor, right: Tensor) -> bool:
    sides = *left.shape[-2:], right.shape[-1]
    work = math.prod(sides)
    shape_suits = work >= LEAST_MULTIPLICATIONS and math.prod(map(_padded, sides)) <= MOST_PADDED_WORK * work
    return shape_suits and left.dtype == torch.float32 and left.device.type == "cpu" and prefers_onednn()


def _factor(matrix: Tensor) -> Tensor:
    """Padded with zeros, and with no gaps in memory: those would get a reference kernel, which is far slower."""
    more_rows, more_columns = (_padded(side) - side for side in matrix.shape)
    if more_rows or more_columns:
        matrix = pad(matrix, (0, more_columns, 0, more_rows))
    return matrix if matrix.T.is_contiguous() else matrix.contiguous()


def _by_onednn(left_MK: Tensor, right_KN: Tensor) -> Tensor:
    product = torch.ops.mkldnn._linear_pointwise(_factor(left_MK), _factor(right_KN).T, None, "none", [], "")
    product_MN = product[: len(left_MK), : right_KN.shape[1]]
    return product if product.shape == product_MN.shape else product_MN.clone()


def multiply(left: Tensor, right: Tensor) -> Tensor:
    """left @ right."""
    if not _suits_onednn(left, right):
        return left @ right
    if left.dim() == 2:
        return _by_onednn(left, right)
    product = left.new_empty(*left.shape[:-1], right.shape[-1])
    for product_MN, left_MK, right_KN in zip(product, left, right, strict=True):
        product_MN.copy_(_by_onednn(left_MK, right_KN))
    return product


def multiply_add(total: Tensor, left: Tensor, right: Tensor) -> Tensor:
    """total += left @ right."""
    if not _suits_onednn(left, right):
        return total.addmm_(left, right) if left.dim() == 2 else total.baddbmm_(left, right)
    if left.dim() == 2:
        return total.add_(_by_onednn(left, right))
    for total_MN, left_MK, right_KN in zip(total, left, right, strict=True):
        total_MN.add_(_by_onednn(left_MK, right_KN))
    return total
