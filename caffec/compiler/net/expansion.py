"""Turns one layer into ops, and keeps what later passes need to know of it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from caffec.diagnostics import InternalError
from caffec.ir.description import NetInfo
from caffec.ir.graph import Graph, Node, Port, Role, Value
from caffec.ir.net import Layer
from caffec.layers import LayerSite, layer_types
from caffec.layers.base import Gradients
from caffec.layers.site import ParamResolver


@dataclass(frozen=True)
class ExpandedLayer:
    index: int
    layer: Layer
    bottoms: Sequence[Value]
    tops: Sequence[Value]
    # The rest is for layers that are written in ops.
    nodes: Sequence[Node] = ()
    states: Sequence[Value] = ()
    backward: Callable[..., Gradients] | None = None

    def gradients(self, top_diffs: Sequence[Value]) -> list[Value | None]:
        """For the bottoms and then the params, as far as they have any."""
        result = self.backward(*top_diffs) if self.backward else None
        return [result] if isinstance(result, Value) else list(result or [])


def expand_layer(
    graph: Graph,
    index: int,
    layer: Layer,
    bottoms: Sequence[Value],
    resolve: ParamResolver,
    first_visit: bool,
) -> ExpandedLayer:
    layer_type = layer_types.get(layer.type)
    if layer_type.expand is None:
        raise InternalError(f"the host layer type {layer.type} has no ops")
    for value in () if layer_type.any_size else bottoms:
        value.shape = tuple(map(int, value.shape))
    graph.role = Role(layer)
    start = len(graph.nodes)
    site = LayerSite(layer, index, graph, resolve, first_visit)
    expansion = layer_type.expand(site, *bottoms)
    tops = [expansion.tops] if isinstance(expansion.tops, Value) else list(expansion.tops)
    if len(tops) != len(layer.tops):
        raise layer.problem("wrong-top-count", f"has {len(layer.tops)} tops, but produces {len(tops)}", "top")
    # Blobs are floats, as in Caffe.
    tops = [graph.cast(top, graph.dtype) for top in tops]
    nodes = graph.nodes[start:]
    for node in nodes:
        layer.check_size(node.outputs[0].shape)
    return ExpandedLayer(index, layer, bottoms, tops, nodes, site.states, expansion.backward)


def expand_alone(info: NetInfo, index: int) -> tuple[Graph, ExpandedLayer]:
    """A layer at its declared shapes in a graph of its own, to see what it does. Its params are invariant there."""
    graph = Graph("float64")

    def resolve(position: int, *_: object) -> Port:
        param = info.uses[index][position].param
        graph.input(param.port, param.shape, invariant=True)
        return param.port

    bottoms = [graph.value(shape) for shape in info.bottom_shapes[index]]
    return graph, expand_layer(graph, index, info.net.layers[index], bottoms, resolve, first_visit=False)
