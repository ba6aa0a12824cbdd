"""Walks a net once at its declared shapes, to learn its blobs and params and to find its errors."""

from collections.abc import Callable, Sequence

from caffec.compiler.net.expansion import expand_layer
from caffec.compiler.net.params import ParamTable
from caffec.garbage import collection_paused
from caffec.ir.description import NetInfo
from caffec.ir.graph import Graph, Port
from caffec.ir.net import LayerGraph
from caffec.ir.types import Shape
from caffec.layers import layer_types
from caffec.proto import Message

# Of the forward pass, before any optimisation.
MAX_OPS = 500_000

# Given a host layer's index and its bottoms' shapes: the shapes of its tops, and of its params.
HostProbe = Callable[[int, Sequence[Shape]], tuple[Sequence[Shape], Sequence[Shape]]]


@collection_paused()
def describe(net: LayerGraph, dtype: str, probe: HostProbe) -> NetInfo:
    info, table, ops = NetInfo(net), ParamTable(), 0
    for index, layer in enumerate(net.layers):
        bottoms = tuple(info.blob_shapes[name] for name in layer.bottoms)
        info.uses.append([])
        scratch = Graph(dtype)
        tops = _visit(info, table, index, bottoms, scratch, probe)
        ops += len(scratch.nodes)
        layer.check_limit(ops, MAX_OPS, "brings the net to {} ops")
        for shape in tops:
            layer.check_size(shape)
        if len(layer.message.param) > len(info.uses[index]):
            message = f"has {len(layer.message.param)} param entries for {len(info.uses[index])} blobs"
            raise layer.problem("too-many-params", message, "param", len(info.uses[index]))
        info.bottom_shapes.append(bottoms)
        info.top_shapes.append(tuple(tops))
        info.blob_shapes.update(zip(layer.tops, tops, strict=True))
    info.params = list(table.params.values())
    return info


def _visit(
    info: NetInfo, table: ParamTable, index: int, bottoms: Sequence[Shape], scratch: Graph, probe: HostProbe
) -> Sequence[Shape]:
    layer = info.net.layers[index]

    def declare(position: int, shape: Shape, filler: Message | float, learnable: bool) -> Port:
        layer.check_size(shape)
        use = table.declare(layer, position, shape, filler, learnable)
        info.uses[index].append(use)
        scratch.input(use.param.port, use.param.shape)
        return use.param.port

    if layer_types.get(layer.type).expand:
        values = [scratch.value(shape) for shape in bottoms]
        return [top.shape for top in expand_layer(scratch, index, layer, values, declare, first_visit=True).tops]
    tops, param_shapes = probe(index, bottoms)
    for position, shape in enumerate(param_shapes):
        declare(position, shape, 0.0, True)
    return tops
