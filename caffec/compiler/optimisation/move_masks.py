"""Applies the mask of a ReLU to a gradient early: before a Concat cuts it up, and before max pooling spreads it.

There the product joins the epilogue of the kernel that makes the gradient, and so may the sums for the biases.
"""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from caffec.compiler.passes import Job, graph_pass
from caffec.ir import ops, opset
from caffec.ir.formula import IDENTITY
from caffec.ir.graph import Graph, Node, Section, Value

_CHANNELS = 1


class _Masked(NamedTuple):
    """`gradient * comparison(witness)`."""

    gradient: Value
    comparison: opset.Map
    witness: Value


@graph_pass("move-masks", optimisation=True)
def move_masks(graph: Graph, job: Job) -> None:
    users = graph.users()
    masked = {node: found for node in graph.nodes if (found := _masked(node))}
    concats = {node: concat for node, found in masked.items() if (concat := _concat_of(found, users))}
    parts = Counter((concat, masked[node].comparison) for node, concat in concats.items())
    # For a moved product, a value that has the same sums by channel, and the place of its channels there.
    summands: dict[Value, tuple[Value, int]] = {}

    def rule(node: Node) -> Sequence[Value] | None:
        if node.inputs and node.inputs[0] in summands and _sums_by_channel(node):
            summand, start = summands[node.inputs[0]]
            return [
                ops.narrow(ops.sum(summand, ops.other_axes(summand, [_CHANNELS])), 0, start, *node.outputs[0].shape)
            ]
        if node not in masked or not (found := _masked(node)):
            return None
        concat, cut = concats.get(node), found.gradient.producer
        if concat and parts[concat, found.comparison] == len(concat.inputs) and cut and isinstance(cut.op, opset.Slice):
            # Each part makes the same nodes, which `simplify` merges.
            whole = _Masked(cut.inputs[0], found.comparison, concat.outputs[0])
            product, summand = _before_pooling(whole) or (_multiply(whole),) * 2
            result, start = ops.emit(cut.op, product), cut.op.start
        elif moved := _before_pooling(found):
            (result, summand), start = moved, 0
        else:
            return None
        summands[result] = summand, start
        return [result]

    graph.rewrite(rule)


def _primitives(node: Node | None) -> list[str]:
    return node.op.formula.primitives if node and isinstance(node.op, opset.Map) else []


def _masked(node: Node) -> _Masked | None:
    if node.role.section is not Section.BACKWARD or _primitives(node) != ["mul"] or len(node.inputs) != 2:
        return None
    gradient, mask = node.inputs[0], node.inputs[1].producer
    if mask and isinstance(mask.op, opset.Map) and _primitives(mask) == ["lt"] and len(mask.inputs) == 1:
        return _Masked(gradient, mask.op, mask.inputs[0])
    return None


def _concat_of(masked: _Masked, users: dict[Value, list[Node]]) -> Node | None:
    """The one of which the witness is the same part as the gradient is of a larger one."""
    cut = masked.gradient.producer
    if not (cut and isinstance(cut.op, opset.Slice) and (cut.op.axis, cut.op.step) == (_CHANNELS, 1)):
        return None
    for node in users[masked.witness]:
        if node.op == opset.Concat(_CHANNELS) and node.role.section is Section.FORWARD:
            start = sum(part.shape[_CHANNELS] for part in node.inputs[: node.inputs.index(masked.witness)])
            if start == cut.op.start and node.outputs[0].shape == cut.inputs[0].shape:
                return node
    return None


def _multiply(masked: _Masked) -> Value:
    return masked.gradient * ops.emit(masked.comparison, masked.witness)


def _before_pooling(masked: _Masked) -> tuple[Value, Value] | None:
    """The product, and the smaller one that it is spread from. A gradient reaches only the pixels that were maxima."""
    spread = masked.gradient.producer
    if not (spread and isinstance(spread.op, opset.MaxPoolGrad)):
        return None
    pooled_gradient, places = spread.inputs
    pool = places.producer
    if not (pool and isinstance(pool.op, opset.MaxPool) and pool.inputs[0] is masked.witness):
        return None
    product = _multiply(_Masked(pooled_gradient, masked.comparison, pool.outputs[0]))
    return ops.emit(spread.op, product, places), product


def _sums_by_channel(node: Node) -> bool:
    return node.op == opset.Reduce(IDENTITY, "sum", tuple(ops.other_axes(node.inputs[0], [_CHANNELS])))
