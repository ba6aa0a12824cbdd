"""The ONNX for views, formulas, indexing and the matrix product."""

import math

import numpy as np

from caffec.export.onnx.batch import Linear, Size, Sizes, fixed
from caffec.export.onnx.elementwise import primitive
from caffec.export.onnx.folding import fold_into
from caffec.export.onnx.steps import Operand, Step, rule
from caffec.export.onnx.tensors import FLOAT, INT64, Tensor, cast, floats, integers, narrow, node
from caffec.ir import opset
from caffec.ir.formula import Formula

_GLOBAL_POOLS = {"ReduceMean": "GlobalAveragePool", "ReduceMax": "GlobalMaxPool"}
_LOWEST = int(np.iinfo(np.int64).min)


@rule(opset.Reshape)
def reshape(op: opset.Reshape, step: Step) -> list[Tensor]:
    x, before, after = step.whole(), step.operands[0].shape, step.shape
    if x.op == "Flatten" and x.inputs[0].op in _GLOBAL_POOLS.values() and after == (*before, 1, 1):
        return [x.inputs[0]]
    if len(after) == 2 and before[:1] == after[:1]:
        return [node("Flatten", x, axis=1)]
    if sum(isinstance(size, Linear) for size in after) == 1:
        after = tuple(-1 if isinstance(size, Linear) else size for size in after)
    return [node("Reshape", x, step.batch.sizes(after))]


@rule(opset.Transpose)
def transpose(op: opset.Transpose, step: Step) -> list[Tensor]:
    return [node("Transpose", step.whole(), perm=op.axes)]


@rule(opset.Slice)
def slice_(op: opset.Slice, step: Step) -> list[Tensor]:
    if isinstance(op.start, int) and isinstance(op.size, int):
        return [narrow(step.whole(), op.axis, op.start, op.start + op.size * op.step, op.step)]
    start = step.batch.sizes([op.start])
    stop = start + step.batch.sizes([op.size]) * integers(op.step)
    return [node("Slice", step.whole(), start, stop, integers([op.axis]), integers([op.step]))]


@rule(opset.Broadcast)
def broadcast(op: opset.Broadcast, step: Step) -> list[Operand]:
    source, every = step.operands[0], range(len(step.shape))
    stored = tuple(source.stored[op.axes.index(axis)] if axis in op.axes else 1 for axis in every)
    tensor = source.tensor
    if tensor.array is not None:
        # As PRelu's slope is usually written: (channels, 1, 1).
        leading = next((axis for axis in every if stored[axis] != 1), len(stored))
        tensor = floats(tensor.array.reshape(fixed(stored[leading:])))
    elif new_axes := [axis for axis in every if axis not in op.axes]:
        tensor = node("Unsqueeze", tensor, integers(new_axes))
    return [Operand(tensor, step.shape, stored)]


@rule(opset.Concat)
def concat(op: opset.Concat, step: Step) -> list[Tensor]:
    return [node("Concat", *(operand.whole(step.batch) for operand in step.operands), axis=op.axis)]


@rule(opset.Pad)
def pad(op: opset.Pad, step: Step) -> list[Tensor]:
    before, after = zip(*op.widths, strict=True)
    return [node("Pad", step.whole(), step.batch.sizes(before + after))]


def stored_shape(step: Step) -> Sizes:
    """What ONNX's broadcasting makes of the operands."""
    columns = zip(*(operand.stored for operand in step.operands), strict=True)
    return tuple(next((size for size in column if size != 1), 1) for column in columns)


def _evaluate(formula: Formula, step: Step) -> list[Operand]:
    shape, stored = step.operands[0].shape, stored_shape(step)
    tensors = [operand.tensor for operand in step.operands]
    if all(tensor.array is not None and tensor.array.ndim < len(shape) for tensor in tensors):
        tensors[0] = floats(np.reshape(np.asarray(tensors[0].array), fixed(step.operands[0].stored)))

    def apply(name: str, args: list[Tensor]) -> Tensor:
        x = step.operands[0]
        if len(args) == 2 and args[0] is x.tensor and x.stored == shape:
            if name == "div" and (mean := _mean(args[0], args[1], len(shape))):
                return mean
            channels = shape[1] if len(shape) > 1 else None
            if isinstance(channels, int) and (folded := fold_into(args[0], name, args[1], len(shape), channels)):
                return folded
        return primitive(name, args)

    results = formula.evaluate(tensors, [step.batch.number(number) for number in formula.constants], apply)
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
def map_(op: opset.Map, step: Step) -> list[Operand]:
    return _evaluate(op.formula, step)


@rule(opset.Reduce)
def reduce(op: opset.Reduce, step: Step) -> list[Tensor]:
    terms = [result.whole(step.batch) for result in _evaluate(op.formula, step)]
    if op.fold == "max":
        return [_reduced("ReduceMax", x, op.axes, len(step.shape)) for x in terms]
    totals = [node("ReduceSum", x, integers(op.axes), keepdims=0) for x in terms]
    sizes = [step.operands[0].shape[axis] for axis in op.axes]
    if all(isinstance(size, int) for size in sizes):
        for total in totals:
            total.terms = math.prod(fixed(sizes))
    return totals


def _places(indices: Tensor, size: Size, step: Step) -> Tensor:
    """The IR's float indices as ONNX's: truncated and clamped, with 0 for NaN."""
    if indices.array is not None and isinstance(size, int):
        return integers(np.nan_to_num(indices.array.astype(np.float64)).clip(0, size - 1))
    positive = node("Where", node("Greater", indices, 0), indices, 0)
    return cast(node("Min", positive, step.batch.number(size) - 1), INT64)


@rule(opset.Gather)
def gather(op: opset.Gather, step: Step) -> list[Tensor]:
    x, indices = step.operands
    size = x.shape[op.axis]
    if indices.stored == tuple(length if axis == op.axis else 1 for axis, length in enumerate(indices.shape)):
        tensor = indices.tensor
        flat = node("Reshape", tensor, integers([-1])) if tensor.array is None else floats(tensor.array.ravel())
        return [node("Gather", step.whole(), _places(flat, size, step), axis=op.axis)]
    return [node("GatherElements", step.whole(), _places(step.whole(1), size, step), axis=op.axis)]


@rule(opset.Scatter)
def scatter(op: opset.Scatter, step: Step) -> list[Tensor]:
    zeros = node("ConstantOfShape", step.batch.sizes(step.shape))
    places = _places(step.whole(1), op.size, step)
    return [node("ScatterElements", zeros, places, step.whole(), axis=op.axis, reduction="add")]


@rule(opset.TopK)
def top_k(op: opset.TopK, step: Step) -> list[Tensor]:
    # ONNX gives a tie to the lowest index and Caffe to the highest, so the axis is searched backwards.
    backwards = narrow(step.whole(), op.axis, -1, _LOWEST, -1)
    places = node("TopK", backwards, step.batch.sizes([op.k]), position=1, axis=op.axis)
    return [step.batch.number(step.operands[0].shape[op.axis]) - 1 - cast(places, FLOAT)]


@rule(opset.Matmul)
def matmul(op: opset.Matmul, step: Step) -> list[Tensor]:
    a, b = step.whole(0), step.whole(1)
    return [node("MatMul", a, b) if b.array is None else node("Gemm", a, floats(b.array.T), transB=1)]


@rule(opset.Softmax)
def softmax(op: opset.Softmax, step: Step) -> list[Tensor]:
    return [node("Softmax", step.whole(), axis=op.axis)]


@rule(opset.LRN)
def lrn(op: opset.LRN, step: Step) -> list[Tensor]:
    return [node("LRN", step.whole(), size=op.size, alpha=float(op.alpha), beta=float(op.beta), bias=float(op.k))]
