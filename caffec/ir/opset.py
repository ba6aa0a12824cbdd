"""The ops. Each is a frozen record of its settings, with the rules for its results' shapes and types.

Images are (batch, channel, *spatial) whatever their layout in memory. A plan may hold any settings, so `infer` derives
the results from the operands, and rejects whatever would take a kernel outside them.
"""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

from caffec.diagnostics import InternalError
from caffec.ir.formula import Formula
from caffec.ir.types import HALF_TYPES, INDEX_TYPES, INTEGER_RANGES, PRECISIONS, REAL_TYPES, Shape, computed_in
from caffec.ir.window import Window

# Every op by name, the engines' own included.
op_types: dict[str, type[Op]] = {}
_ANY_FLOAT = REAL_TYPES + HALF_TYPES


@dataclass(frozen=True)
class Op:
    name: ClassVar[str]
    # Whether it must run even if nothing reads its results, and however like another it is.
    effects: ClassVar[bool] = False
    # What its operands may be stored in.
    types: ClassVar[tuple[str, ...]] = REAL_TYPES

    def __init_subclass__(cls) -> None:
        cls.name = re.sub(r"(?<=[a-zA-Z])(?=[A-Z][a-z])", "_", cls.__name__).lower()
        op_types[cls.name] = cls

    def infer(self, shapes: list[Shape]) -> list[Shape]:
        """The shapes of the results. Layers check the user's settings first, so a misfit here is a bug."""
        raise InternalError(f"{self.name} is a kind of op, and not one itself")

    def infer_types(self, dtypes: list[str]) -> list[str]:
        """The types of the results; the last serves for any further ones. Most ops compute in one real type."""
        self.require(len(set(dtypes)) == 1 and dtypes[0] in self.types, dtypes)
        return dtypes[:1]

    def require(self, condition: bool, operands: Sequence[Shape | str]) -> None:
        if not condition:
            raise InternalError(f"{self} does not fit operands {operands}")


@dataclass(frozen=True)
class Packing(Op):
    """An engine's copy of one array of weights, in the form in which its kernels read them."""


def _replaced(shape: Shape, axis: int, size: int) -> Shape:
    return (*shape[:axis], size, *shape[axis + 1 :])


def _are_axes(axes: Sequence[int], shape: Shape) -> bool:
    """Whether they are axes of the shape, in rising order."""
    return list(axes) == [axis for axis in range(len(shape)) if axis in axes]


# Views: other ways to index the same memory. They need no kernel.


@dataclass(frozen=True)
class View(Op):
    def infer_types(self, dtypes: list[str]) -> list[str]:
        self.require(len(dtypes) == 1, dtypes)
        return dtypes


@dataclass(frozen=True)
class Reshape(View):
    shape: Shape

    def infer(self, shapes: list[Shape]) -> list[Shape]:
        self.require(math.prod(shapes[0]) == math.prod(self.shape), shapes)
        return [self.shape]


@dataclass(frozen=True)
class Transpose(View):
    axes: tuple[int, ...]

    def infer(self, shapes: list[Shape]) -> list[Shape]:
        self.require(sorted(self.axes) == list(range(len(shapes[0]))), shapes)
        return [tuple(shapes[0][axis] for axis in self.axes)]


@dataclass(frozen=True)
class Slice(View):
    axis: int
    start: int
    size: int
    step: int = 1

    def infer(self, shapes: list[Shape]) -> list[Shape]:
        last = self.start + (self.size - 1) * self.step
        self.require(self.start >= 0 and self.size >= 0 and self.step > 0, shapes)
        self.require(0 <= self.axis < len(shapes[0]) and last < shapes[0][self.axis], shapes)
        return [_replaced(shapes[0], self.axis, self.size)]


@dataclass(frozen=True)
class Broadcast(View):
    """Repeats the input, whose axes become `axes` of the result, along all other axes."""

    shape: Shape
    axes: tuple[int, ...]

    def infer(self, shapes: list[Shape]) -> list[Shape]:
        self.require(_are_axes(self.axes, self.shape), shapes)
        self.require(tuple(self.shape[axis] for axis in self.axes) == shapes[0], shapes)
        return [self.shape]


@dataclass(frozen=True)
class Concat(Op):
    """It needs no kernel either: the layout pass has each input written into its part of the result."""

    axis: int

    def infer(self, shapes: list[Shape]) -> list[Shape]:
        self.require(0 <= self.axis < len(shapes[0]), shapes)
        self.require(len({_replaced(shape, self.axis, 0) for shape in shapes}) == 1, shapes)
        return [_replaced(shapes[0], self.axis, sum(shape[self.axis] for shape in shapes))]

    def infer_types(self, dtypes: list[str]) -> list[str]:
        self.require(len(set(dtypes)) == 1, dtypes)
        return dtypes[:1]


# Generic ops.


@dataclass(frozen=True)
class Cast(Op):
    """Each element in another type; in its own, a copy.

    To a floating-point type it is rounded once, to the nearest with ties to even, and overflows to an infinity. To an
    integer type it is truncated and saturates, with 0 for NaN.
    """

    dtype: str

    def infer(self, shapes: list[Shape]) -> list[Shape]:
        return shapes

    def infer_types(self, dtypes: list[str]) -> list[str]:
        self.require(len(dtypes) == 1 and {*dtypes, self.dtype} <= {*PRECISIONS, *INTEGER_RANGES}, dtypes)
        return [self.dtype]


@dataclass(frozen=True)
class RowMajorCast(Cast):
    """A Cast whose result lies in row-major order, whatever the order of its operand."""


@dataclass(frozen=True)
class Map(Op):
    """A formula applied at each position of inputs of one shape."""

    formula: Formula

    def infer(self, shapes: list[Shape]) -> list[Shape]:
        self.require(shapes.count(shapes[0]) == len(shapes), shapes)
        return [shapes[0]] * len(self.formula.results)


@dataclass(frozen=True)
class CastingMap(Map):
    """A Map in float32 that casts its operands as it loads them, and its results to `dtypes` as it stores them."""

    dtypes: tuple[str, ...]

    def infer_types(self, dtypes: list[str]) -> list[str]:
        self.require({*dtypes, *self.dtypes} <= {"float32", "uint8", *HALF_TYPES}, dtypes)
        self.require(len(self.dtypes) == len(self.formula.results), dtypes)
        return list(self.dtypes)


@dataclass(frozen=True)
class AccumulatingMap(Map):
    """A Map of images, whose last so many results are `accumulators`, carried from each pixel to the next.

    They start from 0 in each block of `BLOCK` pixels, and come out for each block, as (block, channel, 1, 1). The
    formula's last operands are their values so far, and then the pixel's place in its block, counted from 1.
    """

    BLOCK: ClassVar[int] = 144
    accumulators: int

    def infer(self, shapes: list[Shape]) -> list[Shape]:
        stored = super().infer(shapes)[: -self.accumulators]
        self.require(len(shapes[0]) == 4 and self.accumulators > 0 and bool(stored), shapes)
        images, channels, height, width = shapes[0]
        return stored + [(math.ceil(images * height * width / self.BLOCK), channels, 1, 1)] * self.accumulators


@dataclass(frozen=True)
class Reduce(Op):
    """Each result of a formula, folded by "sum" or "max" over `axes`, which disappear."""

    formula: Formula
    fold: str
    axes: tuple[int, ...]

    def infer(self, shapes: list[Shape]) -> list[Shape]:
        self.require(shapes.count(shapes[0]) == len(shapes) and self.fold in ("sum", "max"), shapes)
        self.require(bool(self.axes) and _are_axes(self.axes, shapes[0]), shapes)
        kept = tuple(size for axis, size in enumerate(shapes[0]) if axis not in self.axes)
        return [kept] * len(self.formula.results)

    def infer_types(self, dtypes: list[str]) -> list[str]:
        return super().infer_types(list(map(computed_in, dtypes)))


@dataclass(frozen=True)
class Moments(Op):
    """The mean over `axes` of a formula's one result, and the sum of its squared distances from that mean."""

    formula: Formula
    axes: tuple[int, ...]

    def infer(self, shapes: list[Shape]) -> list[Shape]:
        self.require(len(self.formula.results) == 1, shapes)
        return Reduce(self.formula, "sum", self.axes).infer(shapes) * 2

    def infer_types(self, dtypes: list[str]) -> list[str]:
        return super().infer_types(list(map(computed_in, dtypes)))


@dataclass(frozen=True)
class Gather(Op):
    """(x, indices): NumPy's take_along_axis, for an x of any type. Indices are clamped into range."""

    axis: int

    def infer(self, shapes: list[Shape]) -> list[Shape]:
        x, indices = shapes
        self.require(len(x) == len(indices) and 0 <= self.axis < len(x), shapes)
        self.require(_replaced(x, self.axis, 0) == _replaced(indices, self.axis, 0), shapes)
        return [indices]

    def infer_types(self, dtypes: list[str]) -> list[str]:
        self.require(len(dtypes) == 2 and dtypes[1] in INDEX_TYPES, dtypes)
        return dtypes[:1]


@dataclass(frozen=True)
class Scatter(Op):
    """(values, indices): the adjoint of Gather. Adds the values, in order, into zeros with `size` along the axis."""

    axis: int
    size: int

    def infer(self, shapes: list[Shape]) -> list[Shape]:
        self.require(shapes[0] == shapes[1] and 0 <= self.axis < len(shapes[0]), shapes)
        return [_replaced(shapes[0], self.axis, self.size)]

    def infer_types(self, dtypes: list[str]) -> list[str]:
        self.require(len(dtypes) == 2 and dtypes[0] in REAL_TYPES and dtypes[1] in INDEX_TYPES, dtypes)
        return dtypes[:1]


@dataclass(frozen=True)
class Ranking(Op):
    """The int32 indices of the largest elements along an axis. NaN is larger than any number, and equal to NaN."""

    axis: int

    def _infer_for(self, count: int, shapes: list[Shape]) -> list[Shape]:
        self.require(len(shapes) == 1 and 0 <= self.axis < len(shapes[0]), shapes)
        self.require(0 < count <= shapes[0][self.axis], shapes)
        return [_replaced(shapes[0], self.axis, count)]

    def infer_types(self, dtypes: list[str]) -> list[str]:
        super().infer_types(dtypes)
        return ["int32"]


@dataclass(frozen=True)
class ArgMax(Ranking):
    """The index of the largest; of several, the `last` or else the first. The axis stays, with 1 for its size."""

    last: bool

    def infer(self, shapes: list[Shape]) -> list[Shape]:
        return self._infer_for(1, shapes)


@dataclass(frozen=True)
class TopK(Ranking):
    """The indices of the k largest, largest first. Ties go to the highest index."""

    k: int

    def infer(self, shapes: list[Shape]) -> list[Shape]:
        return self._infer_for(self.k, shapes)


@dataclass(frozen=True)
class Uniform(Op):
    """(key): numbers in [0, 1) hashed from the key, the salt and the row-major index; see `ir.random`."""

    shape: Shape
    salt: int
    dtype: str = "float32"

    def infer(self, shapes: list[Shape]) -> list[Shape]:
        self.require(shapes == [(2,)] and 0 <= self.salt < 2**32, shapes)
        return [self.shape]

    def infer_types(self, dtypes: list[str]) -> list[str]:
        self.require(dtypes == ["uint32"] and self.dtype in REAL_TYPES, dtypes)
        return [self.dtype]


# Coarse ops, which tuned kernels and libraries need whole.


@dataclass(frozen=True)
class Matmul(Op):
    """Of 16-bit floats, the result is float32."""

    types = _ANY_FLOAT

    def infer_types(self, dtypes: list[str]) -> list[str]:
        return [computed_in(*super().infer_types(dtypes))]

    def infer(self, shapes: list[Shape]) -> list[Shape]:
        a, b = shapes
        self.require(len(a) == len(b) == 2 and a[1] == b[0], shapes)
        return [(a[0], b[1])]


def _is_convolution(window: Window, groups: int, x: Shape, w: Shape) -> bool:
    is_grouped = groups > 0 and x[1] == w[1] * groups and w[0] % groups == 0
    return is_grouped and window.is_valid(len(x) - 2) and w[2:] == window.kernel


@dataclass(frozen=True)
class Conv(Op):
    """(x, w): cross-correlation, with w of shape (outputs, channels / groups, *kernel)."""

    types = _ANY_FLOAT
    window: Window
    groups: int
    # Whether an engine may use Winograd's algorithm or an FFT, which mix the rounding errors and NaNs of a whole tile.
    winograd: bool = False

    def infer(self, shapes: list[Shape]) -> list[Shape]:
        x, w = shapes
        self.require(_is_convolution(self.window, self.groups, x, w), shapes)
        return [(x[0], w[0], *self.window.convolved(x[2:]))]


@dataclass(frozen=True)
class BiasedConv(Conv):
    """(x, w, bias), and perhaps a residual of the result's shape: Conv plus those, and then perhaps a ReLU.

    As in cuDNN, that ReLU may turn a NaN into 0.
    """

    relu: bool = False

    def infer(self, shapes: list[Shape]) -> list[Shape]:
        results = super().infer(shapes[:2])
        self.require(shapes[2:3] == [shapes[1][:1]] and shapes[3:] in ([], results), shapes)
        return results


@dataclass(frozen=True)
class ConvDataGrad(Op):
    """(dy, w): the gradient of Conv for an x of spatial `size`. Also the forward pass of deconvolution."""

    types = _ANY_FLOAT
    window: Window
    groups: int
    size: Shape
    winograd: bool = False

    def infer(self, shapes: list[Shape]) -> list[Shape]:
        dy, w = shapes
        x = (dy[0], w[1] * self.groups, *self.size)
        self.require(_is_convolution(self.window, self.groups, x, w), shapes)
        self.require(dy[1] == w[0] and dy[2:] == self.window.convolved(self.size), shapes)
        return [x]


@dataclass(frozen=True)
class ConvWeightGrad(Op):
    """(x, dy): the gradient of Conv for w."""

    types = _ANY_FLOAT
    window: Window
    groups: int
    winograd: bool = False

    def infer(self, shapes: list[Shape]) -> list[Shape]:
        x, dy = shapes
        w = (dy[1], x[1] // max(self.groups, 1), *self.window.kernel)
        self.require(_is_convolution(self.window, self.groups, x, w), shapes)
        self.require(x[0] == dy[0] and dy[2:] == self.window.convolved(x[2:]), shapes)
        return [w]


Convolution = Conv | ConvDataGrad | ConvWeightGrad

# Caffe's max pooling starts from -FLT_MAX and takes what is greater, so it passes over a NaN.
MAX_POOL_FLOOR = -3.4028234663852886e38


@dataclass(frozen=True)
class Pool(Op):
    """Pooling of 2-D images, or its gradient; `size` is the spatial size of the result."""

    types = _ANY_FLOAT
    operands: ClassVar[int] = 1
    window: Window
    size: Shape

    def infer(self, shapes: list[Shape]) -> list[Shape]:
        window = self.window
        self.require(len(shapes) == self.operands and len(shapes[0]) == 4 and len(set(shapes)) == 1, shapes)
        self.require({len(each) for each in (self.size, window.kernel, window.stride, window.pad)} == {2}, shapes)
        self.require(all(n > 0 for n in window.kernel + window.stride) and all(n >= 0 for n in window.pad), shapes)
        self.require(window.dilation == (1, 1), shapes)
        return [(*shapes[0][:2], *self.size)]


@dataclass(frozen=True)
class MaxPool(Pool):
    """The first maximum in row order, or MAX_POOL_FLOOR; if `indexed`, also its int32 place h * width + w in the plane.

    Padding is ignored. A window with no pixel in it gives 0 at place -1.
    """

    indexed: bool = True

    def infer(self, shapes: list[Shape]) -> list[Shape]:
        return super().infer(shapes) * (2 if self.indexed else 1)

    def infer_types(self, dtypes: list[str]) -> list[str]:
        return super().infer_types(dtypes) + ["int32"] * self.indexed


@dataclass(frozen=True)
class MaxPoolGrad(Pool):
    """(dy, places): adds each dy at its place, which is -1 or lies in its window."""

    operands: ClassVar[int] = 2

    def infer_types(self, dtypes: list[str]) -> list[str]:
        self.require(dtypes[1:] == ["int32"], dtypes)
        return super().infer_types(dtypes[:1])


@dataclass(frozen=True)
class AvePool(Pool):
    """Divides by the area of the window clipped to the padded image. A window outside it gives 0."""


@dataclass(frozen=True)
class AvePoolGrad(Pool):
    """(dy)."""


@dataclass(frozen=True)
class HostCall(Op):
    """Python runs here: a host layer's forward pass, given its bottoms, or else its backward pass.

    That is given the gradients of the tops and then the blobs named in `rereads`, and gives the gradients that are
    wanted and then the bottoms named in `edits`. The last result is the scalar 1: whatever must wait until the call
    has succeeded depends on it.
    """

    effects = True

    layer: int
    backward: bool
    shapes: tuple[Shape, ...]
    dtype: str
    rereads: tuple[str, ...] = ()
    edits: tuple[str, ...] = ()

    def infer(self, shapes: list[Shape]) -> list[Shape]:
        return [*self.shapes, ()]

    def infer_types(self, dtypes: list[str]) -> list[str]:
        self.require(self.dtype in REAL_TYPES and set(dtypes) <= {self.dtype}, dtypes)
        return [self.dtype]


# Ops between ranks, on vectors. Every rank starts the same buckets in the same order.


@dataclass(frozen=True)
class StartSum(Op):
    """(x): begins to sum x over all ranks. Only the AwaitSum of the same bucket may read the result."""

    bucket: int

    def infer(self, shapes: list[Shape]) -> list[Shape]:
        self.require(len(shapes) == len(shapes[0]) == 1, shapes)
        return shapes


@dataclass(frozen=True)
class AwaitSum(Op):
    """(pending, x): the finished sum, in the memory of `pending`. It reads x so that x lives until it is sent."""

    bucket: int

    def infer(self, shapes: list[Shape]) -> list[Shape]:
        self.require(len(shapes) == 2 and shapes[0] == shapes[1], shapes)
        return [shapes[0]]


# Composite ops. An engine without a kernel for one gets its decomposition into the ops above.


@dataclass(frozen=True)
class Pad(Op):
    """`fill` before and after each axis."""

    widths: tuple[tuple[int, int], ...]
    fill: int = 0

    def infer_types(self, dtypes: list[str]) -> list[str]:
        return dtypes

    def infer(self, shapes: list[Shape]) -> list[Shape]:
        self.require(len(shapes) == 1, shapes)
        return [tuple(size + sum(width) for size, width in zip(shapes[0], self.widths, strict=True))]


@dataclass(frozen=True)
class QuantisedConv(Op):
    """(x, w, factors): Conv of a uint8 x by `round_weights(w, factors)`, which lie within 127. Sums are exact."""

    window: Window
    groups: int

    def infer(self, shapes: list[Shape]) -> list[Shape]:
        self.require(len(shapes) == 3 and shapes[2] == shapes[1][:1], shapes)
        return Conv(self.window, self.groups).infer(shapes[:2])

    def infer_types(self, dtypes: list[str]) -> list[str]:
        self.require(dtypes[0] == "uint8", dtypes)
        return super().infer_types(dtypes[1:])


@dataclass(frozen=True)
class QuantisedMaxPool(Pool):
    """MaxPool of a uint8 image."""

    def infer_types(self, dtypes: list[str]) -> list[str]:
        self.require(dtypes == ["uint8"], dtypes)
        return dtypes


@dataclass(frozen=True)
class Softmax(Op):
    axis: int

    def infer(self, shapes: list[Shape]) -> list[Shape]:
        self.require(len(shapes) == 1 and 0 <= self.axis < len(shapes[0]), shapes)
        return shapes


@dataclass(frozen=True)
class ChannelShuffle(Op):
    """Takes the channels of an image from each of so many groups in turn."""

    groups: int

    def infer(self, shapes: list[Shape]) -> list[Shape]:
        self.require(len(shapes) == 1 and len(shapes[0]) == 4, shapes)
        self.require(self.groups > 0 and shapes[0][1] % self.groups == 0, shapes)
        return shapes


@dataclass(frozen=True)
class ChannelWindow(Op):
    operands: ClassVar[int] = 1
    size: int
    alpha: float
    beta: float
    k: float

    def infer(self, shapes: list[Shape]) -> list[Shape]:
        self.require(shapes == shapes[:1] * self.operands and len(shapes[0]) >= 2, shapes)
        self.require(self.size > 0 and self.size % 2 == 1, shapes)
        return [shapes[0]]


@dataclass(frozen=True)
class LRN(ChannelWindow):
    """x / (k + alpha / size * the sum of x squared over `size` neighbouring channels) ** beta."""


@dataclass(frozen=True)
class LRNGrad(ChannelWindow):
    """(x, dy)."""

    operands: ClassVar[int] = 2
