"""Adds the backward pass, by calling each layer's backward function in reverse order."""

import dataclasses
from collections.abc import Sequence

from caffec.compiler.autodiff.tape import read_from_tape, write_tape
from caffec.compiler.net.expansion import ExpandedLayer
from caffec.compiler.passes import Job, graph_pass
from caffec.ir import ops
from caffec.ir.description import Param
from caffec.ir.graph import Graph, Kind, Port, Role, Section, Value
from caffec.ir.net import Layer, write_through
from caffec.ir.opset import HostCall, View
from caffec.ir.unit import Mode
from caffec.layers import layer_types


@graph_pass("differentiate")
def differentiate(graph: Graph, job: Job) -> None:
    """Each param's gradient becomes an output. Except in a STEP, it is added to the stored one."""
    mode = job.unit.mode
    if mode is Mode.RECORD:
        write_tape(graph, job)
    if mode not in (Mode.BACKWARD, Mode.GRADIENTS, Mode.STEP):
        return
    sweep, expanded = _Sweep(graph, job), {each.index: each for each in job.expanded}
    for index in reversed([*job.unit.earlier, *job.unit.layers]):
        sweep.visit(index, expanded[index] if job.info.backward.layers[index] else None)
    diffs = sweep.finished | sweep.pending
    graph.outputs.update({Port(Kind.DIFF, name): diffs[name] for name in job.unit.observe_diffs if name in diffs})
    if job.unit.recorded:
        read_from_tape(graph, job)


class _Sweep:
    def __init__(self, graph: Graph, job: Job) -> None:
        self.graph = graph
        self.job = job
        self.rereads = dict(job.unit.rereads)
        # `job.blobs` lacks those of layers that went forward in an earlier unit.
        made = (pair for each in job.expanded for pair in zip(each.layer.tops, each.tops, strict=True))
        read = (pair for each in job.expanded for pair in zip(each.layer.bottoms, each.bottoms, strict=True))
        self.blobs = dict(read) | dict(made) | job.blobs
        # Gradients by blob name: of the version that the sweep has reached, and of blobs whose maker it has passed.
        self.pending = {name: graph.input(Port(Kind.DIFF, name), shape) for name, shape in job.unit.seeds}
        self.finished: dict[str, Value] = {}

    def visit(self, index: int, expanded: ExpandedLayer | None) -> None:
        """A layer that does not run backward, and so is not given, only ends its tops' gradients."""
        info, layer = self.job.info, self.job.info.net.layers[index]
        self.graph.role = Role(layer, Section.BACKWARD)
        tops: Sequence[Value | None] = expanded.tops if expanded else [None] * len(layer.tops)
        top_diffs = [self._take_top_diff(layer, position, top) for position, top in enumerate(tops)]
        is_host = layer_types.get(layer.type).expand is None
        # A host layer may have gradients of its own to give, as a Python loss does that ignores its top.
        is_called = is_host and bool(layer.bottoms or info.uses[index])
        if expanded is None or not (is_called or (not is_host and any(top_diffs))):
            return
        filled = [diff or ops.full_like(top, 0) for diff, top in zip(top_diffs, expanded.tops, strict=True)]
        wanted = info.backward.bottoms[index]
        gradients = self._call(expanded, filled, wanted) if is_host else self._gradients(expanded, filled)
        for name, wants, gradient in zip(layer.bottoms, wanted, gradients, strict=False):
            if wants and gradient:
                self.pending[name] = gradient
        for use, gradient in zip(info.uses[index], gradients[len(layer.bottoms) :], strict=False):
            if gradient and info.is_differentiated(use.param):
                self._accumulate(use.param, gradient)

    def _take_top_diff(self, layer: Layer, position: int, top: Value | None) -> Value | None:
        name = layer.tops[position]
        parts = [self.pending.pop(each) for each in [name, *layer.aliases.get(name, [])] if each in self.pending]
        if top and layer.loss_weights[position]:
            parts.append(ops.full_like(top, layer.loss_weights[position]))
        if not parts:
            return None
        diff = ops.add_all(ops.reshape(part, (top or parts[0]).shape) for part in parts)
        if name not in layer.bottoms:
            self.finished[name] = diff
        return diff

    def _call(self, expanded: ExpandedLayer, top_diffs: list[Value], wanted: Sequence[bool]) -> list[Value | None]:
        """A host layer keeps its own blobs, and adds to its params' gradients by itself."""
        names = self.rereads.get(expanded.index, ())
        shapes = tuple(bottom.shape for bottom, wants in zip(expanded.bottoms, wanted, strict=True) if wants)
        bottoms = dict(zip(expanded.layer.bottoms, expanded.bottoms, strict=True))
        edits = tuple(name for index, name in self.job.unit.backward_edits if index == expanded.index)
        shapes += tuple(bottoms[name].shape for name in edits)
        call = HostCall(expanded.index, True, shapes, self.graph.dtype, names, edits)
        results = iter(self.graph.add(call, *top_diffs, *(self.blobs[name] for name in names)))
        gradients = [next(results) if wants else None for wants in wanted]
        for name, value in zip(edits, results, strict=False):
            self._overwrite(name, value, expanded.index)
        return gradients

    def _overwrite(self, name: str, value: Value, editor: int) -> None:
        """The layers that are still to go backward read this blob as a host layer has left it."""
        net = self.job.info.net
        shared = net.sharing.get(name, [name])
        write_through(self.blobs, shared, value, ops.reshape)
        for index, layer in enumerate(net.layers[:editor]):
            if read := [each for each in layer_types.get(layer.type).backward_reads(layer) if each in shared]:
                self.rereads[index] = tuple(dict.fromkeys([*self.rereads.get(index, ()), *read]))

    def _gradients(self, expanded: ExpandedLayer, top_diffs: list[Value]) -> list[Value | None]:
        if expanded.index not in self.rereads:
            return expanded.gradients(top_diffs)
        current = self._current_values(expanded)
        start = len(self.graph.nodes)
        gradients = expanded.gradients(top_diffs)
        for node in self.graph.nodes[start:]:
            node.inputs = [current.get(value, value) for value in node.inputs]
        return gradients

    def _current_values(self, expanded: ExpandedLayer) -> dict[Value, Value]:
        """For a layer's forward values, those that follow from its blobs as they are now."""
        layer, layer_type = expanded.layer, layer_types.get(expanded.layer.type)
        # In place, one name stands for a bottom and a top, and the layer may mean only the top.
        read = layer_type.backward_reads(dataclasses.replace(layer, tops=[]))
        blobs = [(name, x) for name, x in zip(layer.bottoms, expanded.bottoms, strict=True) if name in read]
        current = {
            value: ops.reshape(self.blobs[name], value.shape)
            for name, value in [*blobs, *zip(layer.tops, expanded.tops, strict=True)]
            if name in self.rereads[expanded.index]
        }
        for node in expanded.nodes:
            is_derived = not current.keys().isdisjoint(node.inputs) and node.outputs[0] not in current
            if is_derived and (isinstance(node.op, View) or not layer_type.is_subnet):
                again = self.graph.add(node.op, *(current.get(value, value) for value in node.inputs))
                current.update(zip(node.outputs, again, strict=True))
        return current

    def _accumulate(self, param: Param, gradient: Value) -> None:
        port, outputs = param.gradient_port, self.graph.outputs
        gradient = ops.reshape(gradient, param.shape)
        if port in outputs:
            gradient = outputs[port] + gradient
        elif self.job.unit.mode is not Mode.STEP:
            gradient = self.graph.input(port, param.shape) + gradient
        outputs[port] = gradient
