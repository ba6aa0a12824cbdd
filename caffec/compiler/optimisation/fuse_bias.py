"""At inference, makes one op of a convolution and the scale, bias, residual sum and ReLU after it.

It is for engines whose kernels have that one epilogue, and no scale: that goes into the filters, in the preparation.
Their ReLU may turn a NaN into 0, so the program also tells whether one could have arisen.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from caffec.compiler.optimisation.simplify import remove_dead_nodes
from caffec.compiler.passes import Job, graph_pass, no_dead_nodes
from caffec.compiler.rewrites.affine import affine_op
from caffec.ir import ops
from caffec.ir.graph import MAY_HIDE_NAN, Graph, Node, Role, Value
from caffec.ir.opset import BiasedConv, Broadcast, Concat, Conv, HostCall, Map, Pool, View
from caffec.ir.unit import Mode

# From numbers below this, a net that works overflows nowhere.
_MAX_TAME = 1e15
# Nor can these make a NaN of them.
_TAME_PRIMITIVES = {"neg", "abs", "add", "sub", "mul", "max", "min", "lt", "le", "eq", "ne", "where", "tanh"}


class _Chain(NamedTuple):
    conv: Node[Conv]
    # The maps that follow it, in this order, as far as there are any.
    scale: Node | None
    bias: Node | None
    residual: Node | None
    relu: Node | None

    @property
    def maps(self) -> list[Node]:
        return [node for node in self[1:] if node]


@graph_pass("fuse-bias", ensures=[no_dead_nodes], optimisation=True)
def fuse_bias(graph: Graph, job: Job) -> None:
    """Only in a program that can be run again, since it changes no variable and calls no Python."""
    has_effects = any(port.is_variable for port in graph.outputs) or any(type(x.op) is HostCall for x in graph.nodes)
    if job.unit.mode is not Mode.FORWARD or job.unit.keeps_nan or has_effects:
        return
    convs: list[Node[Any]] = [x for x in graph.nodes if type(x.op) is Conv and job.table.has_kernel(BiasedConv, x)]
    if not convs:
        return
    users, observed = graph.users(), set(graph.outputs.values())
    readers = {value: nodes[0] for value, nodes in users.items() if len(nodes) == 1 and value not in observed}
    chains: dict[Node, _Chain] = {}
    # Of two convolutions that meet in a sum, the later takes it, since the other's result is ready by then.
    for conv in reversed(convs):
        chain = _follow(conv, readers)
        if not chain.maps:
            continue
        # With no ReLU the kernel has fewer algorithms to choose from, and a map that follows adds a bias for nothing.
        following = readers.get(chain.maps[-1].outputs[0])
        if following and isinstance(following.op, Map) and not chain.relu:
            continue
        chains[chain.maps[-1]] = chain
        for value in chain.residual.inputs if chain.residual else ():
            readers.pop(value, None)

    def rule(node: Node) -> Sequence[Value] | None:
        return [_fused(graph, chains[node])] if node in chains else None

    graph.rewrite(rule)
    remove_dead_nodes(graph)
    _watch_for_nan(graph)


def _watch_for_nan(graph: Graph) -> None:
    """Test the values through which a NaN could reach a fused ReLU: in most nets, only the input and the weights."""
    reaching: dict[Value, None] = {}
    for node in reversed(graph.nodes):
        may_hide = isinstance(node.op, BiasedConv) and node.op.relu
        if may_hide or (_is_tame(node) and not reaching.keys().isdisjoint(node.outputs)):
            reaching.update(dict.fromkeys(node.inputs))
    graph.role = Role()
    watched = [value for value in reaching if value.size and not (value.producer and _is_tame(value.producer))]
    # Those of the weights come first, so that their sum is part of the preparation.
    watched.sort(key=lambda value: not value.invariant)
    if watched:
        graph.outputs[MAY_HIDE_NAN] = ops.add_all(ops.max(ops.where(abs(x) < _MAX_TAME, 0, 1)) for x in watched)


def _is_tame(node: Node) -> bool:
    if isinstance(node.op, Map):
        formula = node.op.formula
        return _TAME_PRIMITIVES.issuperset(formula.primitives) and all(abs(x) < _MAX_TAME for x in formula.constants)
    return isinstance(node.op, View | Concat | Conv | Pool)


def _follow(conv: Node[Conv], readers: dict[Value, Node]) -> _Chain:
    value = conv.outputs[0]

    def take(fits: Callable[[Node], bool]) -> Node | None:
        nonlocal value
        node = readers.get(value)
        if not (node and isinstance(node.op, Map) and fits(node)):
            return None
        value = node.outputs[0]
        return node

    def is_by_channel(node: Node, primitive: str) -> bool:
        found = affine_op(node)
        return found is not None and (found.primitive, found.axes) == (primitive, (1,))

    return _Chain(
        conv,
        take(lambda node: conv.inputs[1].invariant and is_by_channel(node, "mul")),
        take(lambda node: is_by_channel(node, "add")),
        take(_is_sum),
        take(_is_relu),
    )


def _is_sum(node: Node[Any]) -> bool:
    are_images = len(set(node.inputs)) == 2 and not any(value.made_by(Broadcast) for value in node.inputs)
    return are_images and node.op.formula.primitives == ["add"]


def _is_relu(node: Node[Any]) -> bool:
    return len(node.inputs) == 1 and (node.op.formula.primitives, node.op.formula.constants) == (["max"], (0,))


def _fused(graph: Graph, chain: _Chain) -> Value:
    op, (x, w) = chain.conv.op, chain.conv.inputs
    graph.role = chain.conv.role
    scale, bias = (node and affine_op(node) for node in (chain.scale, chain.bias))
    if scale:
        w = w * ops.broadcast(scale.operand, w.shape, [0])
    # The sum makes a whole vector of zeros, once.
    operands = [x, w, bias.operand if bias else ops.full_like(w, 0, w.shape[:1]) + 0]
    if chain.residual:
        before = (chain.bias or chain.scale or chain.conv).outputs[0]
        operands += [value for value in chain.residual.inputs if value is not before]
    return ops.emit(BiasedConv(op.window, op.groups, op.winograd, chain.relu is not None), *operands)
