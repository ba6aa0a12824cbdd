"""Adds the solver's update: average over ranks, clip, average over iter_size, decay, then the registered rule."""

import math
from collections import defaultdict

from caffec.compiler.autodiff.exchange import average_gradients
from caffec.compiler.net.params import Param
from caffec.compiler.passes import graph_pass
from caffec.compiler.unit import Job, Mode
from caffec.ir import ops
from caffec.ir.graph import GRADIENT_NORM, ITERATION, LOSS, RATE, Graph, Node, Port, Role, Section, Value
from caffec.proto import Message
from caffec.solvers import UpdateSite, solver_types


@graph_pass("update")
def add_update(graph: Graph, job: Job) -> None:
    if job.solver is None or job.unit.mode not in (Mode.STEP, Mode.UPDATE):
        return
    solver, learnable = job.solver, [param for param in job.info.params if param.learnable]
    graph.role = Role(None, Section.UPDATE)
    gradients = {param: _take_gradient(graph, job, param) for param in learnable}
    if job.ranks > 1:
        gradients = average_gradients(graph, job, gradients)
    clipping = solver.clip_gradients >= 0 and bool(gradients)
    if clipping:
        norm = ops.sqrt(ops.add_all(ops.sum(gradient * gradient) for gradient in gradients.values()))
        graph.outputs[GRADIENT_NORM] = norm
        factor = ops.where(norm > solver.clip_gradients, solver.clip_gradients / norm, 1)
        gradients = {param: gradient * factor for param, gradient in gradients.items()}

    early: dict[Role, list[Node]] = defaultdict(list)
    for param in learnable:
        if not param.lr_mult and not job.unit.update_frozen:
            continue
        start = len(graph.nodes)
        graph.role = Role(param.owner, Section.UPDATE)
        update = _apply_rule(graph, solver, param, gradients[param])
        if job.unit.mode is Mode.UPDATE:
            graph.outputs[param.gradient_port] = update
        elif len(param.shape) > 1 and not clipping and job.ranks == 1 and not gradients[param].invariant:
            early[Role(param.owner, Section.BACKWARD)] += graph.nodes[start:]
            del graph.nodes[start:]
    _insert_after_roles(graph, early)


def _take_gradient(graph: Graph, job: Job, param: Param) -> Value:
    if job.unit.mode is Mode.UPDATE:
        return graph.input(param.gradient_port, param.shape)
    # Weight decay reaches even a param that feeds no loss.
    return graph.outputs.pop(param.gradient_port, None) or ops.broadcast(graph.constant(0), param.shape)


def _apply_rule(graph: Graph, solver: Message, param: Param, gradient: Value) -> Value:
    solver_type = solver_types.get(solver.type)
    weights = graph.input(param.port, param.shape)
    if solver.iter_size > 1:
        gradient = gradient * (1 / solver.iter_size)
    decay = solver.weight_decay * param.decay_mult
    if decay:
        gradient = gradient + decay * (ops.sign(weights) if solver.regularization_type == "L1" else weights)
    site = UpdateSite(solver, graph.input(RATE, ()) * param.lr_mult, graph.input(ITERATION, ()))
    ports = [param.history_port(slot) for slot in range(solver_type.slots)]
    update, *history = solver_type.rule(site, gradient, *(graph.input(port, param.shape) for port in ports))
    for port, value in zip([*ports, param.port], [*history, weights - update], strict=True):
        _assign(graph, port, value)
    return update


def _assign(graph: Graph, port: Port, value: Value) -> None:
    """A step whose loss is not finite leaves the weights alone, so that it can be run again to find the cause."""
    if LOSS in graph.outputs:
        value = ops.where(abs(graph.outputs[LOSS]) < math.inf, value, graph.inputs[port])
    graph.outputs[port] = value


def _insert_after_roles(graph: Graph, additions: dict[Role, list[Node]]) -> None:
    """A large param is updated right after its owner's backward pass, so that its gradient dies young."""
    nodes: list[Node] = []
    for node in reversed(graph.nodes):
        nodes += reversed(additions.pop(node.role, []))
        nodes.append(node)
    graph.nodes = nodes[::-1] + [node for rest in additions.values() for node in rest]
