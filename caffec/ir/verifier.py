"""What must be true of a graph: after every pass, and before a kernel is let loose on it."""

import math

from caffec.diagnostics import InternalError
from caffec.ir.graph import Graph, Node, Storage, Value
from caffec.ir.kernels import KernelTable, needs_kernel
from caffec.ir.layout import row_major
from caffec.ir.memory import can_overwrite, last_uses
from caffec.ir.net import MAX_ELEMENTS
from caffec.ir.opset import Cast, Concat, HostCall, Map, Reduce, View
from caffec.ir.types import ITEMSIZES, REAL_TYPES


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


def _verify_value(value: Value) -> None:
    shape = value.shape
    _require(all(type(size) is int and size >= 0 for size in shape), f"{shape} is not a shape")
    _require(math.prod(size or 1 for size in shape) <= MAX_ELEMENTS, f"a value of shape {shape} is too large")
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
    else:
        _require(not node.tail, "cannot lead a region", node)
    for op, count in [(node.op, len(node.operands) - 1), *node.tail]:
        if isinstance(op, Map | Reduce):
            _require(op.formula.is_valid(count + 1), "has a broken formula", node)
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


def _end_in_bytes(value: Value) -> int:
    if value.size == 0:
        return 0
    reach = sum((size - 1) * stride for size, stride in zip(value.shape, value.layout.strides, strict=True))
    return (value.layout.offset + reach + 1) * ITEMSIZES[value.dtype]
