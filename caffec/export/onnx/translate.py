"""Turns one range of layers, expanded at each probe, into ONNX expressions."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from caffec.diagnostics import Diagnostic, quoted
from caffec.export.constants import evaluate_op
from caffec.export.onnx import (  # noqa: F401 (they register the rules)
    generic,
    scan,
    vision,
    windows,
)
from caffec.export.onnx.batch import Batch, fixed
from caffec.export.onnx.image import SizeIsFixed, is_free
from caffec.export.onnx.rules import Operand, OpSite, any_size_ops, padded, rules
from caffec.export.onnx.tensors import Tensor, floats
from caffec.ir import opset
from caffec.ir.graph import Graph, Node, Port, Value
from caffec.ir.net import Layer


def translate(graphs: Sequence[Graph], given: Mapping[Port, Operand], batch: Batch) -> dict[Port, Operand]:
    """The graphs' outputs. `given` holds all their inputs but the constants."""
    graph = graphs[0]
    users, results = graph.users(), set(graph.outputs.values())
    ports = [{value: port for port, value in each.inputs.items()} for each in graphs]
    # By the values that stand for one another at each probe. Two constants may be equal at only some.
    known: dict[tuple[Value, ...], Operand] = {}

    def read(values: tuple[Value, ...]) -> Operand:
        if values in known:
            return known[values]
        sources = [table.get(value) for table, value in zip(ports, values, strict=True)]
        if len(set(sources)) == 1 and sources[0] and sources[0] in given:
            return given[sources[0]]
        arrays = [each.constants[port] for each, port in zip(graphs, sources, strict=True) if port in each.constants]
        if len(arrays) < len(graphs):
            raise SizeIsFixed("does other work at another batch size")
        shape = batch.axis.merge([array.shape for array in arrays])
        return Operand(batch.constant(arrays), shape, shape)

    for nodes in zip(*(each.nodes for each in graphs), strict=False):
        node = nodes[0]
        with _blaming(node.role.layer):
            op = batch.axis.merge([each.op for each in nodes])
            if not rules.find(op.name):
                raise _no_rule(node)
            operands = [read(values) for values in zip(*(each.inputs for each in nodes), strict=False)]
            if any(len(each.inputs) != len(operands) for each in nodes):
                raise SizeIsFixed("does other work at another batch size")
            site = OpSite(operands, batch.axis.merge([each.outputs[0].shape for each in nodes]), batch)
            if op.name not in any_size_ops and is_free((op, *(each.shape for each in operands))):
                raise SizeIsFixed("is made for one height and width")
            made = (_evaluated(op, site) if op == node.op and not is_free(op) else None) or _by_rule(op, site)
        for values, result in zip(zip(*(each.outputs for each in nodes), strict=True), made, strict=True):
            known[values] = result
            batch.image.note(result.tensor, result.stored)
            known[values].tensor.shared |= len(users[values[0]]) > 1 or values[0] in results
            label(known[values].tensor, node.role.layer)
    return {port: read(tuple(each.outputs[port] for each in graphs)) for port in graph.outputs}


def _by_rule(op: opset.Op, site: OpSite) -> list[Operand]:
    batch, shape = site.batch, padded(site.shape, 2)
    operands = [operand.with_rank(max(len(operand.shape), 2), batch) for operand in site.operands]
    made = rules.get(op.name)(op, OpSite(operands, shape, batch))
    results = [each if isinstance(each, Operand) else Operand(each, shape, shape) for each in made]
    return [result.with_rank(len(site.shape), batch) for result in results]


def label(result: Tensor, layer: Layer | None) -> None:
    """Name after the layer whatever has no name yet."""
    pending = [result]
    while layer and pending:
        tensor = pending.pop()
        if not tensor.label:
            tensor.label = layer.name or layer.type
            pending += tensor.inputs


@contextlib.contextmanager
def _blaming(layer: Layer | None) -> Iterator[None]:
    try:
        yield
    except SizeIsFixed as reason:
        raise SizeIsFixed(f"layer {quoted(layer.name if layer else '')} {reason}") from None


def _no_rule(node: Node) -> Diagnostic:
    what = "draws random numbers" if isinstance(node.op, opset.Uniform) else f"uses the op {node.op.name}"
    message, layer = f"{what}, which cannot be exported to ONNX", node.role.layer
    advice = "export a deploy net, in phase TEST"
    return layer.problem("not-exportable", message, help=advice) if layer else Diagnostic("not-exportable", message)


def _evaluated(op: opset.Op, site: OpSite) -> list[Operand] | None:
    """The results of an op on constants. A broadcast is left to its rule, since stored it could be huge."""
    arrays = [operand.tensor.array for operand in site.operands if operand.tensor.array is not None]
    if len(arrays) < len(site.operands) or isinstance(op, opset.Broadcast):
        return None
    if isinstance(op, opset.Map | opset.Cast):
        stored = generic.stored_shape(site)
        arrays = [np.broadcast_to(array, fixed(stored)) for array in arrays]
    elif all(operand.is_constant for operand in site.operands):
        arrays = [np.broadcast_to(x, fixed(each.shape)) for x, each in zip(arrays, site.operands, strict=True)]
    else:
        return None
    results = evaluate_op(op, arrays)
    if isinstance(op, opset.Cast):
        results = evaluate_op(opset.Cast("float32"), results)
    if isinstance(op, opset.Map):
        return [Operand(floats(x), site.shape, stored) for x in results]
    return [Operand(floats(x), np.shape(x), np.shape(x)) for x in results]
