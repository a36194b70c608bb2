"""Clipping a gradient by its whole norm, in fp32 as torch does it."""

import math
from collections.abc import Iterable

import numpy as np

CLIP_EPS = 1e-6


def total_norm(tensor_norms: Iterable[float]) -> float:
    """The fp32 norm of the tensors' fp32 norms."""
    with np.errstate(over="ignore"):
        return float(np.float32(math.hypot(*(np.float32(norm) for norm in tensor_norms))))


def clip_factor(norm: float, limit: float) -> np.float32:
    """What multiplies a gradient of this norm."""
    return min(np.float32(1), np.float32(limit) / (np.float32(norm) + np.float32(CLIP_EPS)))
