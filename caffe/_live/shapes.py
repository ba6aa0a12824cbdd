"""`Net.reshape`: carries new input shapes through the net, and compiles nothing."""

from caffe._live.net import LiveNet
from caffec.compiler.unit import Mode, Unit
from caffec.runtime import segments


def propagate_shapes(net: LiveNet) -> None:
    for segment in segments.cut(net.graph, net.hosts.layers, net.all_layers, ()):
        for index in segment.layers if segment.on_host else segment.sources:
            layer = net.graph.layers[index]
            shapes = net.hosts.opened(index).reshape([net.blobs[name].shape for name in layer.bottoms])
            for name, shape in zip(layer.tops, shapes or (), strict=False):
                net.blobs[name].resize(tuple(shape))
        if not segment.on_host:
            unit = Unit(Mode.FORWARD, segment.layers, tuple((name, net.blobs[name].shape) for name in segment.reads))
            for name, shape in net.expanded(unit).blob_shapes.items():
                net.blobs[name].resize(shape)
