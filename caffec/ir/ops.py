"""The functions in which layers and solvers are written. Each adds nodes to its operands' graph.

Axes count from 0. Nothing broadcasts by itself except a scalar: say where an operand lies with `broadcast`.
"""

import itertools
from collections.abc import Iterable, Sequence

import numpy as np

from caffec.ir import opset
from caffec.ir.formula import IDENTITY
from caffec.ir.graph import Operand, Value
from caffec.ir.types import INDEX_TYPES, Shape
from caffec.ir.vision import Bins as Bins
from caffec.ir.vision import batched_matmul as batched_matmul
from caffec.ir.vision import nms as nms
from caffec.ir.vision import position_sensitive_pool as position_sensitive_pool
from caffec.ir.vision import position_sensitive_pool_grad as position_sensitive_pool_grad
from caffec.ir.vision import region_align as region_align
from caffec.ir.vision import region_align_grad as region_align_grad
from caffec.ir.vision import region_max_pool as region_max_pool
from caffec.ir.vision import region_max_pool_grad as region_max_pool_grad
from caffec.ir.vision import resize as resize
from caffec.ir.vision import resize_grad as resize_grad
from caffec.ir.window import Window


def emit(op: opset.Op, *inputs: Value) -> Value:
    """The first output of any op."""
    return inputs[0].graph.add(op, *inputs)[0]


def _apply(primitive: str, *operands: Operand) -> Value:
    graph = next(operand.graph for operand in operands if isinstance(operand, Value))
    return graph.apply(primitive, *operands)


def cast(x: Value, dtype: str) -> Value:
    return x.graph.cast(x, dtype)


def exp(x: Value) -> Value:
    return _apply("exp", x)


def log(x: Value) -> Value:
    return _apply("log", x)


def sqrt(x: Value) -> Value:
    return _apply("sqrt", x)


def tanh(x: Value) -> Value:
    return _apply("tanh", x)


def floor(x: Value) -> Value:
    return _apply("floor", x)


def trunc(x: Value) -> Value:
    return _apply("trunc", x)


def sigmoid(x: Value) -> Value:
    return 1 / (1 + exp(-x))


def sign(x: Value) -> Value:
    return (x > 0) - (x < 0)


def power(x: Operand, exponent: Operand) -> Value:
    """C's pow, by cheaper means for the exponents that nets use."""
    if isinstance(x, Value) and not isinstance(exponent, Value):
        if exponent == 1:
            return x
        if exponent == 2:
            return x * x
        if exponent == 0.5:
            return sqrt(x)
        if exponent == 0.75:
            root = sqrt(x)
            return root * sqrt(root)
        if exponent in (-0.5, -0.75, -1, -2):
            return 1 / power(x, -exponent)
    return _apply("pow", x, exponent)


def maximum(a: Operand, b: Operand) -> Value:
    """A NaN in `a` is passed on."""
    return _apply("max", a, b)


def minimum(a: Operand, b: Operand) -> Value:
    """A NaN in `a` is passed on."""
    return _apply("min", a, b)


def equal(a: Operand, b: Operand) -> Value:
    return _apply("eq", a, b)


def not_equal(a: Operand, b: Operand) -> Value:
    return _apply("ne", a, b)


def where(condition: Value, a: Operand, b: Operand) -> Value:
    return _apply("where", condition, a, b)


def add_all(values: Iterable[Value]) -> Value:
    total, *rest = values
    for value in rest:
        total = total + value
    return total


def _reduce(fold: str, x: Value, axes: Iterable[int] | None) -> Value:
    folded = tuple(range(x.rank)) if axes is None else tuple(sorted(axes))
    return emit(opset.Reduce(IDENTITY, fold, folded), x) if folded else x


def sum(x: Value, axes: Iterable[int] | None = None) -> Value:
    """The sum over `axes`, by default all. They disappear."""
    return _reduce("sum", x, axes)


def max(x: Value, axes: Iterable[int] | None = None) -> Value:
    return _reduce("max", x, axes)


def other_axes(x: Value, axes: Iterable[int]) -> tuple[int, ...]:
    return tuple(sorted(set(range(x.rank)) - set(axes)))


def broadcast(x: Value, shape: Shape, axes: Iterable[int] = ()) -> Value:
    """`x` laid along `axes` of `shape`, and repeated along the others."""
    axes = tuple(axes)
    return x if len(axes) == len(shape) and x.shape == shape else emit(opset.Broadcast(shape, axes), x)


def unbroadcast(x: Value, axes: Iterable[int]) -> Value:
    """The adjoint of `broadcast`: the sum over all axes but these."""
    return sum(x, other_axes(x, axes))


def full_like(x: Value, number: float, shape: Shape | None = None) -> Value:
    return broadcast(x.graph.constant(number), x.shape if shape is None else shape)


def iota_like(x: Value, axis: int) -> Value:
    """Each position's index along `axis`."""
    if layer := x.graph.role.layer:
        layer.check_table(x.shape[axis])
    return broadcast(x.graph.constant(np.arange(x.shape[axis])), x.shape, [axis])


def reshape(x: Value, shape: Sequence[int]) -> Value:
    return x if tuple(shape) == x.shape else emit(opset.Reshape(tuple(shape)), x)


def transpose(x: Value, axes: Sequence[int] = (1, 0)) -> Value:
    return x if list(axes) == sorted(axes) else emit(opset.Transpose(tuple(axes)), x)


def narrow(x: Value, axis: int, start: int, size: int, step: int = 1) -> Value:
    return emit(opset.Slice(axis, start, size, step), x)


def split(x: Value, axis: int, sizes: Sequence[int]) -> list[Value]:
    starts = itertools.accumulate(sizes, initial=0)
    return [narrow(x, axis, start, size) for start, size in zip(starts, sizes, strict=False)]


def concat(values: Sequence[Value], axis: int) -> Value:
    return values[0] if len(values) == 1 else emit(opset.Concat(axis), *values)


def pad(x: Value, widths: Sequence[tuple[int, int]], fill: int = 0) -> Value:
    """`fill` before and after each of the last `len(widths)` axes."""
    if not any(before or after for before, after in widths):
        return x
    return emit(opset.Pad(((0, 0),) * (x.rank - len(widths)) + tuple(widths), fill), x)


def as_indices(x: Value) -> Value:
    """`x` as integers. Where this layer made `x` from integers, they are those, so nothing is lost past 2**24."""
    if x.dtype in INDEX_TYPES:
        return x
    node = x.producer
    # Another layer's nodes may be in another program, so what a layer expands to must not depend on them.
    if node and node.role.layer is x.graph.role.layer:
        if isinstance(node.op, opset.View):
            return emit(node.op, as_indices(node.inputs[0]))
        if isinstance(node.op, opset.Cast) and x.dtype == x.graph.dtype and node.inputs[0].dtype in INDEX_TYPES:
            return node.inputs[0]
    return cast(x, "int32")


def gather(x: Value, indices: Value, axis: int) -> Value:
    """NumPy's take_along_axis. Indices of any type are truncated and clamped into range, with 0 for NaN."""
    return emit(opset.Gather(axis), x, as_indices(indices))


def scatter(values: Value, indices: Value, axis: int, size: int) -> Value:
    return emit(opset.Scatter(axis, size), values, as_indices(indices))


def arg_max(x: Value, axis: int, last: bool = False) -> Value:
    """The index of the first largest element, or the `last`, in the type of `x`. The axis stays."""
    return cast(emit(opset.ArgMax(axis, last), x), x.dtype)


def top_k(x: Value, axis: int, k: int) -> Value:
    """The indices of the k largest, in the type of `x`. Ties go to the highest index."""
    return arg_max(x, axis, last=True) if k == 1 else cast(emit(opset.TopK(axis, k), x), x.dtype)


def matmul(a: Value, b: Value) -> Value:
    return emit(opset.Matmul(), a, b)


def softmax(x: Value, axis: int) -> Value:
    return emit(opset.Softmax(axis), x)


def conv(x: Value, w: Value, window: Window, groups: int = 1, winograd: bool = False) -> Value:
    return emit(opset.Conv(window, groups, winograd), x, w)


def round_weights(w: Value, factors: Value) -> Value:
    """The whole numbers nearest to the filters, each times its factor."""
    return floor(w * broadcast(factors, w.shape, [0]) + 0.5)


def conv_data_grad(dy: Value, w: Value, window: Window, groups: int, size: Shape, winograd: bool = False) -> Value:
    return emit(opset.ConvDataGrad(window, groups, size, winograd), dy, w)


def conv_weight_grad(x: Value, dy: Value, window: Window, groups: int = 1, winograd: bool = False) -> Value:
    return emit(opset.ConvWeightGrad(window, groups, winograd), x, dy)


def max_pool(x: Value, window: Window, size: Shape) -> tuple[Value, Value]:
    maxima, places = x.graph.add(opset.MaxPool(window, size), x)
    return maxima, cast(places, x.dtype)


def max_pool_grad(dy: Value, places: Value, window: Window, size: Shape) -> Value:
    return emit(opset.MaxPoolGrad(window, size), dy, cast(as_indices(places), "int32"))


def ave_pool(x: Value, window: Window, size: Shape) -> Value:
    return emit(opset.AvePool(window, size), x)


def ave_pool_grad(dy: Value, window: Window, size: Shape) -> Value:
    return emit(opset.AvePoolGrad(window, size), dy)
