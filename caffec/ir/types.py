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
INDEX_TYPES = ("int32", "int64")


def numpy_type(dtype: str) -> str:
    """NumPy has no bfloat16, so the host holds its bits."""
    return "uint16" if dtype == "bfloat16" else dtype


def shape_text(shape: Shape) -> str:
    return "(" + ", ".join(str(shown(size)) for size in shape) + ")"
