"""Replaces some ways in which layers spell a thing by ways that run faster."""

import math
from collections.abc import Sequence

from caffec.compiler.passes import Job, graph_pass
from caffec.ir import ops, opset
from caffec.ir.graph import Graph, Node, Section, Value


@graph_pass("idioms", optimisation=True)
def rewrite_idioms(graph: Graph, job: Job) -> None:
    graph.rewrite(lambda node: _find_shuffle(node) or _factor_sum(node))


def _find_shuffle(node: Node) -> Sequence[Value] | None:
    """As reshapes and a transpose, a shuffle of channels would take an image to row-major order and back."""
    if not isinstance(node.op, opset.Reshape):
        return None
    swap = node.inputs[0].producer
    if not (swap and swap.op == opset.Transpose((0, 2, 1, 3, 4))):
        return None
    table, split = swap.inputs[0], swap.inputs[0].producer
    if not (split and isinstance(split.op, opset.Reshape)):
        return None
    x = split.inputs[0]
    is_by_channel = x.shape == node.op.shape == (table.shape[0], table.shape[1] * table.shape[2], *table.shape[3:])
    return [ops.emit(opset.ChannelShuffle(table.shape[1]), x)] if is_by_channel and x.dtype == x.graph.dtype else None


def _factor_sum(node: Node) -> Sequence[Value] | None:
    """A factor that all terms share leaves the sum. BatchNorm's gradient then needs only the sums that Scale's has."""
    op = node.op
    if not (isinstance(op, opset.Reduce) and op.fold == "sum" and node.role.section is Section.BACKWARD):
        return None
    terms, kept = node.inputs[0], ops.other_axes(node.inputs[0], op.axes)
    first, *others = _factors(terms)
    factors = [*(_factors(first) if others else [first]), *others]
    shared = [each for each in factors if each.producer and each.producer.op == opset.Broadcast(terms.shape, kept)]
    rest = [each for each in factors if each not in shared]
    if len(shared) != 1 or not rest or not shared[0].producer:
        return None
    return [ops.sum(math.prod(rest[1:], start=rest[0]), op.axes) * shared[0].producer.inputs[0]]


def _factors(value: Value) -> list[Value]:
    node = value.producer
    is_product = node and isinstance(node.op, opset.Map) and node.op.formula.primitives == ["mul"]
    return node.inputs if node and is_product and len(node.inputs) == 2 else [value]
