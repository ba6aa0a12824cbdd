"""Map and Reduce: a formula in CUDA C, inside loops over any strides."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from caffec.backends.cuda.context import Call, Context
from caffec.backends.cuda.kernels.engines import caffe
from caffec.backends.cuda.kernels.loops import along, count_lanes, find_loops, in_vectors
from caffec.backends.cuda.kernels.reduction import Reduction
from caffec.backends.cuda.source import Launch, Source
from caffec.backends.cuda.tensor import Tensor
from caffec.ir import opset
from caffec.ir.formula import IDENTITY, Formula, Term
from caffec.ir.graph import Node
from caffec.ir.types import PRECISIONS

# {f} is the suffix of the float32 functions.
_PRIMITIVES = {
    "neg": "-{0}",
    "abs": "fabs{f}({0})",
    **{name: name + "{f}({0})" for name in ("exp", "log", "sqrt", "tanh", "floor", "trunc")},
    "add": "{0} + {1}",
    "sub": "{0} - {1}",
    "mul": "{0} * {1}",
    "div": "{0} / {1}",
    "pow": "pow{f}({0}, {1})",
    "max": "{0} < {1} ? {1} : {0}",
    "min": "{1} < {0} ? {1} : {0}",
    "lt": "{0} < {1}",
    "le": "{0} <= {1}",
    "eq": "{0} == {1}",
    "ne": "{0} != {1}",
    "where": "{0} != 0 ? {1} : {2}",
}

_ZERO = Formula((Term("constant", (0,)),), (0,), (0.0,))


class BoundMap(NamedTuple):
    formula: Formula
    inputs: Sequence[Tensor]
    outputs: Sequence[Tensor]

    def emit(self, source: Source, place: Sequence[str]) -> None:
        """For one position, within another kernel."""
        operands = [f"then_x{number}" for number in range(len(self.inputs))]
        for name, tensor in zip(operands, self.inputs, strict=True):
            source.emit(f"const T {name} = {source.element(name + '_in', tensor, place)};")
        for number, result in enumerate(_evaluate(source, self.formula, operands, "then_")):
            source.emit(f"{source.element(f'then_out{number}', self.outputs[number], place)} = {result};")


def _read(source: Source, inputs: Sequence[Tensor], place: Sequence[str], lanes: int) -> list[str]:
    """Load a vector of each input, or one element of an input that is the same in every lane."""
    operands = []
    for number, tensor in enumerate(inputs):
        moving = [coordinate if stride else None for coordinate, stride in zip(place, tensor.strides, strict=True)]
        element = source.element(f"in{number}", tensor, moving)
        if tensor.strides[-1]:
            source.emit(f"T x{number}[{lanes}];", f"load(x{number}, &{element});")
            operands.append(f"x{number}[lane]")
        else:
            source.emit(f"const T x{number} = {element};")
            operands.append(f"x{number}")
    return operands


def _evaluate(source: Source, formula: Formula, operands: Sequence[str], stem: str = "") -> list[str]:
    """Compute the formula, and name its results. Two formulas in one kernel need different stems."""
    names = (f"{stem}t{number}" for number in itertools.count())
    suffix = "f" if source.dtype == "float32" else ""

    def apply(primitive: str, arguments: list[str]) -> str:
        name = next(names)
        source.emit(f"const T {name} = {_PRIMITIVES[primitive].format(*arguments, f=suffix)};")
        return name

    constants = [source.real(f"{stem}c{number}", constant) for number, constant in enumerate(formula.constants)]
    return formula.evaluate(operands, constants, apply)


def _open_lanes(source: Source, formula: Formula, operands: Sequence[str], lanes: int) -> list[str]:
    source.emit("#pragma unroll", f"for (int lane = 0; lane < {lanes}; ++lane) {{")
    return _evaluate(source, formula, operands)


def map_launch(formula: Formula, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> Launch:
    accesses, tensors = (inputs, outputs), [*inputs, *outputs]
    loops = find_loops(range(len(outputs[0].shape)), outputs[0], tensors)
    tensors = [along(loops, tensor) for tensor in tensors]
    lanes = count_lanes(tensors)
    tensors = [in_vectors(tensor, lanes) for tensor in tensors]
    inputs, outputs = tensors[: len(inputs)], tensors[len(inputs) :]

    source = Source("map", outputs[0].dtype)
    place = source.thread_per_position(outputs[0].shape)
    # An output may lie over an input, so all loads come before any store.
    operands = _read(source, inputs, place, lanes)
    source.emit(*(f"T y{number}[{lanes}];" for number in range(len(outputs))))
    results = _open_lanes(source, formula, operands, lanes)
    source.emit(*(f"y{number}[lane] = {result};" for number, result in enumerate(results)))
    source.close()
    for number, output in enumerate(outputs):
        source.emit(f"store(&{source.element(f'out{number}', output, place)}, y{number});")
    return source.launch().accessing(*accesses)


def _is_real(node: Node) -> bool:
    return all(value.dtype in PRECISIONS for value in (*node.inputs, *node.outputs))


def zeros(out: Tensor) -> Launch:
    return map_launch(_ZERO, [], [out])


def copy(x: Tensor, out: Tensor) -> Launch:
    return map_launch(IDENTITY, [x], [out])


@caffe.kernel(opset.Map, opset.CastingMap, accepts=_is_real)
def map_(context: Context, op: opset.Map, *tensors: Tensor) -> Iterator[Call]:
    count = len(op.formula.results)
    yield map_launch(op.formula, tensors[:-count], tensors[-count:])


@caffe.kernel(opset.Reduce, opset.Moments)
def reduce(
    context: Context, op: opset.Reduce | opset.Moments, *tensors: Tensor, then: BoundMap | None = None
) -> Iterator[Call]:
    """`then` has the shape of the results, and is computed by the threads that store them."""
    fold, count = ("moments", 2) if isinstance(op, opset.Moments) else (op.fold, len(op.formula.results))
    inputs, outputs = tensors[:-count], tensors[-count:]
    leader = max(inputs, key=_footprint)
    kept_axes = [axis for axis in range(len(leader.shape)) if axis not in op.axes]
    outputs = tuple(_spread(output, leader, kept_axes) for output in outputs)
    later = tuple(_spread(tensor, leader, kept_axes) for tensor in ([*then.inputs, *then.outputs] if then else ()))
    kept = find_loops(kept_axes, leader, inputs + outputs + later)
    folded = find_loops(op.axes, leader, inputs)

    def last_stride(loops: list[list[int]]) -> float:
        return (leader.strides[loops[-1][-1]] if loops[-1] else 0) or math.inf

    # Vectors run along whichever is the fastest in memory, the terms or the results.
    terms_adjoin = last_stride(folded) <= last_stride(kept)
    looped = [along(kept + folded if terms_adjoin else folded + kept, tensor) for tensor in inputs]
    lanes = count_lanes(looped)
    looped = [in_vectors(tensor, lanes) for tensor in looped]
    terms = looped[0].shape[len(kept) :] if terms_adjoin else looped[0].shape[: len(folded)]

    source = Source("reduce", leader.dtype)
    reduction = Reduction(source, fold, [along(kept, output) for output in outputs], terms, terms_adjoin, lanes)
    place = reduction.kept + reduction.folded if terms_adjoin else reduction.folded + reduction.kept
    reduction.add(_open_lanes(source, op.formula, _read(source, looped, place, lanes), lanes), "lane")
    source.close()
    if then:
        moved, count = [along(kept, tensor) for tensor in later], len(then.inputs)
        then = BoundMap(then.formula, moved[:count], moved[count:])
    yield from reduction.finish(context, inputs, then)


def _footprint(tensor: Tensor) -> int:
    return math.prod(size for size, stride in zip(tensor.shape, tensor.strides, strict=True) if stride)


def _spread(result: Tensor, like: Tensor, axes: Sequence[int]) -> Tensor:
    """A reduction's result, laid along `axes` of its input."""
    strides = dict(zip(axes, result.strides, strict=True))
    return result._replace(shape=like.shape, strides=tuple(strides.get(axis, 0) for axis in range(len(like.shape))))
