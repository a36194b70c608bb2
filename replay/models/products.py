"""Matrix products, by the faster of torch's two CPU libraries.

torch gives fp32 products to MKL, which uses AVX-512 on Intel's processors only. On AMD's, oneDNN is twice as fast.
The choice follows from the processor and the shapes, never from a timing, so it is the same in every run.

Shapes: [M, K] times [K, N], or a batch of those.
"""

import math
import os
from functools import cache
from typing import Any

import torch
from torch import Tensor

LEAST_MULTIPLICATIONS = 2**26
"""oneDNN compiles a kernel for each new shape, which a smaller product does not repay."""
SIDE_STEP = 64
"""Each side must be a multiple of this. A kernel takes about 1 MB, and each rollout's last tile would need its own."""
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


def _suits_onednn(left: Tensor, right: Tensor) -> bool:
    m, k, n = *left.shape[-2:], right.shape[-1]
    shape_suits = m * k * n >= LEAST_MULTIPLICATIONS and math.gcd(m, k, n) % SIDE_STEP == 0
    return shape_suits and left.dtype == torch.float32 and left.device.type == "cpu" and prefers_onednn()


def _by_onednn(left_MK: Tensor, right_KN: Tensor) -> Tensor:
    if not right_KN.T.is_contiguous():
        right_KN = right_KN.contiguous()  # A matrix with gaps gets a reference kernel, which is far slower.
    return torch.ops.mkldnn._linear_pointwise(left_MK, right_KN.T, None, "none", [], "")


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
