"""From a net with its weights to an ONNX model."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from caffec.compiler.lowering.decompose import DECOMPOSITIONS
from caffec.compiler.net.expand import expand
from caffec.compiler.optimisation.fold import fold
from caffec.compiler.optimisation.simplify import remove_dead_nodes, simplify
from caffec.compiler.passes import Job
from caffec.compiler.rewrites.spelling.draft import Names
from caffec.diagnostics import Diagnostic, quoted
from caffec.export.comparison import constant_blobs, declared_inputs
from caffec.export.onnx.batch import Batch, BatchAxis, Size, candidate_axes
from caffec.export.onnx.image import ImageAxes, SizeIsFixed, image_inputs, other_sizes, with_size
from caffec.export.onnx.regions import expand_region_pooling
from caffec.export.onnx.rules import Operand, OpSite, forms
from caffec.export.onnx.tensors import INPUT, Tensor, floats, needed_for
from caffec.export.onnx.translate import label, translate
from caffec.export.onnx.writer import write_model
from caffec.ir import opset
from caffec.ir.graph import Graph, Kind, Node, Port, Value
from caffec.ir.options import Options
from caffec.ir.sizes import is_traced
from caffec.ir.types import Shape
from caffec.ir.unit import Mode, Unit
from caffec.runtime import segments
from caffec.runtime.net import Net
from caffec.runtime.segments import Segment

# OpenCV 4 reads a file as if each free size were 0, and may then find that these operators do not fit.
_NEED_TRUE_SHAPES = {"Flatten", "Gather", "Gemm", "MatMul", "Reshape", "Size", "Slice", "Tile"}
# These turn such a 0 into 1, which a Concat cannot then join to a 0.
_BROADCASTING = {"Add", "Div", "Equal", "Less", "LessOrEqual", "Max", "Min", "Mul", "Pow", "Sub", "Where"}


@dataclass(eq=False)
class Export:
    """An ONNX graph, and how it corresponds to the net."""

    title: str
    batch: BatchAxis
    # By their names in the file. An input has its blob's name.
    inputs: dict[str, tuple[Tensor, Sequence[Size]]] = field(default_factory=dict)
    outputs: dict[str, tuple[Tensor, Sequence[Size | None]]] = field(default_factory=dict)
    # For each of the net's outputs, its name in the file.
    output_names: dict[str, str] = field(default_factory=dict)
    # For each host layer, by index.
    host_bottoms: dict[int, list[Tensor]] = field(default_factory=dict)
    # Why the batch axis is not free, if it is not.
    fixed_because: str = ""
    # The shapes that the net declares for its inputs, and those of them whose height and width are free.
    declared: dict[str, Shape] = field(default_factory=dict)
    images: Sequence[str] = ()
    # Whether OpenCV 4 would read it with its height and width free.
    is_plain: bool = False

    def model(self) -> Any:
        """The ModelProto."""
        model = write_model(self.title, self.inputs, self.outputs, self.images)
        # An import goes by these for the sizes that are free.
        for name, shape in self.declared.items():
            model.metadata_props.add(key=f"caffec.shape.{name}", value=",".join(map(str, shape)))
        return model


def export_onnx(net: Net) -> Export:
    """The net's outputs as a function of its inputs, with a free batch axis if the net allows one."""
    for host in net.hosts.layers.values():
        if host.layer.bottoms and host.layer.type not in forms:
            message = f"is of type {host.layer.type}, which runs as Python and has no ONNX form"
            raise host.layer.problem("not-exportable", message, "type", help="export the layers before it")
    reason = ""
    for axis in candidate_axes(declared_inputs(net)):
        try:
            return _Converter(net, axis).run()
        except (SizeIsFixed, Diagnostic) as obstacle:
            reason = reason or (obstacle.message if isinstance(obstacle, Diagnostic) else str(obstacle))
    export = _Converter(net, BatchAxis()).run()
    export.fixed_because = reason or "no input has one"
    return export


def export_any_size(net: Net, axis: BatchAxis) -> Export:
    """With a free height and width too, given the batch axis of `export_onnx`. It may raise `SizeIsFixed`."""
    declared, obstacles = declared_inputs(net), []
    inputs = image_inputs(declared)
    if not inputs:
        raise SizeIsFixed("no input is a batch of images")
    for layer in (host.layer for host in net.hosts.layers.values() if host.layer.bottoms):
        raise SizeIsFixed(f"layer {quoted(layer.name)} is made for one height and width")
    # Not at the declared size, at which a layer may take a short cut, as Interp does if nothing changes.
    for size in other_sizes(*declared[inputs[0]][2:]):
        try:
            return _Converter(net, axis, ImageAxes(inputs, declared[inputs[0]][2:], size)).run()
        except Diagnostic as obstacle:
            obstacles.append(obstacle.message)
    raise SizeIsFixed(obstacles[0])


class _Converter:
    def __init__(self, net: Net, axis: BatchAxis, image: ImageAxes | None = None) -> None:
        self.net, self.image = net, image or ImageAxes([], (), ())
        declared = declared_inputs(net)
        self.export = Export(net.graph.name, axis, declared=declared, images=self.image.inputs)
        declared = with_size(declared, self.image.inputs, self.image.size)
        self.names = Names(list(declared))
        # The blobs so far: their shapes at each probe, and their values.
        self.shapes = [axis.shapes(declared, size) for size in axis.probes]
        self.blobs = {name: self._input(name, [shapes[name] for shapes in self.shapes]) for name in declared}
        self.batch = Batch(axis, self.image, self.export.inputs)
        # The tops of host layers, whose sizes depend on the data.
        self.ragged: dict[str, tuple[Tensor, list[Size | None]]] = {}

    def run(self) -> Export:
        net = self.net
        for name, array in constant_blobs(net).items():
            self.blobs[name] = Operand(floats(array), array.shape, array.shape)
            for shapes in self.shapes:
                shapes[name] = array.shape
        for segment in segments.cut(net.graph, net.hosts.layers, net.hosts.layers, net.all_layers, net.graph.outputs):
            self._refuse_ragged(segment)
            if segment.on_host:
                self._host(segment.layers[0])
            else:
                self._compiled(segment)
        for blob in net.graph.outputs:
            # An output that overwrote an input cannot have its name.
            name = self.export.output_names[blob] = self.names.fresh(
                f"{blob}_out" if blob in self.export.inputs else blob
            )
            value = self.blobs.get(blob)
            self.export.outputs[name] = (value.whole(self.batch), value.shape) if value else self.ragged[blob]
        if not self.export.outputs:
            raise Diagnostic("not-exportable", "the net has no outputs to export")
        used = {tensor.op for tensor in needed_for([tensor for tensor, _ in self.export.outputs.values()])}
        misjoins = self.image.has_conditions or ("Concat" in used and used & _BROADCASTING)
        self.export.is_plain = not (misjoins or used & _NEED_TRUE_SHAPES)
        return self.export

    def _input(self, name: str, shapes: Sequence[Shape]) -> Operand:
        tensor, shape = Tensor(INPUT, label=name), self.export.batch.merge([*map(self.image.freed, shapes)])
        self.export.inputs[name] = tensor, shape
        return Operand(tensor, shape, shape)

    def _compiled(self, segment: Segment) -> None:
        graphs = [_expanded(self.net, segment, shapes) for shapes in self.shapes]
        for graph in graphs if self.image.inputs else ():
            self.image.free_graph(graph)
        if len({(len(graph.nodes), len(graph.outputs)) for graph in graphs}) > 1:
            raise SizeIsFixed("the net's layers do other work at another batch size")
        given = {Port(Kind.BLOB, name): value for name, value in self.blobs.items()}
        for param in self.net.info.params:
            if param.port in graphs[0].inputs:
                given[param.port] = Operand(floats(self.net.weights.data(param).read()), param.shape, param.shape)
        states = self._expose_states(graphs, given)
        for port, value in translate(graphs, given, self.batch).items():
            if port.kind is Kind.BLOB:
                self.blobs[port.name] = value
            else:
                self.export.outputs[self.names.fresh(f"{states[port]}_out")] = value.whole(self.batch), value.shape

    def _expose_states(self, graphs: Sequence[Graph], given: dict[Port, Operand]) -> dict[Port, str]:
        """ONNX keeps nothing between runs, so what a recurrent layer carries over becomes an input and an output."""
        names = {}
        for port in graphs[0].inputs:
            if port.kind is Kind.STATE:
                index, number = port.name.split("/")
                names[port] = self.names.fresh(f"{self.net.graph.layers[int(index)].name}_state{number}")
                given[port] = self._input(names[port], [graph.inputs[port].shape for graph in graphs])
        return names

    def _host(self, index: int) -> None:
        layer = self.net.graph.layers[index]
        site = OpSite([self.blobs[name] for name in layer.bottoms], (), self.batch)
        self.export.host_bottoms[index] = [operand.whole(self.batch) for operand in site.operands]
        tops = forms.get(layer.type)(self.net.hosts.layers[index], site)
        for name, top, shape in zip(layer.tops, tops, self.net.info.top_shapes[index], strict=True):
            label(top, layer)
            self.blobs.pop(name, None)
            self.ragged[name] = top, [None] * len(shape)

    def _refuse_ragged(self, segment: Segment) -> None:
        for layer in (self.net.graph.layers[index] for index in segment.layers):
            for name in self.ragged.keys() & layer.bottoms:
                message = f"reads {quoted(name)}, whose size depends on the data, so it cannot be exported to ONNX"
                raise layer.problem("not-exportable", message, help="export the layers before it")


def _expanded(net: Net, segment: Segment, shapes: dict[str, Shape]) -> Graph:
    """The ops that give a range's results. Notes the shapes of its blobs in `shapes`."""
    unit = Unit(Mode.FORWARD, segment.layers, segment.inputs(shapes), segment.results)
    graph = Graph("float32")
    job = Job(net.info, unit, net.programs.table, Options(), None)
    expand.run(graph, job)
    graph.outputs = {port: x for port, x in graph.outputs.items() if port.kind in (Kind.BLOB, Kind.STATE)}
    expand_region_pooling(graph)
    graph.rewrite(_decompose)
    if is_traced(unit.inputs):
        # `simplify` would merge two ops whose sizes agree only at the size being traced.
        remove_dead_nodes(graph)
    else:
        simplify.run(graph, job)
    fold.run(graph, job)
    shapes.update({name: value.shape for name, value in job.blobs.items()})
    return graph


def _decompose(node: Node) -> list[Value] | None:
    """The composite ops that the reference engine cannot evaluate on constants, or that ONNX's own do not cover."""
    op = node.op
    unusual = isinstance(op, opset.LRN) and min(op.alpha, op.beta) <= 0
    if type(op) in DECOMPOSITIONS and (unusual or node.outputs[0].invariant):
        return [DECOMPOSITIONS[type(op)](op, *node.inputs)]
    return None
