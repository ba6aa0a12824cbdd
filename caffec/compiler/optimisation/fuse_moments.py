"""Takes a mean and the squared distances from it, such as BatchNorm's statistics, in one pass over the data."""

import math
from typing import Any, NamedTuple

from caffec.compiler.optimisation.simplify import remove_dead_nodes
from caffec.compiler.passes import Job, graph_pass, kernels_bound
from caffec.ir.graph import Graph, Node, Value
from caffec.ir.opset import Broadcast, Map, Moments, Reduce


class _Match(NamedTuple):
    total: Value
    members: float
    mean: Value
    squares: Value


@graph_pass("fuse-moments", requires=[kernels_bound], ensures=[kernels_bound], optimisation=True)
def fuse_moments(graph: Graph, job: Job) -> None:
    sums = [node for node in graph.nodes if isinstance(node.op, Reduce) and job.table.has_kernel(Moments, node)]
    matches = {match.total.producer: match for node in sums if (match := _match(node))}
    if not matches:
        return
    nodes, graph.nodes, replaced = graph.nodes, [], dict[Value, Value]()
    for node in nodes:
        if node not in matches or not isinstance(node.op, Reduce):
            graph.nodes.append(node)
            continue
        match = matches[node]
        moments = Moments(node.op.formula, node.op.axes)
        mean, squares = graph.append(Node(moments, node.inputs, [], node.role, node.engine))
        # For any other map that was given the sum, to work the mean out for itself.
        graph.role = node.role
        total = mean * match.members
        graph.nodes[-1].engine = node.engine
        replaced.update({match.total: total, match.mean: mean, match.squares: squares})
    graph.rewrite(lambda node: None, replaced)
    remove_dead_nodes(graph)


def _expression(value: Value, kind: type[Map | Reduce]) -> Any:
    """What a map, or a reduction with one sum, computes for a value: tuples of a primitive and its arguments."""
    node = value.producer
    if not (node and isinstance(node.op, kind)):
        return None
    if isinstance(node.op, Reduce) and (node.op.fold != "sum" or node.outputs[1:]):
        return None
    formula = node.op.formula
    leaves: list[Any] = list(node.inputs)
    results = formula.evaluate(leaves, formula.constants, lambda primitive, args: (primitive, *args))
    return results[node.outputs.index(value)]


def _match(node: Node[Any]) -> _Match | None:
    """From the sum of the squared distances."""
    shape, axes = node.inputs[0].shape, node.op.axes
    match _expression(node.outputs[0], Reduce):
        case ("mul", ("sub", numbers, Value(producer=Node(op=Broadcast(axes=kept), inputs=[mean]))) as distance, same):
            if same != distance or sorted(kept + axes) != list(range(len(shape))):
                return None
            match _expression(mean, Map):
                case ("div", Value(producer=Node(op=Reduce(axes=node.op.axes))) as total, count):
                    is_number = not isinstance(count, tuple | Value)
                    is_mean = is_number and count == math.prod(shape[axis] for axis in axes)
                    if is_mean and _expression(total, Reduce) == numbers:
                        return _Match(total, count, mean, node.outputs[0])
    return None
