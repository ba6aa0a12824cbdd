"""Averages gradients between ranks, in buckets that travel while the backward pass goes on."""

from collections import defaultdict

from caffec.compiler.autodiff.commit import all_of
from caffec.compiler.passes import Job
from caffec.ir import ops
from caffec.ir.buckets import buckets
from caffec.ir.description import Param
from caffec.ir.graph import Graph, Node, Role, Section, Value
from caffec.ir.opset import AwaitSum, StartSum


def average_gradients(
    graph: Graph, job: Job, gradients: dict[Param, Value], conditions: list[Value]
) -> tuple[dict[Param, Value], list[Value]]:
    """Also gives a condition that holds if all ranks' `conditions` do. It travels at the end of the last bucket."""
    packed = buckets(job.info)
    contents = [[gradients[param] for param in bucket] for bucket in packed]
    contents[-1].append(1 - (all_of(conditions) or graph.constant(1)))
    started = _start_early(graph, contents)
    averaged = dict(gradients)
    graph.role = Role(None, Section.UPDATE)
    for number, (bucket, (pending, sent)) in enumerate(zip(packed, started, strict=True)):
        total = ops.emit(AwaitSum(number), pending, sent)
        parts = ops.split(total, 0, [value.size for value in contents[number]])
        for param, part in zip(bucket, parts, strict=False):
            averaged[param] = ops.reshape(part, param.shape) * (1 / job.ranks)
    return averaged, [ops.equal(ops.reshape(parts[-1], ()), 0)]


def _start_early(graph: Graph, contents: list[list[Value]]) -> list[tuple[Value, Value]]:
    """Each bucket leaves right after its last gradient is made. Gives what is pending and what was sent."""
    nodes = graph.nodes
    positions = {value: position for position, node in enumerate(nodes, 1) for value in node.outputs}
    additions: dict[int, list[Node]] = defaultdict(list)
    started, ready = [], 0
    graph.role = Role(None, Section.BACKWARD)
    for number, gradients in enumerate(contents):
        ready = max(ready, *(positions.get(gradient, 0) for gradient in gradients))
        graph.nodes = additions[ready]
        sent = ops.concat([ops.reshape(gradient, (gradient.size,)) for gradient in gradients], 0)
        pending = ops.emit(StartSum(number), sent)
        # Even a sum of constants has to be taken at every step, as the other ranks take theirs.
        pending.invariant = False
        started.append((pending, sent))
    graph.nodes = additions[0] + [
        each for position, node in enumerate(nodes, 1) for each in (node, *additions[position])
    ]
    return started
