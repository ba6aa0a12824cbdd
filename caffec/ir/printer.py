"""Readable text for nets and graphs, as `--dump-ir` shows it."""

from collections import Counter
from collections.abc import Sequence

from caffec.diagnostics import quoted
from caffec.ir.formula import Formula
from caffec.ir.graph import Graph, Kind, Node, Port, Value
from caffec.ir.net import LayerGraph
from caffec.ir.opset import AccumulatingMap, Op
from caffec.ir.scan import Scan
from caffec.ir.sizes import shown
from caffec.ir.types import shape_text
from caffec.ir.window import Window

_INFIX = {"add": "+", "sub": "-", "mul": "*", "div": "/", "lt": "<", "le": "<=", "eq": "==", "ne": "!="}


def net_text(net: LayerGraph) -> str:
    lines = [f"net {quoted(net.name)} phase={net.state.phase} {{"]
    for layer in net.layers:
        tops = ", ".join(map(quoted, layer.tops))
        line = f"{layer.type} {quoted(layer.name)}({', '.join(map(quoted, layer.bottoms))})"
        if any(layer.loss_weights):
            line += " loss_weight=" + ",".join(f"{weight:g}" for weight in layer.loss_weights)
        if layer.engine:
            line += f" engine={layer.engine}"
        lines.append(f"  {tops} = {line}" if tops else f"  {line}")
    return "\n".join([*lines, "}"])


def program_text(graph: Graph, prepare: Graph | None, title: str) -> str:
    before = [graph_text(prepare, f"{title} prepare")] if prepare and prepare.nodes else []
    return "\n".join([*before, graph_text(graph, title)])


def graph_text(graph: Graph, title: str) -> str:
    names: dict[Value, str] = {}

    def define(value: Value) -> str:
        names[value] = f"%{len(names)}"
        dtype = "" if value.dtype == graph.dtype else value.dtype
        return f"{names[value]}: {dtype}{shape_text(value.shape)}{_placement(value)}"

    lines = [f"graph {title}" + (f" arena={graph.arena_size}" if graph.arena_size else "") + " {"]
    lines += [f"  {define(value)} = {_port_text(graph, port)}" for port, value in graph.inputs.items()]
    role = None
    for node in graph.nodes:
        if node.role != role:
            role = node.role
            lines.append(f"  # {role.section} {quoted(role.layer.name) if role.layer else ''}".rstrip())
        operation = _operation(node, [names[value] for value in node.inputs])
        engine = f" engine={node.engine}" if node.engine else ""
        lines.append(f"  {', '.join(map(define, node.outputs))} = {operation}{engine}")
    lines += [f"  {_port_text(graph, port)} <- {names[value]}" for port, value in graph.outputs.items()]
    return "\n".join([*lines, "}"])


def formula_text(formula: Formula, operands: Sequence[str]) -> str:
    """Nested expressions, with a name for each term that is used twice."""
    uses = Counter(arg for name, args in formula.terms if name not in ("operand", "constant") for arg in args)
    uses.update(formula.results)
    positions = (index for index, (name, _) in enumerate(formula.terms) if name not in ("operand", "constant"))
    bindings: list[str] = []

    def apply(name: str, args: list[str]) -> str:
        text = f"({f' {_INFIX[name]} '.join(args)})" if name in _INFIX else f"{name}({', '.join(args)})"
        if uses[next(positions)] == 1:
            return text
        bindings.append(f"t{len(bindings)} = {text}; ")
        return f"t{len(bindings) - 1}"

    results = formula.evaluate(operands, [f"{shown(number):g}" for number in formula.constants], apply)
    return "{" + "".join(bindings) + ", ".join(results) + "}"


def _operation(node: Node, inputs: list[str]) -> str:
    taken = len(node.operands)
    parts = [_op_text(node.op, inputs[:taken])]
    for op, count in node.tail:
        parts.append(_op_text(op, ["it", *inputs[taken : taken + count]]).removeprefix("map "))
        taken += count
    return " then ".join(parts)


def _op_text(op: Op, inputs: list[str]) -> str:
    operands = ", ".join(inputs)
    if isinstance(op, Scan):
        inputs = [*(f"product({inputs[0]})[{block}]" for block in range(op.blocks)), *inputs[1:]]
    if isinstance(op, AccumulatingMap):
        inputs = [*inputs, *(f"carried[{number}]" for number in range(op.accumulators)), "place"]
    settings = []
    for name, setting in vars(op).items():
        if isinstance(setting, Formula):
            operands = formula_text(setting, inputs)
        elif isinstance(setting, Window):
            settings += [f"{field}={_setting_text(sizes)}" for field, sizes in vars(setting).items()]
        else:
            settings.append(f"{name}={_setting_text(setting)}")
    return " ".join([op.name, operands, *settings])


def _setting_text(setting: object) -> str:
    setting = shown(setting)
    if isinstance(setting, tuple):
        return "[" + ",".join(map(_setting_text, setting)) + "]"
    if isinstance(setting, str) and not setting.isidentifier():
        return quoted(setting)
    return f"{setting:g}" if isinstance(setting, float) else str(setting)


def _port_text(graph: Graph, port: Port) -> str:
    if port.kind is Kind.CONSTANT and graph.constants[port].ndim == 0:
        return f"constant {graph.constants[port]:g}"
    return f"{port.kind} {quoted(port.name)}"


def _placement(value: Value) -> str:
    text = ""
    if hasattr(value, "layout") and list(value.layout.order) != sorted(value.layout.order):
        text += f" order={_setting_text(value.layout.order)}"
    if value.has_storage and value.storage.variable is None and value.size:
        text += f" @{value.storage.offset + value.layout.offset * value.nbytes // value.size}"
    return text
