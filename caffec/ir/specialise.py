"""From a program and the sizes of its inputs to a graph with every shape, stride and offset."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from caffec.diagnostics import InternalError
from caffec.ir.graph import Graph, Node
from caffec.ir.layout import Layout
from caffec.ir.memory import assign_storage, place_in_arena
from caffec.ir.opset import View
from caffec.ir.program import MAX_INTEGER, Function, IntegerSymbol, Program, Shapes
from caffec.ir.sizes import Symbol


class Specialised(NamedTuple):
    graph: Graph
    shapes: Shapes


def specialise(program: Program, sizes: Sequence[int]) -> Specialised | None:
    """None if the program does not suit these sizes, which are those of its unit's shapes in turn."""
    values = program.sizes.evaluate(sizes)
    if values is None:
        return None

    def resolve(symbol: Symbol) -> Any:
        value = values[symbol.term]
        if isinstance(symbol, IntegerSymbol) and not (isinstance(value, int) and abs(value) <= MAX_INTEGER):
            raise InternalError(f"{value} is not a size")
        return value

    checks, shapes = program.facts(resolve) if program.facts else (program.checks, program.shapes)
    graph = _build(program, program.main.resolved(resolve) if program.is_traced else program.main)
    graph.checks = dict(checks)
    return Specialised(graph, shapes)


def preparation(program: Program) -> Graph:
    return _build(program, program.prepare)


def _build(program: Program, function: Function) -> Graph:
    graph, values = Graph(program.dtype), []
    graph.constants = program.constants
    for port, shape, dtype, order in function.arguments:
        value = graph.inputs[port] = graph.value(shape, dtype)
        value.layout = Layout.packed(shape, order)
        values.append(value)
    for op, tail, inputs, orders, engine, role in function.instructions:
        results = graph.append(Node(op, [values[number] for number in inputs], [], role, engine, tail))
        if not isinstance(op, View):
            for value, order in zip(results, orders, strict=True):
                value.layout = Layout.packed(value.shape, order)
        values += results
    graph.outputs = {port: values[number] for port, number in function.results}
    assign_storage(graph)
    for port, value in graph.outputs.items():
        if port.is_variable:
            value.storage.variable = port
    place_in_arena(graph, program.reuses_operands)
    return graph
