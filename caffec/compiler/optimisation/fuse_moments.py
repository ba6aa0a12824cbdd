"""Takes a mean and the squared distances from it, such as BatchNorm's statistics, in one pass over the data."""

import math
from typing import Any

from caffec.compiler.optimisation.simplify import remove_dead_nodes
from caffec.compiler.passes import Job, graph_pass, kernels_bound
from caffec.ir.graph import Graph, Node, Value
from caffec.ir.opset import Broadcast, Map, Moments, Reduce


@graph_pass("fuse-moments", requires=[kernels_bound], ensures=[kernels_bound], optimisation=True)
def fuse_moments(graph: Graph, job: Job) -> None:
    # By the sum that a mean is made of: that mean, and the sum of the squared distances.
    sums = [node for node in graph.nodes if isinstance(node.op, Reduce) and job.table.has_kernel(Moments, node)]
    found = {match[0]: match[1:] for node in sums if (match := _match(node))}
    if not found:
        return
    nodes, graph.nodes, replaced = graph.nodes, [], dict[Value, Value]()
    for node in nodes:
        graph.nodes.append(node)
        if node in found and isinstance(node.op, Reduce):
            moments = Node(Moments(node.op.formula, node.op.axes), list(node.inputs), [], node.role, node.engine)
            replaced.update(zip(found[node], graph.append(moments), strict=True))
    graph.rewrite(lambda node: None, replaced)
    remove_dead_nodes(graph)


def _expression(value: Value, kind: type[Map | Reduce]) -> Any:
    """What a node of this kind, with no other result, computes: tuples of a primitive and its arguments."""
    node = value.producer
    if not (node and isinstance(node.op, kind) and len(node.outputs) == 1):
        return None
    if isinstance(node.op, Reduce) and node.op.fold != "sum":
        return None
    formula = node.op.formula
    leaves: list[Any] = list(node.inputs)
    return formula.evaluate(leaves, formula.constants, lambda primitive, args: (primitive, *args))[0]


def _match(node: Node[Any]) -> tuple[Node, Value, Value] | None:
    match _expression(node.outputs[0], Reduce):
        case ("mul", ("sub", numbers, Value(producer=Node(op=Broadcast(axes=kept), inputs=[mean]))) as distance, same):
            shape = node.inputs[0].shape
            if same != distance or sorted(kept + node.op.axes) != list(range(len(shape))):
                return None
            match _expression(mean, Map):
                case ("div", Value(producer=Node(op=Reduce(axes=node.op.axes)) as first) as total, count):
                    is_mean = not isinstance(count, tuple | Value) and count == math.prod(
                        shape[x] for x in node.op.axes
                    )
                    if is_mean and _expression(total, Reduce) == numbers:
                        return first, mean, node.outputs[0]
    return None
