"""Every number type of safetensors: its size, and the numbers that its bits stand for."""

import numpy as np

from replay import bf16
from replay.bf16 import Array

NATIVE_TYPES = {
    "BOOL": "u1",
    "U8": "u1",
    "I8": "i1",
    "U16": "<u2",
    "I16": "<i2",
    "U32": "<u4",
    "I32": "<i4",
    "U64": "<u8",
    "I64": "<i8",
    "F16": "<f2",
    "F32": "<f4",
    "F64": "<f8",
    "C64": "<c8",
}
SMALL_FLOATS = {
    "F4": "float4_e2m1fn",
    "F6_E2M3": "float6_e2m3fn",
    "F6_E3M2": "float6_e3m2fn",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2": "float8_e5m2",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
}
"""Under their names in ml_dtypes."""
PACKED_BITS = {"F4": 4, "F6_E2M3": 6, "F6_E3M2": 6}
KNOWN_TYPES = frozenset({"BF16", *NATIVE_TYPES, *SMALL_FLOATS})


def exact(bits: Array, dtype: str) -> Array:
    """The numbers that some bits stand for. Integers stay integers, and floats come in at least fp32."""
    if dtype == "BF16":
        return bf16.widen(bits)
    if dtype in SMALL_FLOATS:
        import ml_dtypes  # Slow to import, and only these types need it.

        return bits.view(getattr(ml_dtypes, SMALL_FLOATS[dtype])).astype(np.float32)
    values = bits.view(NATIVE_TYPES[dtype])
    return values.astype(np.float32) if dtype == "F16" else values


def unpack(raw: Array, width: int, skip: int, length: int) -> Array:
    """Elements of `width` bits, one to a byte, after `skip` bits. The first is in the lowest bits, as in torch's F4."""
    stream = np.unpackbits(raw, bitorder="little")[skip : skip + length * width]
    return np.packbits(stream.reshape(length, width), axis=1, bitorder="little").ravel()


def difference(first: Array, second: Array) -> Array:
    """first - second in doubles. It is 0 only for equal numbers, whatever their types, and for two NaNs."""
    with np.errstate(all="ignore"):
        first_high, first_low = _two_doubles(first)
        second_high, second_low = _two_doubles(second)
        is_level = (first_high == second_high) | (np.isnan(first_high) & np.isnan(second_high))
        return np.where(is_level, 0, first_high - second_high) + (first_low - second_low)


def _two_doubles(values: Array) -> tuple[Array, Array | float]:
    """The nearest double, and what that misses of a 64-bit integer."""
    if values.dtype.kind not in "iu" or values.itemsize < 8:
        return values.astype(np.complex128 if values.dtype.kind == "c" else np.float64), 0.0
    upper = (values >> 32).astype(np.float64) * 2.0**32
    lower = (values & 0xFFFFFFFF).astype(np.float64)
    nearest = upper + lower
    return nearest, (upper - nearest) + lower
