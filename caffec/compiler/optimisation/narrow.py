"""For bf16 and fp16: stores the operands of convolutions and matrix products in 16 bits. No layer knows of it.

It only adds casts, which `fuse-casts` then takes into the loops beside them. All arithmetic but the products stays in
float32, and so do all ports: blobs, the loss, weights, gradients, history and statistics.
"""

from collections.abc import Sequence

from caffec.compiler.optimisation.simplify import remove_dead_nodes
from caffec.compiler.passes import Job, graph_pass, no_dead_nodes
from caffec.diagnostics import Diagnostic
from caffec.ir import ops
from caffec.ir.graph import Graph, Node, Section, Value
from caffec.ir.opset import Broadcast, Cast, Concat, ConvDataGrad, Convolution, Map, Matmul, MaxPool, View
from caffec.ir.options import HALF_PRECISIONS
from caffec.ir.unit import Mode


@graph_pass("narrow", ensures=[no_dead_nodes])
def narrow(graph: Graph, job: Job) -> None:
    half = HALF_PRECISIONS.get(job.options.precision)
    if half is None:
        return
    if not (job.table.stores_halves and graph.dtype == "float32"):
        advice = "give --gpu or --backend cuda, or choose another precision"
        raise Diagnostic("bad-option", f"{job.options.precision} is for float32 nets on a GPU", help=advice)
    if half == "float16" and job.unit.mode is not Mode.FORWARD:
        advice = "train with --precision bf16 or tf32"
        raise Diagnostic("inference-only", "fp16 is for inference, since small gradients would vanish", help=advice)
    images = _operands_of_convolutions(graph) | _shared_gradients(graph)

    def narrowed(x: Value) -> Value:
        node = x.producer
        if node and isinstance(node.op, Cast) and node.inputs[0].dtype == half:
            return node.inputs[0]
        if x not in copies:
            is_view = node and isinstance(node.op, View)
            copies[x] = ops.emit(node.op, narrowed(node.inputs[0])) if node and is_view else ops.cast(x, half)
        return copies[x]

    def rule(node: Node) -> Sequence[Value] | None:
        is_rounded = node.outputs[0] in images
        if isinstance(node.op, Convolution | Matmul) or (is_rounded and isinstance(node.op, MaxPool | Concat)):
            results = graph.add(node.op, *map(narrowed, node.inputs))
        elif is_rounded and isinstance(node.op, Map):
            results = list(map(narrowed, graph.add(node.op, *node.inputs)))
        else:
            return None
        return [ops.cast(value, graph.dtype) if value.dtype == half else value for value in results]

    copies: dict[Value, Value] = {}
    graph.rewrite(rule)
    remove_dead_nodes(graph)


def _operands_of_convolutions(graph: Graph) -> set[Value]:
    """Also those that are pooled or joined on the way. All their readers get the one rounded copy."""
    images: set[Value] = set()
    for node in reversed(graph.nodes):
        if isinstance(node.op, Convolution) or (node.outputs[0] in images and isinstance(node.op, MaxPool | Concat)):
            images.update(value for value in node.inputs if not value.invariant)
    return images


def _shared_gradients(graph: Graph) -> set[Value]:
    """Those made from a convolution's that have several readers, and so are stored, as one behind a ReLU's mask is."""
    users, gradients, shared = graph.users(), set[Value](), set[Value]()
    for node in (node for node in graph.nodes if node.role.section is Section.BACKWARD):
        is_derived = isinstance(node.op, Map) and not gradients.isdisjoint(node.inputs)
        if is_derived or isinstance(node.op, ConvDataGrad):
            gradients.update(node.outputs)
        # A map of one image is computed again in each of its readers.
        if is_derived and sum(not value.made_by(Broadcast) for value in node.inputs) > 1:
            shared.update(value for value in node.outputs if len(users[value]) > 1)
    return shared
