"""`Net.reshape`: carries new input shapes through the net, and compiles nothing."""

from caffe._live.net import LiveNet
from caffec.compiler.expand import expand
from caffec.compiler.unit import Job, Mode, Program, Unit
from caffec.ir.graph import Graph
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
            program = Program(Graph(net.options.dtype), Graph(net.options.dtype))
            expand.run(program.graph, Job(net.info, unit, net.compiler.table, net.options, None, program))
            for name, shape in program.blob_shapes.items():
                net.blobs[name].resize(shape)
