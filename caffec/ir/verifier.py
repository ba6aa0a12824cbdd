"""What must be true of a graph after every pass, and of a plan's net and programs before anything runs them."""

import math
from typing import Any

from caffec.diagnostics import InternalError
from caffec.ir.description import NetInfo
from caffec.ir.graph import ITERATION, LOSS, RANDOM_KEY, RATE, Graph, Kind, Node, Port, Storage, Value
from caffec.ir.kernels import KernelTable, needs_kernel
from caffec.ir.layout import row_major
from caffec.ir.memory import can_overwrite, last_uses
from caffec.ir.net import MAX_AXES, MAX_ELEMENTS, TEST, TRAIN
from caffec.ir.opset import (
    AccumulatingMap,
    AvePoolGrad,
    Cast,
    Concat,
    ConvDataGrad,
    Convolution,
    ConvWeightGrad,
    HostCall,
    Map,
    MaxPoolGrad,
    Moments,
    Pool,
    Reduce,
    View,
)
from caffec.ir.program import Shapes
from caffec.ir.types import HALF_TYPES, ITEMSIZES, REAL_TYPES, Shape
from caffec.ir.unit import Mode, Unit
from caffec.ir.window import Window


def _require(condition: object, complaint: str, node: Node | None = None) -> None:
    if not condition:
        raise InternalError(f"{node.op} {complaint}" if node else complaint)


def verify(graph: Graph) -> None:
    """Every value is defined once, before its uses, with the shape and type that its op gives it."""
    defined = set(graph.inputs.values())
    for node in graph.nodes:
        _require(defined.issuperset(node.inputs), "reads a value that is not defined before it", node)
        expected = node.infer()
        _require([x.shape for x in node.outputs] == [x for x, _ in expected], "has outputs of the wrong shapes", node)
        _require([x.dtype for x in node.outputs] == [x for _, x in expected], "has outputs of the wrong types", node)
        own = all(value not in defined and value.producer is node for value in node.outputs)
        _require(own, "defines a value that is not its own", node)
        defined.update(node.outputs)
    for port, value in graph.outputs.items():
        _require(value in defined, f"the output {port.name} is not defined")
        if port.is_variable and (old := graph.inputs.get(port)):
            _require((old.shape, old.dtype) == (value.shape, value.dtype), f"the variable {port.name} changes shape")


def verify_kernels(graph: Graph, table: KernelTable) -> None:
    """Each kernel of a specialised graph gets what it asks for, and every value lies inside its storage."""
    for value in _values(graph):
        _verify_value(value)
    parts: set[Value] = set()
    for node in graph.nodes:
        _verify_node(node, table, graph.dtype)
        for part in node.inputs if isinstance(node.op, Concat) else ():
            is_free = part.producer and not part.made_by(View) and part not in parts
            _require(is_free and part.layout.order == node.outputs[0].layout.order, "cannot hold its parts", node)
            parts.add(part)
    for port, value in [*graph.inputs.items(), *graph.outputs.items()]:
        is_whole = (
            value.layout.dense and not value.made_by(View) and (value.storage.variable == port or not port.is_variable)
        )
        in_order = port.keeps_order or value.layout.order == row_major(value.rank)
        _require(is_whole and in_order, f"the port {port.name} is not a whole array")


def verify_net(info: NetInfo) -> None:
    """The layers, blobs and params of a description name and fit one another."""
    net, shapes = info.net, dict[str, Shape]()
    for layer, bottoms, tops, uses in zip(net.layers, info.bottom_shapes, info.top_shapes, info.uses, strict=True):
        _require([shapes.get(name) for name in layer.bottoms] == list(bottoms), f"{layer.name} has other bottoms")
        shapes.update(zip(layer.tops, tops, strict=True))
        counts = [len(layer.message.bottom), len(layer.tops), max(len(layer.message.top), len(layer.tops))]
        _require([len(layer.bottoms), len(layer.loss_weights), len(tops)] == counts, f"{layer.name} has other blobs")
        _require(layer.phase in (TRAIN, TEST), f"{layer.name} has no phase")
        _require(set(layer.aliases) <= set(layer.tops) and set(layer.written) <= set(shapes), "an alias is no blob")
        for shape in (*tops, *(use.shape for use in uses), *(use.param.shape for use in uses)):
            _verify_shape(shape)
            _require(len(shape) <= MAX_AXES, f"{shape} has too many axes")
        for use in uses:
            _require(math.prod(use.shape) == math.prod(use.param.shape), f"{layer.name} has a param of another size")
            _require(use.param.owner is layer or not use.owned, f"{layer.name} does not own {use.param.key}")
    owned = [use.param.key for uses in info.uses for use in uses if use.owned]
    _require(owned == [param.key for param in info.params] == list(dict.fromkeys(owned)), "a param has not one owner")
    named = {*net.outputs, *net.sharing, *(name for names in net.sharing.values() for name in names)}
    _require(named <= set(shapes), "the net names a blob that it lacks")


def verify_interface(graph: Graph, shapes: Shapes, unit: Unit, info: NetInfo) -> None:
    """A specialised graph takes only what a run of the unit is given, and gives what the runtime can take."""
    given = {Port(Kind.BLOB, name): shape for name, shape in unit.inputs}
    given |= {Port(Kind.DIFF, name): shape for name, shape in unit.seeds}
    given |= {RATE: (), ITERATION: ()} if unit.mode in (Mode.STEP, Mode.UPDATE) else {}
    if unit.mode not in (Mode.BACKWARD, Mode.UPDATE):
        given |= {RANDOM_KEY: (2,), LOSS: ()} if unit.earlier else {RANDOM_KEY: (2,)}
    for port, value in graph.inputs.items():
        _require(port.is_variable or given.get(port) == value.shape, f"the input {port.name} is not the one given")
    blobs = dict(shapes.blobs)
    for port, value in graph.outputs.items():
        is_repacked = unit.mode is Mode.STEP and port in graph.inputs
        is_read_only = port.kind is Kind.CONSTANT or (port.kind is Kind.DERIVED and not is_repacked)
        _require(not is_read_only, f"the {port.kind} {port.name} is written")
        shape = {Kind.BLOB: blobs.get(port.name), Kind.CONTROL: (), Kind.CHECK: ()}.get(port.kind, value.shape)
        _require(value.shape == shape, f"the output {port.name} has another shape")
    _verify_ports(graph, info)
    for port, check in graph.checks.items():
        is_about_a_layer = 0 <= check.layer < len(info.net.layers)
        _require(port.kind is Kind.CHECK and port in graph.outputs and is_about_a_layer, "a check is about nothing")
    _require(set(blobs) <= set(info.blob_shapes), "the program names a blob that the net lacks")
    taped = [each.layer for each in shapes.recorded]
    _require(len(set(taped)) == len(taped) and all(index in unit.layers for index in taped), "tapes another layer")
    _verify_calls([node for node in graph.nodes if isinstance(node.op, HostCall)], unit, info)


def verify_preparation(graph: Graph, info: NetInfo) -> None:
    """It may read params in a mapped file, so it must never write one."""
    _require(all(port.is_variable for port in graph.inputs), "a preparation reads what only a run is given")
    _require(all(port.kind is Kind.DERIVED for port in graph.outputs), "a preparation writes what is not derived")
    _require(bool(graph.nodes) == bool(graph.outputs), "a preparation derives nothing")
    _require(not any(isinstance(node.op, HostCall) for node in graph.nodes), "a preparation calls a host layer")
    _verify_ports(graph, info)


def _verify_ports(graph: Graph, info: NetInfo) -> None:
    params = {param.key: param.shape for param in info.params}
    for port, value in [*graph.inputs.items(), *graph.outputs.items()]:
        if port.kind not in (Kind.CONSTANT, Kind.DERIVED, Kind.TAPE):
            dtype = "uint32" if port == RANDOM_KEY else graph.dtype
            _require(value.dtype == dtype, f"the {port.kind} {port.name} has another type")
        if port.kind in (Kind.PARAM, Kind.GRADIENT, Kind.HISTORY):
            key = port.name.rpartition("/")[0] if port.kind is Kind.HISTORY else port.name
            _require(params.get(key) == value.shape, f"the {port.kind} {port.name} fits no param")


def _verify_calls(nodes: list[Node[Any]], unit: Unit, info: NetInfo) -> None:
    """A host layer is user code, which is owed the blobs that it was set up with, and forward before backward."""
    seen = {each.layer: (each.bottoms, each.tops) for each in unit.recorded}
    for node in nodes:
        call, operands = node.op, tuple(value.shape for value in node.inputs)
        is_in_unit = call.layer in unit.layers or (call.backward and call.layer in unit.earlier)
        _require(is_in_unit and info.net.layers[call.layer].engine == "host", "calls no host layer", node)
        layer = info.net.layers[call.layer]
        if not call.backward:
            declared = info.bottom_shapes[call.layer], info.top_shapes[call.layer]
            _require(layer.bottoms and operands == declared[0], "has other bottoms than its layer", node)
            seen[call.layer] = operands, call.shapes
            continue
        _require(call.layer in seen and set(call.rereads) <= {*layer.bottoms, *layer.tops}, "has no forward", node)
        bottoms, tops = seen[call.layer]
        wanted = tuple(shape for shape, wants in zip(bottoms, info.backward.bottoms[call.layer], strict=True) if wants)
        _require(set(call.edits) <= set(layer.bottoms), "edits no bottom", node)
        wanted += tuple(bottoms[layer.bottoms.index(name)] for name in call.edits)
        fits = operands[: len(tops)] == tops and len(operands) == len(tops) + len(call.rereads)
        _require(fits and call.shapes == wanted, "has other gradients than its layer", node)


def verify_memory(graph: Graph) -> None:
    """Every storage lies inside the arena, and no two that are live at once overlap."""
    ends, live = last_uses(graph), {value.storage for value in graph.inputs.values() if not value.storage.variable}
    for value in _values(graph):
        storage = value.storage
        _require(_end_in_bytes(value) <= storage.size, f"a value of shape {value.shape} overruns its storage")
        _require(storage.variable or storage.offset + storage.size <= graph.arena_size, "a storage overruns the arena")
    _require(not any(_overlap(a, b) for a in live for b in live if a is not b), "two inputs overlap")
    for position, node in enumerate(graph.nodes):
        for value in node.outputs:
            storage = value.storage
            if storage.variable or storage in live or isinstance(node.op, View):
                continue
            for other in [other for other in live if _overlap(storage, other)]:
                is_donor = ends[other] == position and other.offset == storage.offset
                _require(is_donor and can_overwrite(node, other, value), "writes over a value that is live", node)
            live.add(storage)
        live = {storage for storage in live if ends.get(storage, -1) > position}


def _values(graph: Graph) -> list[Value]:
    return [*graph.inputs.values(), *(output for node in graph.nodes for output in node.outputs)]


def _overlap(a: Storage, b: Storage) -> bool:
    return a.offset < b.offset + b.size and b.offset < a.offset + a.size


def _verify_shape(shape: Shape) -> None:
    _require(all(type(size) is int and size >= 0 for size in shape), f"{shape} is not a shape")
    _require(math.prod(size or 1 for size in shape) <= MAX_ELEMENTS, f"a value of shape {shape} is too large")


def _verify_value(value: Value) -> None:
    shape = value.shape
    _verify_shape(shape)
    _require(sorted(value.layout.order) == list(range(len(shape))), f"{value.layout.order} does not order {shape}")
    _require(_end_in_bytes(value) <= value.storage.size, f"a value of shape {shape} overruns its storage")


def _verify_node(node: Node, table: KernelTable, dtype: str) -> None:
    values = [*node.inputs, *node.outputs]
    if needs_kernel(node):
        kernel = table.engine(node.engine).kernels.loaded().get(node.pattern)
        _require(kernel and kernel.accepts(node), f"has no kernel on the engine {node.engine}", node)
        _require(all(value.size for value in values) or not node.outputs[0].size, "reads an empty value", node)
        is_converting = isinstance(node.op, Cast)
        _require(is_converting or {x.dtype for x in values} & set(REAL_TYPES) <= {dtype}, "has another type", node)
        has_halves = any(x.dtype in HALF_TYPES for x in values)
        _require(is_converting or table.stores_halves or not has_halves, "has a type that no kernel reads", node)
    else:
        _require(not node.tail, "cannot lead a region", node)
    for op, count in [(node.op, len(node.operands) - 1), *node.tail]:
        if isinstance(op, Map | Reduce | Moments):
            carried = op.accumulators + 1 if isinstance(op, AccumulatingMap) else 0
            _require(op.formula.is_valid(count + 1 + carried), "has a broken formula", node)
    if isinstance(node.op, Convolution | Pool):
        _verify_window(node, node.op.window)
    needs, output_need = table.needs(node)
    pairs = [*zip(needs, node.inputs, strict=True), *((output_need, value) for value in node.outputs)]
    orders = {value.rank: value.layout.order for value in node.outputs}
    if isinstance(node.op, HostCall):
        orders = {rank: row_major(rank) for rank in orders}
    elif output_need.order is not None:
        orders[len(output_need.order)] = output_need.order
    in_order = all(value.layout.order == orders[value.rank] for value in node.outputs)
    _require(
        in_order and all(need.met_by(x.layout) for need, x in pairs), "is given a layout that it cannot take", node
    )


def _verify_window(node: Node, window: Window) -> None:
    """Kernels index the padded image with 32 bits."""
    image, response = node.inputs[0], node.inputs[1] if isinstance(node.op, ConvWeightGrad) else node.outputs[0]
    if isinstance(node.op, ConvDataGrad | MaxPoolGrad | AvePoolGrad):
        image, response = response, image
    _require(min(window.pad, default=0) >= 0, "has a negative pad", node)
    _require(max(window.stride + window.dilation, default=0) <= MAX_ELEMENTS, "has too long a stride", node)
    widths = window.padding(image.shape[2:], response.shape[2:])
    padded = [size + sum(width) for size, width in zip(image.shape[2:], widths, strict=True)]
    _require(max(padded, default=0) <= MAX_ELEMENTS, "has windows too far from the image", node)
    if isinstance(node.op, Pool):
        # A window that lies past the image is never stored.
        axes = zip(padded, image.shape[2:], window.pad, window.kernel, strict=True)
        padded = [min(reach, size + 2 * pad + kernel) for reach, size, pad, kernel in axes]
    _verify_shape((*image.shape[:2], *padded))


def _end_in_bytes(value: Value) -> int:
    if value.size == 0:
        return 0
    reach = sum((size - 1) * stride for size, stride in zip(value.shape, value.layout.strides, strict=True))
    return (value.layout.offset + reach + 1) * ITEMSIZES[value.dtype]
