"""Shapes, and the types of a value's elements."""

from typing import Any

from numpy.typing import NDArray

from caffec.ir.sizes import shown

Shape = tuple[int, ...]
Array = NDArray[Any]

# Each type's size in bytes. Only the key of the random numbers is unsigned.
ITEMSIZES = {
    "float32": 4,
    "float64": 8,
    "bfloat16": 2,
    "float16": 2,
    "int8": 1,
    "uint8": 1,
    "int32": 4,
    "int64": 8,
    "uint32": 4,
}
# Formulas and products compute in these. A value of another type is cast first.
REAL_TYPES = ("float32", "float64")
# A GPU may store values in these. Kernels widen them to float32 as they load them.
HALF_TYPES = ("bfloat16", "float16")
INDEX_TYPES = ("int32", "int64")
# The least and the greatest value of each integer type that a Cast takes.
INTEGER_RANGES = {
    "int8": (-(2**7), 2**7 - 1),
    "uint8": (0, 2**8 - 1),
    "int32": (-(2**31), 2**31 - 1),
    "int64": (-(2**63), 2**63 - 1),
}
# The bits of precision of each floating-point type, the implicit one included.
PRECISIONS = {"float32": 24, "float64": 53, "bfloat16": 8, "float16": 11}


def is_lossless(source: str, target: str) -> bool:
    """Whether the target type holds every value of the source."""
    if source in PRECISIONS:
        return source == target or (target in PRECISIONS and ITEMSIZES[target] > ITEMSIZES[source])
    least, greatest = INTEGER_RANGES[source]
    if target in PRECISIONS:
        return greatest.bit_length() <= PRECISIONS[target]
    return INTEGER_RANGES[target][0] <= least and greatest <= INTEGER_RANGES[target][1]


def computed_in(dtype: str) -> str:
    return "float32" if dtype in HALF_TYPES else dtype


def numpy_type(dtype: str) -> str:
    """NumPy has no bfloat16, so the host holds its bits."""
    return "uint16" if dtype == "bfloat16" else dtype


def shape_text(shape: Shape) -> str:
    return "(" + ", ".join(str(shown(size)) for size in shape) + ")"
