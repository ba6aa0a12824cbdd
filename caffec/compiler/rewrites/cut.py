"""Cuts a net at both ends: after named blobs, and at data layers that a shape stands in for."""

import dataclasses
import importlib.util
from collections.abc import Collection, Iterable, Mapping

from caffec.compiler.net.filter_layers import filter_layers
from caffec.diagnostics import Origin, Span
from caffec.grammar import Skipped, editing
from caffec.ir.net import Layer, NetState
from caffec.ir.types import Shape
from caffec.layers import layer_types
from caffec.proto import Document


def cut(document: Document, state: NetState, blobs: Iterable[str]) -> Document:
    """The net with only the layers of this state that the blobs' last values depend on. Origins are kept.

    A fork's layer that tells its meaning by its neighbours sees only those that stay, unless `spell` has fixed it.
    A state with `outputs` cuts the net without that effect.
    """
    kept = {layer.number for layer in filter_layers(document, dataclasses.replace(state, outputs=(*blobs,))).layers}
    result = editing.copy(document)
    editing.remove(result, "layer")
    for number, (message, origin) in enumerate(editing.occurrences(document, "layer")):
        if number in kept:
            copy = editing.open_block(result, "layer", origin.span)
            copy.message.CopyFrom(message)
            copy.origin.fields.update(editing.copy(Document(message, origin)).origin.fields)
    return result


def replace_data_layers(
    document: Document, states: Collection[NetState], shapes: Mapping[str, Shape], skipped: Skipped
) -> dict[str, Shape]:
    """Put an Input layer in place of each data layer that has a shape and cannot run, and give the net's new shapes.

    A net that is cut at outputs is for inference. There a shape replaces any data layer, and inputs that nothing
    needs are dropped. Fields that were `skipped` in reading are errors, unless their layer never runs.
    """
    layers = {layer.number: layer for state in states for layer in filter_layers(document, state).layers}
    outputs = {name for state in states for name in state.outputs}
    needed = outputs.union(*(layer.bottoms for layer in layers.values()))
    unreadable, new_shapes = set(skipped.values()), dict(shapes)
    running: set[Span | None] = {None}
    replaced = False
    for layer in layers.values():
        layer_type = layer_types.find(layer.type)
        given = [shapes[top] for top in layer.tops if top in shapes and not layer.bottoms]
        if layer_type and layer_type.is_input and layer.origin.span not in unreadable:
            if outputs:
                _keep_inputs(layer, needed)
        elif given and (outputs or layer.origin.span in unreadable or not _is_available(layer)):
            tops = [top for top in layer.tops if top in needed or (top in shapes and not outputs)]
            # Labels follow the batch.
            new_shapes |= {top: shapes.get(top, given[0][:1]) for top in tops}
            _make_input(layer, tops)
            replaced = True
        else:
            running.add(layer.origin.span)
    spans = {origin.span for _, origin in editing.occurrences(document, "layer")}
    for problem, block in skipped.items():
        # A whole net could yet be trained, with test nets in other states than these.
        if block in running or block not in spans or not (outputs or replaced):
            raise problem
    return new_shapes


def _is_available(layer: Layer) -> bool:
    package = layer.message.python_param.module.partition(".")[0]
    try:
        return layer.type in layer_types and not (package and importlib.util.find_spec(package) is None)
    except ValueError:
        # It is imported already, and has no file, as in a notebook.
        return True


def _keep_inputs(layer: Layer, needed: Collection[str]) -> None:
    declared = layer.message.input_param.shape
    for position in reversed(range(len(layer.tops))):
        if layer.tops[position] not in needed:
            if len(declared) == len(layer.message.top):
                del declared[position]
            del layer.message.top[position]


def _make_input(layer: Layer, tops: Iterable[str]) -> None:
    """It declares no shape, which tells it from an Input layer that the user wrote."""
    document, origin = Document(layer.message, layer.origin), Origin(layer.span("name"))
    editing.remove(document, *set(editing.present(document)) - {"name", "include", "exclude"})
    editing.put(document, "type", "Input", origin)
    for top in tops:
        editing.put(document, "top", top, origin)
