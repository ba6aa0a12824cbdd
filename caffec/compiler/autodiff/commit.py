"""Makes a run all or nothing: no variable changes before the last host call, nor unless every check has passed.

The condition is a value in the graph, so the device never has to stop and ask.
"""

import math
from collections.abc import Iterable

from caffec.compiler.passes import Job, graph_pass
from caffec.ir import ops
from caffec.ir.graph import COMMITTED, LOSS, Graph, Kind, Port, Role, Value
from caffec.ir.opset import HostCall
from caffec.ir.unit import Mode


@graph_pass("commit")
def commit(graph: Graph, job: Job) -> None:
    """For statistics and recurrent state. The update has already seen to the weights and their history."""
    statistics = {param.port for param in job.info.params if not param.learnable}
    ports = [port for port in graph.outputs if port.kind is Kind.STATE or port in statistics]
    graph.role = Role()
    condition = graph.outputs.get(COMMITTED) or (all_of(local_conditions(graph, job)) if ports else None)
    for port in ports if condition else ():
        producer = graph.outputs[port].producer
        graph.role = producer.role if producer else Role()
        assign_if(condition, port, graph.outputs[port])


def local_conditions(graph: Graph, job: Job) -> list[Value]:
    """Each is 1 if one thing went well on this rank."""
    conditions = [value <= -math.inf for port, value in graph.outputs.items() if port.kind is Kind.CHECK]
    conditions += [node.outputs[-1] for node in graph.nodes if isinstance(node.op, HostCall)][-1:]
    if job.unit.mode is Mode.STEP and LOSS in graph.outputs:
        conditions.append(abs(graph.outputs[LOSS]) < math.inf)
    return conditions


def all_finite(values: Iterable[Value]) -> list[Value]:
    """A condition, unless there is nothing to test. Any finite number times 0 is 0, so the sum cannot overflow."""
    sums = [ops.sum(value * 0) for value in dict.fromkeys(values) if not value.invariant]
    return [ops.equal(ops.add_all(sums), 0)] if sums else []


def all_of(conditions: list[Value]) -> Value | None:
    return math.prod(conditions[1:], start=conditions[0]) if conditions else None


def assign_if(condition: Value | None, port: Port, value: Value) -> None:
    graph = value.graph
    graph.outputs[port] = ops.where(condition, value, graph.inputs[port]) if condition else value
