"""Runs the calibrated convolutions and matrix products on bytes. No layer knows of it.

A value is quantised as early as it can be, before the pooling, joining and views that lead to a product, and whatever
reads it after that reads the bytes too. So between two such products nothing is stored in floating point.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from caffec.compiler.optimisation.simplify import remove_dead_nodes
from caffec.compiler.passes import Job, graph_pass, no_dead_nodes
from caffec.compiler.rewrites.affine import affine_op
from caffec.ir import ops, opset
from caffec.ir.graph import Graph, Node, Value
from caffec.ir.options import InputScale
from caffec.ir.unit import Mode
from caffec.ir.window import POINTWISE

# Readers share bytes whose range is this close to their own, as a share of it.
_SHARED_RANGE = 0.25
# Keeps the factor of a filter of zeros finite.
_MIN_WEIGHT = 1e-30


class _Bytes(NamedTuple):
    """They stand for (value - zero_point) * scale."""

    value: Value
    scale: float
    zero_point: int

    def serves(self, wanted: InputScale) -> bool:
        ends = ((q - self.zero_point) * self.scale - (q - wanted.zero_point) * wanted.scale for q in (0, 255))
        return sum(map(abs, ends)) <= _SHARED_RANGE * 255 * wanted.scale

    def restored(self) -> Value:
        numbers = ops.cast(self.value, self.value.graph.dtype)
        return (numbers - self.zero_point if self.zero_point else numbers) * self.scale


@graph_pass("quantise", ensures=[no_dead_nodes])
def quantise(graph: Graph, job: Job) -> None:
    if job.options.precision == "int8" and job.options.scales and job.unit.mode is Mode.FORWARD:
        graph.rewrite(_Quantiser(job, job.options.scales).visit)
        remove_dead_nodes(graph)


class _Quantiser:
    def __init__(self, job: Job, scales: Sequence[InputScale]) -> None:
        by_position = {each.layer: each for each in scales}
        self._scales = {layer: by_position.get(position) for position, layer in enumerate(job.info.net.layers)}
        self._limit = job.table.int8_limit
        self._bytes: dict[Value, list[_Bytes]] = defaultdict(list)

    def visit(self, node: Node[Any]) -> Sequence[Value] | None:
        if isinstance(node.op, opset.Map) and len(node.inputs) > 1:
            # Above all the sum with a shortcut.
            node.inputs = [self._bytes[x][0].restored() if self._bytes.get(x) else x for x in node.inputs]
            return None
        wanted = self._scales.get(node.role.layer) if node.role.layer else None
        if not (wanted and isinstance(node.op, opset.Conv | opset.Matmul)):
            return None
        (x, w), shape = node.inputs, node.outputs[0].shape
        if x.invariant or not w.invariant:
            return None
        if isinstance(node.op, opset.Matmul):
            x, w = ops.reshape(x, (*x.shape, 1, 1)), ops.reshape(ops.transpose(w), (*w.shape[::-1], 1, 1))
            node = ops.conv(x, w, POINTWISE).producer or node
        result = self._conv(node, wanted)
        return None if result is None else [ops.reshape(result, shape)]

    def _conv(self, node: Node[opset.Conv], wanted: InputScale) -> Value | None:
        op, (x, w), shape, limit = node.op, node.inputs, node.outputs[0].shape, self._limit(node)
        if not limit:
            return None

        def by_output(vector: Value) -> Value:
            return ops.broadcast(vector, shape, [1])

        if w.shape[1] == 1 and op.groups > 1:
            # So few weights gain nothing by being rounded. Reading bytes does, where the padding is a byte of 0.
            if wanted.zero_point:
                return None
            held = self._quantised(x, wanted, exactly=True)
            sums = ops.conv(ops.cast(held.value, w.dtype), w, op.window, op.groups)
            return sums * by_output(ops.full_like(w, held.scale, w.shape[:1]))
        held, within = self._quantised(x, wanted), range(1, w.rank)
        factors = limit / ops.maximum(ops.max(abs(w), within), _MIN_WEIGHT)
        padded = ops.pad(held.value, op.window.padding(x.shape[2:], shape[2:]), held.zero_point)
        sums = ops.emit(opset.QuantisedConv(op.window.unpadded, op.groups), padded, w, factors)
        if held.zero_point:
            sums = sums - by_output(ops.sum(ops.round_weights(w, factors), within) * held.zero_point)
        result = sums * by_output(held.scale / factors)
        if wanted.means and x.shape[1] % len(wanted.means) == 0:
            result += by_output(_mean_rounding_loss(w, factors, wanted.means, op.groups))
        return result

    def _quantised(self, x: Value, wanted: InputScale, exactly: bool = False) -> _Bytes:
        """Unless `exactly`, bytes that are there already will do if their range is about the same."""
        for held in self._bytes[x]:
            if held.serves(wanted) and (
                not exactly or (held.scale, held.zero_point) == (wanted.scale, wanted.zero_point)
            ):
                return held
        node = x.producer
        if node and isinstance(node.op, opset.View):
            held = self._quantised(node.inputs[0], wanted, exactly)
            held = held._replace(value=ops.emit(node.op, held.value))
        elif node and isinstance(node.op, opset.MaxPool) and x is node.outputs[0] and _commutes(node, wanted):
            held = self._quantised(node.inputs[0], wanted, exactly or not _has_no_empty_window(node))
            held = held._replace(value=ops.emit(opset.QuantisedMaxPool(node.op.window, node.op.size), held.value))
        elif node and isinstance(node.op, opset.Concat):
            parts = [self._quantised(part, wanted, exactly=True).value for part in node.inputs]
            held = _Bytes(ops.concat(parts, node.op.axis), wanted.scale, wanted.zero_point)
        else:
            held = _Bytes(_rounded(x, wanted), wanted.scale, wanted.zero_point)
        self._bytes[x].append(held)
        return held


def _mean_rounding_loss(w: Value, factors: Value, means: Sequence[float], groups: int) -> Value:
    """For each output. Inputs are mostly positive, so it does not average out as the other errors do."""
    grouped = ops.reshape(w, (groups, w.shape[0] // groups, *w.shape[1:]))
    scales = ops.broadcast(ops.reshape(factors, grouped.shape[:2]), grouped.shape, [0, 1])
    inputs = w.graph.constant(np.repeat(means, groups * w.shape[1] // len(means)).reshape(groups, -1))
    lost = (grouped - ops.floor(grouped * scales + 0.5) / scales) * ops.broadcast(inputs, grouped.shape, [0, 2])
    return ops.reshape(ops.sum(lost, range(2, grouped.rank)), w.shape[:1])


def _has_no_empty_window(node: Node[Any]) -> bool:
    axes = zip(node.inputs[0].shape[2:], node.op.size, node.op.window.stride, node.op.window.pad, strict=True)
    return all((count - 1) * stride - pad < size for size, count, stride, pad in axes)


def _commutes(node: Node[Any], wanted: InputScale) -> bool:
    """An empty window gives 0, and on bytes the byte 0."""
    return wanted.zero_point == 0 or _has_no_empty_window(node)


def _rounded(x: Value, wanted: InputScale) -> Value:
    """The cast truncates, and saturates, which does the work of a ReLU."""
    node = x.producer
    if node and isinstance(node.op, opset.Map) and wanted.zero_point == 0:
        formula = node.op.formula
        x = node.inputs[0] if (formula.primitives, formula.constants) == (["max"], (0,)) else x
    terms: list[Any] = [1 / wanted.scale, wanted.zero_point + 0.5]
    if x.producer and (last := affine_op(x.producer)):
        # In this form they fold into the scale and the shift before them.
        terms = [ops.broadcast(ops.full_like(last.operand, term), x.shape, last.axes) for term in terms]
    return ops.cast(x * terms[0] + terms[1], "uint8")
