"""ONNX expressions, as a graph of Python objects. Only what the outputs need is ever written."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike

from caffec.ir.types import Array

if TYPE_CHECKING:
    from caffec.export.onnx.batch import Size, Sizes
    from caffec.export.onnx.image import Free

# The numbers of ONNX's element types.
FLOAT, INT64, BOOL = 1, 7, 9
INPUT, CONSTANT = "Input", "Constant"

# TensorRT takes no larger k.
_MAX_TOP_K = 3839

_serials = itertools.count()


@dataclass(eq=False)
class Tensor:
    """One output of an ONNX node, or an input or a constant. A Python number beside an operator is a float."""

    op: str
    inputs: Sequence[Tensor] = ()
    attributes: dict[str, Any] = field(default_factory=dict)
    array: Array | None = None
    # Which of the node's outputs it is.
    position: int = 0
    # What to call it in the file.
    label: str = ""
    # Whether more than one op reads it, so that nothing may be folded into it.
    shared: bool = False
    # If it only gives another shape to a tensor: that tensor, and the shape that it has.
    view_of: tuple[Tensor, Sizes] | None = None
    # If it is a sum: of what, the shape of that, and along which axes.
    sum_of: tuple[Tensor, Sizes, tuple[int, ...]] | None = None
    # If it holds indices, as floats: the integers that it was cast from, and the size of the axis that they lie along.
    indices_of: tuple[Tensor, Size] | None = None
    # If it is a number that follows from the height and width: which.
    value_of: Free | None = None
    serial: int = field(default_factory=_serials.__next__)

    @property
    def scalar(self) -> float | None:
        """Its value, if it is a constant without axes."""
        return float(self.array) if self.array is not None and self.array.ndim == 0 else None

    def __add__(self, other: Tensor | float) -> Tensor:
        return node("Add", self, other)

    def __sub__(self, other: Tensor | float) -> Tensor:
        return node("Sub", self, other)

    def __mul__(self, other: Tensor | float) -> Tensor:
        return node("Mul", self, other)

    def __truediv__(self, other: Tensor | float) -> Tensor:
        return node("Div", self, other)


def floats(numbers: ArrayLike) -> Tensor:
    return Tensor(CONSTANT, array=np.asarray(numbers, np.float32))


def integers(numbers: ArrayLike) -> Tensor:
    return Tensor(CONSTANT, array=np.asarray(numbers, np.int64))


def node(op: str, *inputs: Tensor | float, position: int = 0, **attributes: Any) -> Tensor:
    operands = [each if isinstance(each, Tensor) else floats(each) for each in inputs]
    return Tensor(op, operands, attributes, position=position)


def cast(x: Tensor, to: int) -> Tensor:
    return node("Cast", x, to=to)


def reshape(x: Tensor, shape: Sequence[int]) -> Tensor:
    """As in ONNX, 0 copies a size and -1 infers one."""
    return node("Reshape", x, integers(shape))


def narrow(x: Tensor, axis: int, start: int, stop: int, step: int = 1) -> Tensor:
    return node("Slice", x, *(integers([number]) for number in (start, stop, axis, step)))


def zeros_like(x: Tensor) -> Tensor:
    """Without asking for its shape. Nothing is less than itself, not even a NaN."""
    return cast(node("Less", x, x), FLOAT)


def top_places(x: Tensor, k: int, axis: int) -> Tensor:
    """The places of the k largest, largest first. Where k is too much for one TopK, each takes what the last left."""
    if k <= _MAX_TOP_K:
        return node("TopK", x, integers([k]), position=1, axis=axis)
    # Minus infinity is to mark only what has been taken.
    left, parts = node("Max", x, float(np.finfo(np.float32).min)), []
    for taken in range(0, k, _MAX_TOP_K):
        parts.append(top_places(left, min(k - taken, _MAX_TOP_K), axis))
        left = node("ScatterElements", left, parts[-1], cast(parts[-1], FLOAT) - np.inf, axis=axis)
    return node("Concat", *parts, axis=axis)


def needed_for(results: Sequence[Tensor]) -> list[Tensor]:
    """The results and all that they are made from, each after its inputs."""
    found, pending = set(results), list(results)
    while pending:
        fresh = set(pending.pop().inputs) - found
        found |= fresh
        pending += fresh
    return sorted(found, key=lambda tensor: tensor.serial)
