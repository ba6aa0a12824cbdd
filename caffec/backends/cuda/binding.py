"""From nodes to the calls that run them."""

from collections.abc import Callable, Sequence

from caffec.backends.cuda.context import Call, Context
from caffec.backends.cuda.kernels.formulas import BoundMap, reduce
from caffec.backends.cuda.tensor import Tensor
from caffec.ir.graph import Node, Value
from caffec.ir.kernels import KernelTable, kernel_nodes
from caffec.ir.opset import Map, Moments, Reduce


def bind(
    context: Context, table: KernelTable, nodes: Sequence[Node], tensor: Callable[[Value], Tensor]
) -> dict[Node, list[Call]]:
    """A map on the results of the reduction before it, as in BatchNorm, runs in that one's kernel and has no calls."""
    nodes = kernel_nodes(nodes)
    calls: dict[Node, list[Call]] = {}
    for node, following in zip(nodes, [*nodes[1:], None], strict=False):
        if node in calls:
            continue
        tensors = [tensor(value) for value in (*node.inputs, *node.outputs)]
        if isinstance(node.op, Reduce | Moments) and following and (then := _epilogue(node, following, tensor)):
            calls[node], calls[following] = list(reduce(context, node.op, *tensors, then=then)), []
        else:
            calls[node] = list(table.kernel_of(node).bind(context, node.op, *tensors))
    return calls


def _epilogue(reduction: Node, node: Node, tensor: Callable[[Value], Tensor]) -> BoundMap | None:
    """Other threads are still reducing when it runs, so it must touch nothing of theirs. Only addresses tell that."""
    if not (isinstance(node.op, Map) and node.outputs[0].shape == reduction.outputs[0].shape):
        return None
    operands, results = [*map(tensor, reduction.inputs)], [*map(tensor, reduction.outputs)]
    inputs, outputs = [*map(tensor, node.inputs)], [*map(tensor, node.outputs)]
    spoils_operand = any(output.overlaps(operand) for output in outputs for operand in operands)
    is_elementwise = all(x == result or not x.overlaps(result) for x in inputs + outputs for result in results)
    is_related = not set(inputs).isdisjoint(results)
    return BoundMap(node.op.formula, inputs, outputs) if is_related and is_elementwise and not spoils_operand else None
