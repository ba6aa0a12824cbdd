"""Adds the backward pass, by calling each layer's backward function in reverse order."""

from caffec.compiler.autodiff.tape import read_from_tape, write_tape
from caffec.compiler.net.expansion import ExpandedLayer
from caffec.compiler.net.params import Param
from caffec.compiler.passes import graph_pass
from caffec.compiler.unit import Job, Mode
from caffec.ir import ops
from caffec.ir.graph import Graph, Kind, Port, Role, Section, Value


@graph_pass("differentiate")
def differentiate(graph: Graph, job: Job) -> None:
    """Each param's gradient becomes an output. Except in a STEP, it is added to the stored one."""
    mode = job.unit.mode
    if mode is Mode.RECORD:
        write_tape(graph, job)
    if mode not in (Mode.BACKWARD, Mode.GRADIENTS, Mode.STEP):
        return
    sweep = _Sweep(graph, job)
    if mode is Mode.BACKWARD:
        sweep.pending = {name: graph.input(Port(Kind.DIFF, name), shape) for name, shape in job.unit.shapes}
    for expanded in reversed(job.expanded):
        sweep.visit(expanded)
    if mode is Mode.BACKWARD:
        diffs = sweep.finished | sweep.pending
        graph.outputs.update({Port(Kind.DIFF, name): diffs[name] for name in job.unit.observe if name in diffs})
        read_from_tape(graph, job)


class _Sweep:
    def __init__(self, graph: Graph, job: Job) -> None:
        self.graph = graph
        self.job = job
        # Gradients by blob name: of the version that the sweep has reached, and of blobs whose maker it has passed.
        self.pending: dict[str, Value] = {}
        self.finished: dict[str, Value] = {}

    def visit(self, expanded: ExpandedLayer) -> None:
        layer, info = expanded.layer, self.job.info
        self.graph.role = Role(layer, Section.BACKWARD)
        top_diffs = [self._take_top_diff(expanded, position) for position in range(len(layer.tops))]
        if not info.backward.layers[expanded.index] or all(diff is None for diff in top_diffs):
            return
        filled = [diff or ops.full_like(top, 0) for diff, top in zip(top_diffs, expanded.tops, strict=True)]
        gradients = expanded.gradients(filled)
        wanted = info.backward.bottoms[expanded.index]
        for name, wants, gradient in zip(layer.bottoms, wanted, gradients, strict=False):
            if wants and gradient:
                self.pending[name] = gradient
        for use, gradient in zip(info.uses[expanded.index], gradients[len(layer.bottoms) :], strict=True):
            if gradient and (use.param.lr_mult or info.net.force_backward):
                self._accumulate(use.param, gradient)

    def _take_top_diff(self, expanded: ExpandedLayer, position: int) -> Value | None:
        layer, top = expanded.layer, expanded.tops[position]
        name = layer.tops[position]
        names = [each for each in [name, *layer.aliases.get(name, [])] if each in self.pending]
        parts = [ops.reshape(self.pending.pop(each), top.shape) for each in names]
        if layer.loss_weights[position]:
            parts.append(ops.full_like(top, layer.loss_weights[position]))
        if not parts:
            return None
        diff = ops.add_all(parts)
        if name not in layer.bottoms:
            self.finished[name] = diff
        return diff

    def _accumulate(self, param: Param, gradient: Value) -> None:
        port, outputs = param.gradient_port, self.graph.outputs
        gradient = ops.reshape(gradient, param.shape)
        if port in outputs:
            gradient = outputs[port] + gradient
        elif self.job.unit.mode is not Mode.STEP:
            gradient = self.graph.input(port, param.shape) + gradient
        outputs[port] = gradient
