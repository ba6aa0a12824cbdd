"""The ONNX for views, formulas, indexing and the matrix product.

A value of any type is a float32 tensor, since OpenCV 4 has no other.
"""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from caffec.export.onnx.batch import Linear, Size, Sizes, fixed, reduce_axis
from caffec.export.onnx.elementwise import convert, primitive
from caffec.export.onnx.folding import fold_into
from caffec.export.onnx.image import Free, SizeIsFixed, is_free, only_value, samples
from caffec.export.onnx.rules import Operand, OpSite, rule
from caffec.export.onnx.tensors import FLOAT, INT64, Tensor, cast, floats, integers, narrow, node, top_places
from caffec.ir import opset
from caffec.ir.formula import Formula

_GLOBAL_POOLS = {"ReduceMean": "GlobalAveragePool", "ReduceMax": "GlobalMaxPool"}
# Up to here, float32 holds every integer.
_MAX_EXACT = 2**24
_END = int(np.iinfo(np.int32).max)


@rule(opset.Reshape, any_size=True)
def reshape(op: opset.Reshape, site: OpSite) -> list[Tensor]:
    x = site.operands[0]
    if len(x.shape) == 6 and x.stored[3::2] == (1, 1) and site.shape[:2] == x.stored[:2] and is_free(x.stored):
        # It repeats pixels. A Reshape would have to be told both of the new sizes.
        image, block = (*x.stored[:3], x.stored[4]), fixed(x.shape[3::2])
        if [samples(n).tolist() for n in site.shape[2:]] == (np.array([*map(samples, image[2:])]).T * block).T.tolist():
            settings: dict[str, Any] = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
            pixels = site.batch.reshape(x.tensor, x.stored, image)
            return [node("Resize", pixels, floats([]), floats([1, 1, *block]), mode="nearest", **settings)]
    return [site.batch.reshape(site.whole(), x.shape, site.shape)]


@rule(opset.Transpose, any_size=True)
def transpose(op: opset.Transpose, site: OpSite) -> list[Tensor]:
    return [node("Transpose", site.whole(), perm=(*op.axes, *range(len(op.axes), len(site.shape))))]


@rule(opset.Slice, any_size=True)
def slice_(op: opset.Slice, site: OpSite) -> list[Tensor]:
    if isinstance(op.start, int) and isinstance(op.size, int):
        return [narrow(site.whole(), op.axis, op.start, op.start + (op.size - 1) * op.step + 1, op.step)]
    length, size = site.operands[0].shape[op.axis], site.shape[op.axis]
    if isinstance(size, Free) and isinstance(op.start, int) and op.step == 1:
        margin = only_value(samples(length) - size.samples - op.start)
        if margin is not None:
            return [narrow(site.whole(), op.axis, op.start, -margin or _END)]
    if (
        isinstance(op.start, int)
        and isinstance(size, Linear)
        and replace(size, offset=size.offset + op.start) == length
    ):
        return [narrow(site.whole(), op.axis, op.start, _END)]
    start = site.batch.sizes([op.start])
    stop = start + site.batch.sizes([op.size]) * integers(op.step)
    return [node("Slice", site.whole(), start, stop, integers([op.axis]), integers([op.step]))]


@rule(opset.Broadcast, any_size=True)
def broadcast(op: opset.Broadcast, site: OpSite) -> list[Operand]:
    source, every = site.operands[0], range(len(site.shape))
    stored = tuple(source.stored[op.axes.index(axis)] if axis in op.axes else 1 for axis in every)
    # A constant goes without leading axes, as PRelu's slope is usually written: (channels, 1, 1).
    leading = next((axis for axis in every if stored[axis] != 1), len(stored))
    if (array := source.tensor.array) is not None:
        return [Operand(floats(array.reshape(fixed(stored[leading:]))), site.shape, stored)]
    return [Operand(site.batch.reshape(source.tensor, source.stored, stored), site.shape, stored)]


@rule(opset.Concat, any_size=True)
def concat(op: opset.Concat, site: OpSite) -> list[Tensor]:
    return [node("Concat", *(operand.whole(site.batch) for operand in site.operands), axis=op.axis)]


@rule(opset.Pad, any_size=True)
def pad(op: opset.Pad, site: OpSite) -> list[Tensor]:
    before, after = zip(*op.widths, *[(0, 0)] * (len(site.shape) - len(op.widths)), strict=True)
    return [node("Pad", site.whole(), site.batch.sizes(before + after))]


def stored_shape(site: OpSite) -> Sizes:
    """What ONNX's broadcasting makes of the operands."""
    columns = zip(*(operand.stored for operand in site.operands), strict=True)
    return tuple(next((size for size in column if size != 1), 1) for column in columns)


def _evaluate(formula: Formula, site: OpSite) -> list[Operand]:
    shape, stored = site.operands[0].shape, stored_shape(site)
    tensors = [operand.tensor for operand in site.operands]
    if all(tensor.array is not None and tensor.array.ndim < len(shape) for tensor in tensors):
        tensors[0] = floats(np.reshape(np.asarray(tensors[0].array), fixed(site.operands[0].stored)))

    def apply(name: str, args: list[Tensor]) -> Tensor:
        x = site.operands[0]
        if len(args) == 2 and args[0] is x.tensor and x.stored == shape:
            if name == "div" and (mean := _mean(args[0], args[1], shape, site)):
                return mean
            channels = shape[1] if len(shape) > 1 else None
            if isinstance(channels, int) and (folded := fold_into(args[0], name, args[1], len(shape), channels)):
                return folded
        return primitive(name, args)

    results = formula.evaluate(tensors, [site.batch.number(number) for number in formula.constants], apply)
    return [Operand(result, shape, stored) for result in results]


def _reduced(kind: str, x: Tensor, shape: Sizes, axes: tuple[int, ...], after: Sizes, site: OpSite) -> Tensor:
    """One axis at a time: OpenCV 4 is wrong about three at once, and crashes on all."""
    if axes == (2, 3) and len(shape) == 4 and kind in _GLOBAL_POOLS:
        x = node(_GLOBAL_POOLS[kind], x)
    else:
        for axis in reversed(axes):
            x = reduce_axis(kind, x, shape, axis)
    return site.batch.reshape(x, tuple(1 if axis in axes else size for axis, size in enumerate(shape)), after)


def _mean(total: Tensor, count: Tensor, after: Sizes, site: OpSite) -> Tensor | None:
    summed = (total.view_of[0] if total.view_of else total).sum_of
    if summed is None:
        return None
    x, shape, axes = summed
    sizes = [shape[axis] for axis in axes]
    if any(isinstance(size, Linear) for size in sizes):
        return None
    divisors = count.value_of.samples if count.value_of else count.scalar
    if not np.all(divisors == math.prod(map(samples, sizes))):
        return None
    return _reduced("ReduceMean", x, shape, axes, after, site)


@rule(opset.Cast, any_size=True)
def cast_(op: opset.Cast, site: OpSite) -> list[Operand]:
    return [replace(site.operands[0], tensor=convert(site.operands[0].tensor, op.dtype))]


@rule(opset.Map, any_size=True)
def map_(op: opset.Map, site: OpSite) -> list[Operand]:
    return _evaluate(op.formula, site)


@rule(opset.Reduce, any_size=True)
def reduce(op: opset.Reduce, site: OpSite) -> list[Tensor]:
    terms = [result.whole(site.batch) for result in _evaluate(op.formula, site)]
    shape, axes = site.operands[0].shape, op.axes
    if op.fold == "max":
        return [_reduced("ReduceMax", x, shape, axes, site.shape, site) for x in terms]
    totals = [_reduced("ReduceSum", x, shape, axes, site.shape, site) for x in terms]
    for total, x in zip(totals, terms, strict=True):
        if axes:
            (total.view_of[0] if total.view_of else total).sum_of = x, shape, axes
    return totals


def _places(indices: Tensor, size: Size, site: OpSite) -> Tensor:
    """Indices as ONNX's, clamped into range."""
    if indices.array is not None and isinstance(size, int):
        return integers(indices.array.astype(np.float64).clip(0, size - 1))
    if indices.indices_of and indices.indices_of[1] == size:
        return indices.indices_of[0]
    return cast(node("Min", node("Relu", indices), site.batch.number(_less_one(size))), INT64)


def _as_floats(places: Tensor, size: Size) -> Tensor:
    """A Gather along the same axis finds the integers again, which floats would round past 2**24."""
    result = cast(places, FLOAT)
    result.indices_of = places, size
    return result


def _less_one(size: Size) -> Size:
    return replace(size, offset=size.offset - 1) if isinstance(size, Linear) else fixed([size])[0] - 1


@rule(opset.Gather)
def gather(op: opset.Gather, site: OpSite) -> list[Tensor]:
    x, indices = site.operands
    size, count = x.shape[op.axis], indices.shape[op.axis]
    if indices.tensor.indices_of or indices.stored != tuple(
        count if axis == op.axis else 1 for axis in range(len(x.shape))
    ):
        return [node("GatherElements", site.whole(), _places(site.whole(1), size, site), axis=op.axis)]
    column = site.batch.reshape(indices.tensor, indices.stored, (count, 1))
    taken = node("Gather", site.whole(), _places(column, size, site), axis=op.axis)
    return [site.batch.reshape(taken, (*x.shape[: op.axis], count, 1, *x.shape[op.axis + 1 :]), site.shape)]


@rule(opset.Scatter)
def scatter(op: opset.Scatter, site: OpSite) -> list[Tensor]:
    # OpenCV 4 takes no more values along the axis than there are places for them.
    size, count = site.shape[op.axis], site.operands[0].shape[op.axis]
    room = max(size, count) if isinstance(size, int) and isinstance(count, int) else size
    shape = (*site.shape[: op.axis], room, *site.shape[op.axis + 1 :])
    zeros, places = site.batch.expand(floats(0), (1,) * len(shape), shape), _places(site.whole(1), size, site)
    sums = node("ScatterElements", zeros, places, site.whole(), axis=op.axis, reduction="add")
    return [sums if room == size else narrow(sums, op.axis, 0, op.size)]


@rule(opset.ArgMax, any_size=True)
def arg_max(op: opset.ArgMax, site: OpSite) -> list[Tensor]:
    places = node("ArgMax", site.whole(), axis=op.axis, select_last_index=int(op.last))
    return [_as_floats(places, site.operands[0].shape[op.axis])]


@rule(opset.TopK)
def top_k(op: opset.TopK, site: OpSite) -> list[Tensor]:
    # ONNX gives a tie to the lowest index and Caffe to the highest, so the axis is searched backwards.
    size = site.operands[0].shape[op.axis]
    is_long = isinstance(size, int) and size > _MAX_EXACT
    if isinstance(size, int) and not is_long:
        backwards = node("Gather", site.whole(), integers(np.arange(size)[::-1]), axis=op.axis)
    else:
        backwards = narrow(site.whole(), op.axis, -1, -_END, -1)
    if not isinstance(op.k, int):
        raise SizeIsFixed("ranks as many values as the batch has")
    places = top_places(backwards, op.k, op.axis)
    if is_long:
        return [_as_floats(site.batch.sizes([_less_one(size)]) - places, size)]
    return [site.batch.number(_less_one(size)) - cast(places, FLOAT)]


@rule(opset.Matmul, any_size=True)
def matmul(op: opset.Matmul, site: OpSite) -> list[Tensor]:
    a, b = site.whole(0), site.whole(1)
    return [node("MatMul", a, b) if b.array is None else node("Gemm", a, floats(b.array.T), transB=1)]


@rule(opset.Softmax, any_size=True)
def softmax(op: opset.Softmax, site: OpSite) -> list[Tensor]:
    return [node("Softmax", site.whole(), axis=op.axis)]


@rule(opset.LRN, any_size=True)
def lrn(op: opset.LRN, site: OpSite) -> list[Tensor]:
    return [node("LRN", site.whole(), size=op.size, alpha=float(op.alpha), beta=float(op.beta), bias=float(op.k))]
