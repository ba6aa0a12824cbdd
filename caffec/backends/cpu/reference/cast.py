"""The Cast op. An array of uint16 holds the bits of bfloat16."""

import numpy as np

from caffec.backends.cpu.reference.engine import reference
from caffec.ir import opset
from caffec.ir.types import INTEGER_RANGES, PRECISIONS, Array, numpy_type

# The exponent of the least positive number of each half-width type.
_MIN_EXPONENTS = {"bfloat16": -133, "float16": -24}


@reference.kernel(opset.Cast)
def cast(op: opset.Cast, x: Array) -> Array:
    if x.dtype == numpy_type(op.dtype):
        return x
    if x.dtype == np.uint16:
        x = np.asarray(x.astype(np.uint32) << 16).view(np.float32)
    if op.dtype in INTEGER_RANGES:
        return _saturated(x, op.dtype)
    if op.dtype not in _MIN_EXPONENTS:
        return x.astype(op.dtype)
    wide = _as_double(x)
    exponent = np.maximum(np.frexp(wide)[1] - PRECISIONS[op.dtype], _MIN_EXPONENTS[op.dtype])
    rounded = np.asarray(np.ldexp(np.rint(np.ldexp(wide, -exponent)), exponent), np.float32)
    return np.asarray(rounded if op.dtype == "float16" else rounded.view(np.uint32) >> 16, numpy_type(op.dtype))


def _saturated(x: Array, dtype: str) -> Array:
    least, greatest = INTEGER_RANGES[dtype]
    if x.dtype.kind != "f":
        return np.asarray(x.astype(np.int64).clip(least, greatest), dtype)
    x = x.astype(np.float64)
    is_high = x >= float(greatest + 1)
    inside = np.where(is_high | np.isnan(x), 0, np.maximum(x, least)).astype(dtype)
    return np.where(is_high, np.array(greatest, dtype), inside)


def _as_double(x: Array) -> Array:
    """An integer that is too long keeps a trace of its low bits, so that it does not come to look like a tie."""
    if x.dtype == np.int64:
        x = np.where((x > 2**53) | (x < -(2**53)), (x | ((x & 2047) + 2047)) & -2048, x)
    return x.astype(np.float64)
