"""Names for the plain types that every part shares."""

from typing import Any

from numpy.typing import NDArray

Shape = tuple[int, ...]
Array = NDArray[Any]


def shape_text(shape: Shape) -> str:
    return "(" + ", ".join(map(str, shape)) + ")"
