"""The ONNX for views, formulas, indexing and the matrix product."""

import math

import numpy as np

from caffec.export.onnx.batch import Linear, Size, Sizes, fixed
from caffec.export.onnx.elementwise import primitive
from caffec.export.onnx.folding import fold_into
from caffec.export.onnx.rules import Operand, OpSite, rule
from caffec.export.onnx.tensors import FLOAT, INT64, Tensor, cast, floats, integers, narrow, node
from caffec.ir import opset
from caffec.ir.formula import Formula

_GLOBAL_POOLS = {"ReduceMean": "GlobalAveragePool", "ReduceMax": "GlobalMaxPool"}
_LOWEST = int(np.iinfo(np.int64).min)


@rule(opset.Reshape)
def reshape(op: opset.Reshape, site: OpSite) -> list[Tensor]:
    x, before, after = site.whole(), site.operands[0].shape, site.shape
    if x.op == "Flatten" and x.inputs[0].op in _GLOBAL_POOLS.values() and after == (*before, 1, 1):
        return [x.inputs[0]]
    if len(after) == 2 and before[:1] == after[:1]:
        return [node("Flatten", x, axis=1)]
    if sum(isinstance(size, Linear) for size in after) == 1:
        after = tuple(-1 if isinstance(size, Linear) else size for size in after)
    return [node("Reshape", x, site.batch.sizes(after))]


@rule(opset.Transpose)
def transpose(op: opset.Transpose, site: OpSite) -> list[Tensor]:
    return [node("Transpose", site.whole(), perm=op.axes)]


@rule(opset.Slice)
def slice_(op: opset.Slice, site: OpSite) -> list[Tensor]:
    if isinstance(op.start, int) and isinstance(op.size, int):
        return [narrow(site.whole(), op.axis, op.start, op.start + op.size * op.step, op.step)]
    start = site.batch.sizes([op.start])
    stop = start + site.batch.sizes([op.size]) * integers(op.step)
    return [node("Slice", site.whole(), start, stop, integers([op.axis]), integers([op.step]))]


@rule(opset.Broadcast)
def broadcast(op: opset.Broadcast, site: OpSite) -> list[Operand]:
    source, every = site.operands[0], range(len(site.shape))
    stored = tuple(source.stored[op.axes.index(axis)] if axis in op.axes else 1 for axis in every)
    tensor = source.tensor
    if tensor.array is not None:
        # As PRelu's slope is usually written: (channels, 1, 1).
        leading = next((axis for axis in every if stored[axis] != 1), len(stored))
        tensor = floats(tensor.array.reshape(fixed(stored[leading:])))
    elif new_axes := [axis for axis in every if axis not in op.axes]:
        tensor = node("Unsqueeze", tensor, integers(new_axes))
    return [Operand(tensor, site.shape, stored)]


@rule(opset.Concat)
def concat(op: opset.Concat, site: OpSite) -> list[Tensor]:
    return [node("Concat", *(operand.whole(site.batch) for operand in site.operands), axis=op.axis)]


@rule(opset.Pad)
def pad(op: opset.Pad, site: OpSite) -> list[Tensor]:
    before, after = zip(*op.widths, strict=True)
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
            if name == "div" and (mean := _mean(args[0], args[1], len(shape))):
                return mean
            channels = shape[1] if len(shape) > 1 else None
            if isinstance(channels, int) and (folded := fold_into(args[0], name, args[1], len(shape), channels)):
                return folded
        return primitive(name, args)

    results = formula.evaluate(tensors, [site.batch.number(number) for number in formula.constants], apply)
    return [Operand(result, shape, stored) for result in results]


def _reduced(kind: str, x: Tensor, axes: tuple[int, ...], result_rank: int) -> Tensor:
    if axes == (2, 3) and result_rank == 2:
        return node("Flatten", node(_GLOBAL_POOLS[kind], x), axis=1)
    return node(kind, x, axes=axes, keepdims=0)


def _mean(total: Tensor, count: Tensor, rank: int) -> Tensor | None:
    if total.op != "ReduceSum" or total.terms is None or count.scalar != total.terms:
        return None
    axes = tuple(np.asarray(total.inputs[1].array).tolist())
    return _reduced("ReduceMean", total.inputs[0], axes, rank)


@rule(opset.Map)
def map_(op: opset.Map, site: OpSite) -> list[Operand]:
    return _evaluate(op.formula, site)


@rule(opset.Reduce)
def reduce(op: opset.Reduce, site: OpSite) -> list[Tensor]:
    terms = [result.whole(site.batch) for result in _evaluate(op.formula, site)]
    if op.fold == "max":
        return [_reduced("ReduceMax", x, op.axes, len(site.shape)) for x in terms]
    totals = [node("ReduceSum", x, integers(op.axes), keepdims=0) for x in terms]
    sizes = [site.operands[0].shape[axis] for axis in op.axes]
    if all(isinstance(size, int) for size in sizes):
        for total in totals:
            total.terms = math.prod(fixed(sizes))
    return totals


def _places(indices: Tensor, size: Size, site: OpSite) -> Tensor:
    """The IR's float indices as ONNX's: truncated and clamped, with 0 for NaN."""
    if indices.array is not None and isinstance(size, int):
        return integers(np.nan_to_num(indices.array.astype(np.float64)).clip(0, size - 1))
    positive = node("Where", node("Greater", indices, 0), indices, 0)
    return cast(node("Min", positive, site.batch.number(size) - 1), INT64)


@rule(opset.Gather)
def gather(op: opset.Gather, site: OpSite) -> list[Tensor]:
    x, indices = site.operands
    size = x.shape[op.axis]
    if indices.stored == tuple(length if axis == op.axis else 1 for axis, length in enumerate(indices.shape)):
        tensor = indices.tensor
        flat = node("Reshape", tensor, integers([-1])) if tensor.array is None else floats(tensor.array.ravel())
        return [node("Gather", site.whole(), _places(flat, size, site), axis=op.axis)]
    return [node("GatherElements", site.whole(), _places(site.whole(1), size, site), axis=op.axis)]


@rule(opset.Scatter)
def scatter(op: opset.Scatter, site: OpSite) -> list[Tensor]:
    zeros = node("ConstantOfShape", site.batch.sizes(site.shape))
    places = _places(site.whole(1), op.size, site)
    return [node("ScatterElements", zeros, places, site.whole(), axis=op.axis, reduction="add")]


@rule(opset.TopK)
def top_k(op: opset.TopK, site: OpSite) -> list[Tensor]:
    # ONNX gives a tie to the lowest index and Caffe to the highest, so the axis is searched backwards.
    backwards = narrow(site.whole(), op.axis, -1, _LOWEST, -1)
    places = node("TopK", backwards, site.batch.sizes([op.k]), position=1, axis=op.axis)
    return [site.batch.number(site.operands[0].shape[op.axis]) - 1 - cast(places, FLOAT)]


@rule(opset.Matmul)
def matmul(op: opset.Matmul, site: OpSite) -> list[Tensor]:
    a, b = site.whole(0), site.whole(1)
    return [node("MatMul", a, b) if b.array is None else node("Gemm", a, floats(b.array.T), transB=1)]


@rule(opset.Softmax)
def softmax(op: opset.Softmax, site: OpSite) -> list[Tensor]:
    return [node("Softmax", site.whole(), axis=op.axis)]


@rule(opset.LRN)
def lrn(op: opset.LRN, site: OpSite) -> list[Tensor]:
    return [node("LRN", site.whole(), size=op.size, alpha=float(op.alpha), beta=float(op.beta), bias=float(op.k))]
