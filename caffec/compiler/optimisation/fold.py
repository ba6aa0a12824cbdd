"""Folds chains of invariant scales and shifts, such as bias, BatchNorm and Scale at inference, into one of each."""

from collections.abc import Sequence
from typing import NamedTuple

from caffec.compiler.optimisation.simplify import remove_dead_nodes
from caffec.compiler.passes import Job, graph_pass, no_dead_nodes
from caffec.compiler.rewrites.affine import Affine, affine_op, unreshaped
from caffec.ir import ops
from caffec.ir.graph import Graph, Node, Value
from caffec.ir.opset import Convolution, Matmul, QuantisedConv


class _Chain(NamedTuple):
    """An affine map of `base`, laid along `axes`."""

    base: Value
    axes: tuple[int, ...]
    affine: Affine[Value]

    def can_take(self, primitive: str) -> bool:
        """Scaling a shift spoils an exact cancellation, as of an image and its mean. A product has none to spoil."""
        source = unreshaped(self.base).producer
        is_product = source is not None and isinstance(source.op, Convolution | QuantisedConv | Matmul)
        return primitive != "mul" or self.affine.shift is None or is_product

    def emit(self) -> Value:
        result, shape = self.base, self.base.shape
        if self.affine.scale:
            result = result * ops.broadcast(self.affine.scale, shape, self.axes)
        if self.affine.shift:
            result = result + ops.broadcast(self.affine.shift, shape, self.axes)
        return result


@graph_pass("fold", ensures=[no_dead_nodes], optimisation=True)
def fold(graph: Graph, job: Job) -> None:
    users, observed = graph.users(), set(graph.outputs.values())
    # The chains that may still grow, by the value that they end in.
    chains: dict[Value, _Chain] = {}

    def rule(node: Node) -> Sequence[Value] | None:
        found = affine_op(node)
        if found is None:
            return None
        primitive, operand, axes = found
        x, result = node.inputs[0], node.outputs[0]
        grows = x in chains and chains[x].axes == axes and chains[x].can_take(primitive)
        chain = chains[x] if grows else _Chain(x, axes, Affine())
        chain = chain._replace(affine=chain.affine.then(primitive, operand))
        replacement = chain.emit() if grows else None
        if len(users[result]) == 1 and result not in observed:
            chains[replacement or result] = chain
        return [replacement] if replacement else None

    graph.rewrite(rule)
    remove_dead_nodes(graph)
