"""bfloat16 for numpy, which has none: values travel as their 16 bits, so that no torch is needed.

ml_dtypes gives the same bits, but its casts are slower than these shifts, and it takes over a second to import.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]


def widen(bits: Array) -> Array:
    """The fp32 values of bf16 bits."""
    return np.left_shift(bits, 16, dtype=np.uint32).view(np.float32)


def narrow(values: Array) -> Array:
    """Round finite fp32 values to the nearest bf16, ties to even."""
    bits = values.view(np.uint32)
    rounded = bits >> 16
    rounded &= 1
    rounded += 0x7FFF
    rounded += bits
    rounded >>= 16
    return rounded.astype(np.uint16)


def sum_of_squares(values: Array) -> float:
    """In doubles and without BLAS, so the sum is accurate at any size and the same on every processor."""
    return float(np.square(values, dtype=np.float64).sum())


def root_mean_square(values: Array) -> float:
    """Of nothing, it is 0."""
    return float(np.sqrt(np.mean(np.square(values, dtype=np.float64)))) if len(values) else 0.0
