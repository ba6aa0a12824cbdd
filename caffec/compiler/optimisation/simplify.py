"""Removes work that is repeated, empty or unread."""

import dataclasses
from collections.abc import Sequence

from caffec.compiler.passes import Job, graph_pass, no_dead_nodes
from caffec.ir import ops, opset, vision
from caffec.ir.graph import Graph, Node, Value
from caffec.ir.scan import Scan
from caffec.ir.types import is_lossless


@graph_pass("simplify", ensures=[no_dead_nodes])
def simplify(graph: Graph, job: Job) -> None:
    remove_dead_nodes(graph)
    known: dict[tuple[opset.Op, tuple[Value, ...]], list[Value]] = {}

    def rule(node: Node) -> Sequence[Value] | None:
        if node.op.effects:
            return None
        earlier = known.setdefault((node.op, tuple(node.inputs)), node.outputs)
        results: Sequence[Value] | None = earlier
        if earlier is node.outputs:
            results = _replace_empty(graph, node) or _merge_views(node) or _shorten_cast(node)
        if results:
            known[node.op, tuple(node.inputs)] = list(results)
        return results

    graph.rewrite(rule)
    remove_dead_nodes(graph)


def remove_dead_nodes(graph: Graph) -> None:
    live = set(graph.outputs.values())
    kept = []
    for node in reversed(graph.nodes):
        if live.isdisjoint(node.outputs) and not node.op.effects:
            continue
        if (
            isinstance(node.op, opset.MaxPool | vision.RegionMaxPool)
            and node.op.indexed
            and node.outputs[1] not in live
        ):
            node.op = dataclasses.replace(node.op, indexed=False)
            del node.outputs[1]
        if isinstance(node.op, Scan):
            read = [place for place, value in enumerate(node.outputs) if place < node.op.states or value in live]
            node.op, node.outputs = node.op.keeping(read), [node.outputs[place] for place in read]
        live.update(node.inputs)
        kept.append(node)
    graph.nodes = kept[::-1]
    graph.inputs = {port: value for port, value in graph.inputs.items() if value in live}
    graph.constants = {port: array for port, array in graph.constants.items() if port in graph.inputs}


def _replace_empty(graph: Graph, node: Node) -> Sequence[Value] | None:
    """No kernel has to cope with a blob that has no elements, as Filter can make."""
    if all(0 not in value.shape for value in [*node.inputs, *node.outputs]):
        return None
    if isinstance(node.op, opset.Concat) and node.outputs[0].size:
        return [ops.concat([value for value in node.inputs if value.size], node.op.axis)]
    nothing = float("-inf") if isinstance(node.op, opset.Reduce) and node.op.fold == "max" else 0.0
    return [ops.broadcast(ops.cast(graph.constant(nothing), value.dtype), value.shape) for value in node.outputs]


def _merge_views(node: Node) -> Sequence[Value] | None:
    """A view of a view of its own kind is one view, or none."""
    inner = node.inputs[0].producer
    match node.op, inner and inner.op:
        case opset.Reshape(shape), opset.Reshape() if inner:
            return [ops.reshape(inner.inputs[0], shape)]
        case opset.Transpose(axes), opset.Transpose(inner_axes) if inner:
            return [ops.transpose(inner.inputs[0], [inner_axes[axis] for axis in axes])]
    return None


def _shorten_cast(node: Node) -> Sequence[Value] | None:
    """A cast skips one before it that loses nothing, goes before a broadcast, and to its own type is none."""
    if not isinstance(node.op, opset.Cast):
        return None
    x, inner, dtype = node.inputs[0], node.inputs[0].producer, node.op.dtype
    if x.dtype == dtype:
        return [x]
    if inner and isinstance(inner.op, opset.Cast) and is_lossless(inner.inputs[0].dtype, x.dtype):
        return [ops.cast(inner.inputs[0], dtype)]
    if inner and isinstance(inner.op, opset.Broadcast):
        return [ops.emit(inner.op, ops.cast(inner.inputs[0], dtype))]
    return None
