"""Expands a unit's layers into ops."""

import functools

from caffec.compiler.net.expansion import ExpandedLayer, expand_layer
from caffec.compiler.passes import Job, graph_pass
from caffec.ir import ops
from caffec.ir.graph import LOSS, Graph, Kind, Port, Role, Value, row_count
from caffec.ir.net import TEST, write_through
from caffec.ir.opset import HostCall
from caffec.ir.types import Shape, shape_text
from caffec.ir.unit import Mode
from caffec.layers import LayerSite, layer_types


@graph_pass("expand")
def expand(graph: Graph, job: Job) -> None:
    _expand_earlier(graph, job)
    unit, layers = job.unit, job.info.net.layers
    blobs = job.blobs = {name: graph.input(Port(Kind.BLOB, name), shape) for name, shape in unit.inputs}
    losses = [graph.input(LOSS, ())] if unit.earlier and unit.mode is not Mode.BACKWARD else []
    for index in unit.layers:
        layer = layers[index]
        bottoms = [blobs[name] for name in layer.bottoms]
        layer_type = layer_types.get(layer.type)
        if layer_type.expand:
            expanded = _expand(graph, job, index, bottoms)
        elif layer_type.bounded and not job.options.host_calls:
            graph.role = Role(layer)
            site = LayerSite(layer, index, graph, functools.partial(_resolve_param, graph, job, index), False)
            table, graph.outputs[row_count(layer.tops[0])] = layer_type.bounded(site, *bottoms)
            expanded = ExpandedLayer(index, layer, bottoms, [table])
        elif bottoms:
            # The runtime checks that the tops keep these shapes.
            graph.role = Role(layer)
            *tops, _ = graph.add(HostCall(index, False, job.info.top_shapes[index], graph.dtype), *bottoms)
            expanded = ExpandedLayer(index, layer, bottoms, tops)
        else:
            expanded = ExpandedLayer(index, layer, (), [blobs[name] for name in layer.tops])
        job.expanded.append(expanded)
        blobs.update(zip(layer.tops, expanded.tops, strict=True))
        graph.role = Role(layer)
        for top, names in layer.aliases.items():
            write_through(blobs, names, blobs[top], ops.reshape)
        weighted = zip(layer.tops, layer.loss_weights, strict=False)
        losses += [weight * ops.sum(blobs[top]) for top, weight in weighted if weight]
    graph.role = Role()
    if losses:
        graph.outputs[LOSS] = ops.add_all(losses)
    graph.outputs.update({Port(Kind.BLOB, name): blobs[name] for name in unit.observe if name in blobs})


def _expand_earlier(graph: Graph, job: Job) -> None:
    """Each layer by itself, only for its backward function. The tape will replace the forward values."""
    for index, bottom_shapes, top_shapes, _ in job.unit.recorded:
        layer = job.info.net.layers[index]
        bottoms, tops = (
            [graph.input(Port(Kind.TAPE, f"{index}/{side} {place}"), shape) for place, shape in enumerate(shapes)]
            for side, shapes in (("bottom", bottom_shapes), ("top", top_shapes))
        )
        is_host = layer_types.get(layer.type).expand is None
        job.expanded.append(
            ExpandedLayer(index, layer, bottoms, tops) if is_host else _expand(graph, job, index, bottoms)
        )
        graph.outputs.clear()
    graph.checks.clear()


def _expand(graph: Graph, job: Job, index: int, bottoms: list[Value]) -> ExpandedLayer:
    resolve = functools.partial(_resolve_param, graph, job, index)
    return expand_layer(graph, index, job.info.net.layers[index], bottoms, resolve, first_visit=False)


def _resolve_param(graph: Graph, job: Job, index: int, position: int, shape: Shape, *_: object) -> Port:
    use = job.info.uses[index][position]
    if shape != use.shape:
        message = f"has weights of shape {shape_text(use.shape)}, but its input now needs {shape_text(shape)}"
        advice = "the net does not take inputs of this size"
        raise job.info.net.layers[index].problem("weights-do-not-fit", message, help=advice)
    # A training net's weights change from pass to pass. `keep_packed` picks the little that is worth keeping.
    invariant = job.info.net.state.phase == TEST and job.unit.mode is not Mode.STEP
    graph.input(use.param.port, use.param.shape, invariant=invariant)
    return use.param.port
