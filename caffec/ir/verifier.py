"""What every pass must leave true of a graph."""

from caffec.diagnostics import InternalError
from caffec.ir.graph import Graph, Node, Value


def verify(graph: Graph) -> None:
    """Every value is defined once, before its uses, with the shape that its op gives it."""
    defined = set(graph.inputs.values())
    for node in graph.nodes:
        if not defined.issuperset(node.inputs):
            raise InternalError(f"{node.op} reads a value that is not defined before it")
        if [value.shape for value in node.outputs] != _expected_shapes(node):
            raise InternalError(f"{node.op} has outputs of the wrong shapes")
        if any(value in defined or value.producer is not node for value in node.outputs):
            raise InternalError(f"{node.op} defines a value that is not its own")
        defined.update(node.outputs)
    for port, value in graph.outputs.items():
        if value not in defined:
            raise InternalError(f"the output {port.name} is not defined")
        if port.is_variable and graph.inputs.get(port, value).shape != value.shape:
            raise InternalError(f"the variable {port.name} changes shape")


def verify_memory(graph: Graph) -> None:
    """Every value lies inside its storage, and every storage inside the arena."""
    for value in [*graph.inputs.values(), *(output for node in graph.nodes for output in node.outputs)]:
        storage = value.storage
        if _end_in_bytes(value) > storage.size:
            raise InternalError(f"a value of shape {value.shape} overruns its storage")
        if storage.variable is None and storage.offset + storage.size > graph.arena_size:
            raise InternalError("a storage overruns the arena")


def _expected_shapes(node: Node) -> list[tuple[int, ...]]:
    shapes = node.op.infer([value.shape for value in node.operands])
    if node.epilogue is None:
        return shapes
    if any(value.shape != shapes[0] for value in node.epilogue_inputs):
        raise InternalError(f"the epilogue of {node.op} has operands of another shape")
    return shapes * len(node.epilogue.results)


def _end_in_bytes(value: Value) -> int:
    if value.size == 0:
        return 0
    reach = sum((size - 1) * stride for size, stride in zip(value.shape, value.layout.strides, strict=True))
    return (value.layout.offset + reach + 1) * (value.nbytes // value.size)
