"""Chooses the packed weights that a training net keeps from one pass to the next, and has the update write them."""

from collections import defaultdict
from typing import NamedTuple

from caffec.compiler.passes import Job
from caffec.ir.graph import Graph, Kind, Node, Port, Value
from caffec.ir.opset import Packing, View
from caffec.ir.sizes import smaller
from caffec.ir.unit import Mode
from caffec.layers import layer_types

# Packing takes as long as a few dozen pixels' products. With many more pixels, the time saved is not worth the memory.
_MAX_PIXELS = 1024
_MAX_BYTES = 16 << 20


class Kept(NamedTuple):
    param: Port
    # The views that lead from the param, and then its `Packing`.
    chain: list[Node]

    @property
    def packed(self) -> Value:
        return self.chain[-1].outputs[0]


def packings_to_keep(graph: Graph, job: Job) -> list[Kept]:
    """In a step; and in the passes of an `iter_size`, where the preparation packs once for them all."""
    accumulates = job.unit.mode is Mode.GRADIENTS and job.solver is not None and job.solver.iter_size > 1
    if not (job.unit.mode is Mode.STEP or accumulates) or _may_edit_weights(job):
        return []
    params = {value: port for port, value in graph.inputs.items() if port.kind is Kind.PARAM}
    users, kept = graph.users(), []
    for node in graph.nodes:
        if isinstance(node.op, Packing):
            chain, packed = [node], node.outputs[0]
            while (view := chain[0].inputs[0].producer) and isinstance(view.op, View):
                chain.insert(0, view)
            port = params.get(chain[0].inputs[0])
            if port and packed.nbytes <= _MAX_BYTES and _pixels(users[packed][0]) <= _MAX_PIXELS:
                kept.append(Kept(port, chain))
    return kept


def _pixels(product: Node) -> int:
    """How many times it uses each weight. With a stride, that is on the side of the smaller image."""
    return smaller(*(image.size // image.shape[1] for image in (product.inputs[0], product.outputs[0])))


def _may_edit_weights(job: Job) -> bool:
    """A Python layer may do so in the middle of a pass, and in Caffe the layers after it then see the edit."""
    types = (layer_types.get(layer.type) for layer in job.info.net.layers)
    return any(each.host and not each.is_source for each in types)


def repack(graph: Graph, kept: dict[Port, Kept]) -> None:
    """Give each port its next value right after the update of its param, while that is in cache."""
    following: dict[Node | None, list[Node]] = defaultdict(list)
    nodes, graph.nodes = graph.nodes, []
    for port, (param, chain) in kept.items():
        if (value := graph.outputs.get(param)) and (update := value.producer):
            for node in chain:
                (value,) = graph.append(Node(node.op, [value], [], update.role, node.engine))
            following[update] += graph.nodes[-len(chain) :]
            graph.outputs[port] = value
    graph.nodes = [each for node in nodes for each in (node, *following[node])]
