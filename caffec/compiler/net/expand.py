"""Expands a unit's layers into ops."""

import functools

from caffec.compiler.net.expansion import ExpandedLayer, expand_layer
from caffec.compiler.passes import graph_pass
from caffec.compiler.unit import Job, Mode
from caffec.ir import ops
from caffec.ir.graph import LOSS, Graph, Kind, Port, Role, Value
from caffec.ir.net import TEST
from caffec.ir.types import Shape, shape_text
from caffec.layers import layer_types


@graph_pass("expand")
def expand(graph: Graph, job: Job) -> None:
    if job.unit.mode is Mode.BACKWARD:
        _expand_apart(graph, job)
    else:
        _expand_connected(graph, job)


def _expand_connected(graph: Graph, job: Job) -> None:
    blobs = {name: graph.input(Port(Kind.BLOB, name), shape) for name, shape in job.unit.shapes}
    losses = []
    for index in job.unit.layers:
        layer = job.info.net.layers[index]
        if layer_types.get(layer.type).expand:
            expanded = _expand(graph, job, index, [blobs[name] for name in layer.bottoms])
            blobs.update(zip(layer.tops, expanded.tops, strict=True))
        graph.role = Role(layer)
        for top, names in layer.aliases.items():
            same_size = [name for name in names if name in blobs and blobs[name].size == blobs[top].size]
            blobs.update({name: ops.reshape(blobs[top], blobs[name].shape) for name in same_size})
        weighted = zip(layer.tops, layer.loss_weights, strict=False)
        losses += [weight * ops.sum(blobs[top]) for top, weight in weighted if weight]
    graph.role = Role()
    if losses:
        graph.outputs[LOSS] = ops.add_all(losses)
    graph.outputs.update({Port(Kind.BLOB, name): blobs[name] for name in job.unit.observe if name in blobs})
    job.blob_shapes = {name: value.shape for name, value in blobs.items()}


def _expand_apart(graph: Graph, job: Job) -> None:
    """Each layer by itself, only for its backward function. The tape will replace the forward values."""
    for index, shapes in zip(job.unit.layers, job.unit.bottom_shapes, strict=True):
        if layer_types.get(job.info.net.layers[index].type).expand:
            ports = [Port(Kind.TAPE, f"{index}/{position}") for position in range(len(shapes))]
            _expand(graph, job, index, [graph.input(*pair) for pair in zip(ports, shapes, strict=True)])
            graph.outputs.clear()


def _expand(graph: Graph, job: Job, index: int, bottoms: list[Value]) -> ExpandedLayer:
    resolve = functools.partial(_resolve_param, graph, job, index)
    expanded = expand_layer(graph, index, job.info.net.layers[index], bottoms, resolve, first_visit=False)
    job.expanded.append(expanded)
    job.bottom_shapes[index] = tuple(value.shape for value in bottoms)
    return expanded


def _resolve_param(graph: Graph, job: Job, index: int, position: int, shape: Shape, *_: object) -> Port:
    use = job.info.uses[index][position]
    if shape != use.shape:
        message = f"has weights of shape {shape_text(use.shape)}, but its input now needs {shape_text(shape)}"
        advice = "the net does not take inputs of this size"
        raise job.info.net.layers[index].problem("weights-do-not-fit", message, help=advice)
    # A training net's weights change between any two passes, so nothing derived from them is worth keeping.
    invariant = job.info.net.state.phase == TEST and job.unit.mode is not Mode.STEP
    graph.input(use.param.port, use.param.shape, invariant=invariant)
    return use.param.port
