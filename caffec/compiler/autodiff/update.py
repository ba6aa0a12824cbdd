"""Adds the solver's update: average over ranks, clip, average over iter_size, decay, then the registered rule."""

from caffec.compiler.autodiff.commit import all_finite, all_of, assign_if, local_conditions
from caffec.compiler.autodiff.exchange import average_gradients
from caffec.compiler.passes import Job, graph_pass
from caffec.ir import ops
from caffec.ir.description import Param
from caffec.ir.graph import COMMITTED, GRADIENT_NORM, ITERATION, RATE, Graph, Node, Role, Section, Value
from caffec.ir.opset import ConvWeightGrad, Matmul, Scatter, View
from caffec.ir.types import REAL_TYPES
from caffec.ir.unit import Mode
from caffec.layers import layer_types
from caffec.proto import Message
from caffec.solvers import UpdateSite, solver_types


@graph_pass("update")
def add_update(graph: Graph, job: Job) -> None:
    """Nothing moves unless every gradient is finite."""
    if job.solver is None or job.unit.mode not in (Mode.STEP, Mode.UPDATE):
        return
    solver, learnable = job.solver, [param for param in job.info.params if param.learnable]
    graph.role = Role(None, Section.UPDATE)
    gradients = {param: _take_gradient(graph, job, param) for param in learnable}
    conditions = local_conditions(graph, job)
    if job.ranks > 1:
        gradients, conditions = average_gradients(graph, job, gradients, conditions)
    moving = [param for param in learnable if param.lr_mult or job.unit.update_frozen]
    deferred: dict[Param, list[Node]] = {}
    if solver.clip_gradients >= 0 and gradients:
        norm = ops.sqrt(ops.add_all(ops.sum(gradient * gradient) for gradient in gradients.values()))
        graph.outputs[GRADIENT_NORM] = norm
        # A norm that overflows scales all gradients to 0, as in Caffe. That is NaN for one that is infinite.
        factor = ops.where(norm > solver.clip_gradients, solver.clip_gradients / norm, 1)
        tested = list(gradients.values())
        gradients = {param: gradient * factor for param, gradient in gradients.items()}
    else:
        deferred = _defer_large_products(graph, {param: gradients[param] for param in moving})
        tested = [
            value
            for param in moving
            for value in (deferred[param][0].inputs if param in deferred else [gradients[param]])
            if value.dtype in REAL_TYPES
        ]
    condition = all_of(conditions + all_finite(tested))
    if condition:
        graph.outputs[COMMITTED] = condition

    for param in learnable:
        graph.nodes += deferred.get(param, [])
        graph.role = Role(param.owner, Section.UPDATE)
        moves = bool(param.lr_mult or job.unit.update_frozen)
        update = None
        if moves or _feeds_history(job, solver, param):
            update = _apply_rule(graph, solver, param, gradients[param], condition, moves)
        if job.unit.mode is Mode.UPDATE and (moves or job.info.is_differentiated(param)):
            graph.input(param.gradient_port, param.shape)
            assign_if(condition, param.gradient_port, update or ops.full_like(gradients[param], 0))


def _defer_large_products(graph: Graph, gradients: dict[Param, Value]) -> dict[Param, list[Node]]:
    """Takes out the nodes that make a gradient larger than its operands, such as a wide InnerProduct's.

    The operands are tested in its place, and it is made right before its update, so that it dies young.
    """
    users, chains = graph.users(), {}
    for param, gradient in gradients.items():
        chain, node = [], gradient.producer
        while node and isinstance(node.op, View) and len(users[node.inputs[0]]) == 1:
            chain.append(node)
            node = node.inputs[0].producer
        is_product = node and isinstance(node.op, Matmul | ConvWeightGrad | Scatter) and not users[gradient]
        if node and is_product and sum(value.size for value in node.inputs) < gradient.size:
            chains[param] = [node, *reversed(chain)]
    taken = {node for chain in chains.values() for node in chain}
    graph.nodes = [node for node in graph.nodes if node not in taken]
    return chains


def _feeds_history(job: Job, solver: Message, param: Param) -> bool:
    """Caffe runs the rule on frozen params too. What that leaves in the history counts if they are ever set free."""
    has_gradient = job.info.is_differentiated(param) or bool(solver.weight_decay * param.decay_mult)
    return has_gradient and not solver_types.get(solver.type).rate_in_history


def _take_gradient(graph: Graph, job: Job, param: Param) -> Value:
    if job.unit.mode is Mode.UPDATE:
        return graph.input(param.gradient_port, param.shape)
    # Weight decay reaches even a param that feeds no loss.
    return graph.outputs.pop(param.gradient_port, None) or ops.broadcast(graph.constant(0), param.shape)


def _apply_rule(
    graph: Graph, solver: Message, param: Param, gradient: Value, condition: Value | None, moves: bool
) -> Value:
    solver_type = solver_types.get(solver.type)
    weights = layer_types.get(param.owner.type).overwrites_params(param.owner, graph.input(param.port, param.shape))
    if solver.iter_size > 1:
        gradient = gradient * (1 / solver.iter_size)
    decay = solver.weight_decay * param.decay_mult
    if decay:
        gradient = gradient + decay * (ops.sign(weights) if solver.regularization_type == "L1" else weights)
    site = UpdateSite(solver, graph.input(RATE, ()) * param.lr_mult, graph.input(ITERATION, ()))
    ports = [param.history_port(slot) for slot in range(solver_type.slots)]
    update, *history = solver_type.rule(site, gradient, *(graph.input(port, param.shape) for port in ports))
    for port, value in zip(ports, history, strict=True):
        assign_if(condition, port, value)
    if moves:
        assign_if(condition, param.port, weights - update)
    return update
