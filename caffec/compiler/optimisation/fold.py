"""Folds chains of invariant scales and shifts, such as bias, BatchNorm and Scale at inference, into one of each."""

from collections.abc import Sequence
from typing import NamedTuple

from caffec.compiler.optimisation.simplify import remove_dead_nodes
from caffec.compiler.passes import Job, graph_pass, no_dead_nodes
from caffec.ir import ops
from caffec.ir.graph import Graph, Node, Value
from caffec.ir.opset import Broadcast, Convolution, Map, Matmul, Reshape


class _Affine(NamedTuple):
    """base * scale + shift, with both laid along `axes`."""

    base: Value
    axes: tuple[int, ...]
    scale: Value | None = None
    shift: Value | None = None

    def can_take(self, primitive: str) -> bool:
        """Scaling a shift spoils an exact cancellation, as of an image and its mean. A product has none to spoil."""
        source = self.base.producer
        while source and isinstance(source.op, Reshape):
            source = source.inputs[0].producer
        is_product = source is not None and isinstance(source.op, Convolution | Matmul)
        return primitive != "mul" or self.shift is None or is_product

    def then(self, primitive: str, operand: Value) -> "_Affine":
        if primitive in ("add", "sub"):
            term = operand if primitive == "add" else -operand
            return self._replace(shift=self.shift + term if self.shift else term)
        scale = self.scale * operand if self.scale else operand
        return self._replace(scale=scale, shift=self.shift * operand if self.shift else None)

    def emit(self) -> Value:
        result, shape = self.base, self.base.shape
        if self.scale:
            result = result * ops.broadcast(self.scale, shape, self.axes)
        if self.shift:
            result = result + ops.broadcast(self.shift, shape, self.axes)
        return result


@graph_pass("fold", ensures=[no_dead_nodes], optimisation=True)
def fold(graph: Graph, job: Job) -> None:
    users, observed = graph.users(), set(graph.outputs.values())
    # The chains that may still grow, by the value that they end in.
    chains: dict[Value, _Affine] = {}

    def rule(node: Node) -> Sequence[Value] | None:
        step = _affine_step(node)
        if step is None:
            return None
        primitive, operand, axes = step
        x, result = node.inputs[0], node.outputs[0]
        grows = x in chains and chains[x].axes == axes and chains[x].can_take(primitive)
        chain = (chains[x] if grows else _Affine(x, axes)).then(primitive, operand)
        replacement = chain.emit() if grows else None
        if len(users[result]) == 1 and result not in observed:
            chains[replacement or result] = chain
        return [replacement] if replacement else None

    graph.rewrite(rule)
    remove_dead_nodes(graph)


def _affine_step(node: Node) -> tuple[str, Value, tuple[int, ...]] | None:
    """Recognises `x + c`, `x - c` and `x * c`, where c is an invariant broadcast and x is not invariant."""
    if not isinstance(node.op, Map) or len(node.inputs) != 2:
        return None
    x, c = node.inputs
    primitives, source = node.op.formula.primitives, c.producer
    if primitives not in (["add"], ["sub"], ["mul"]) or x.invariant or not c.invariant:
        return None
    if source is None or not isinstance(source.op, Broadcast):
        return None
    return primitives[0], source.inputs[0], source.op.axes
