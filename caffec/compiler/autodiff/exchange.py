"""Averages gradients between ranks, in buckets that travel while the backward pass goes on."""

import math
from collections import defaultdict
from collections.abc import Sequence

from caffec.compiler.net.params import Param
from caffec.compiler.unit import Job
from caffec.ir import ops
from caffec.ir.graph import Graph, Node, Role, Section, Value
from caffec.ir.opset import AwaitSum, StartSum

# Each bucket costs a round of messages, and the last one has no backward pass left to hide behind.
_SMALLEST_BUCKET = 1 << 18
_MOST_BUCKETS = 16


def average_gradients(graph: Graph, job: Job, gradients: dict[Param, Value]) -> dict[Param, Value]:
    """The buckets and their order follow from the params alone, so ranks whose inputs differ in shape agree."""
    moving = [param for param in gradients if param.lr_mult or job.info.net.force_backward]
    buckets = _buckets([param for param in reversed(moving) if gradients[param].size])
    started = _start_early(graph, [[gradients[param] for param in bucket] for bucket in buckets])
    averaged = dict(gradients)
    graph.role = Role(None, Section.UPDATE)
    for number, (bucket, (pending, sent)) in enumerate(zip(buckets, started, strict=True)):
        total = ops.emit(AwaitSum(number), pending, sent)
        parts = ops.split(total, 0, [gradients[param].size for param in bucket])
        for param, part in zip(bucket, parts, strict=True):
            averaged[param] = ops.reshape(part, param.shape) * (1 / job.ranks)
    return averaged


def _buckets(params: Sequence[Param]) -> list[list[Param]]:
    enough = max(_SMALLEST_BUCKET, sum(math.prod(param.shape) for param in params) // _MOST_BUCKETS)
    buckets: list[list[Param]] = []
    filled = enough
    for param in params:
        if filled >= enough:
            buckets.append([])
            filled = 0
        buckets[-1].append(param)
        filled += math.prod(param.shape)
    return buckets


def _start_early(graph: Graph, buckets: list[list[Value]]) -> list[tuple[Value, Value]]:
    """Each bucket leaves right after its last gradient is made. Gives what is pending and what was sent."""
    nodes = graph.nodes
    steps = {value: step for step, node in enumerate(nodes, 1) for value in node.outputs}
    additions: dict[int, list[Node]] = defaultdict(list)
    started, ready = [], 0
    graph.role = Role(None, Section.BACKWARD)
    for number, gradients in enumerate(buckets):
        ready = max(ready, *(steps.get(gradient, 0) for gradient in gradients))
        graph.nodes = additions[ready]
        sent = ops.concat([ops.reshape(gradient, (gradient.size,)) for gradient in gradients], 0)
        pending = ops.emit(StartSum(number), sent)
        # Even a sum of constants has to be taken at every step, as the other ranks take theirs.
        pending.invariant = False
        started.append((pending, sent))
    graph.nodes = additions[0] + [each for step, node in enumerate(nodes, 1) for each in (node, *additions[step])]
    return started
