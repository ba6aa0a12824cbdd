"""Gives every blob one reader, by inserting Split layers under the names that Caffe gives them."""

from collections import defaultdict
from typing import NamedTuple

from caffec import proto
from caffec.diagnostics import Diagnostic, quoted, suggest
from caffec.ir.net import Layer, LayerGraph


class _End(NamedTuple):
    """A layer's top or bottom."""

    layer: Layer
    position: int


def insert_splits(net: LayerGraph) -> None:
    readers = _find_readers(net)
    layers = []
    for layer in net.layers:
        layers.append(layer)
        for position in range(len(layer.tops)):
            top = _End(layer, position)
            if len(readers[top]) + bool(_loss_weight(top)) > 1:
                layers.append(_split(top, readers[top]))
    net.layers = layers
    net.outputs = list(net.state.outputs) or _unread_blobs(net)


def _find_readers(net: LayerGraph) -> dict[_End, list[_End]]:
    writers: dict[str, _End] = {}
    readers: dict[_End, list[_End]] = defaultdict(list)
    for layer in net.layers:
        if layer.loss_weights and len(layer.loss_weights) != max(len(layer.tops), 1):
            message = f"has {len(layer.loss_weights)} loss weights for {len(layer.tops)} tops"
            raise layer.problem("bad-loss-weights", message, "loss_weight", help="give one for each top")
        for position, name in enumerate(layer.bottoms):
            if name not in writers:
                raise _unknown_bottom(net, _End(layer, position), list(writers))
            readers[writers[name]].append(_End(layer, position))
        for position, name in enumerate(layer.tops):
            if name in writers:
                _check_in_place(_End(layer, position), writers[name], readers[writers[name]])
            writers[name] = _End(layer, position)
    return readers


def _check_in_place(top: _End, writer: _End, readers: list[_End]) -> None:
    layer, position = top
    name = layer.tops[position]
    if top not in readers:
        reason = f"which layer {quoted(writer.layer.name)} already produces"
    elif len(readers) > 1:
        other = next(reader for reader in readers if reader != top)
        reason = f"in place, but layer {quoted(other.layer.name)} also reads it"
    elif _loss_weight(writer):
        reason = "in place, but it has a loss weight"
    else:
        return
    message = f"writes blob {quoted(name)}, {reason}"
    raise layer.problem("duplicate-top", message, "top", position, help="give this top a name of its own")


def _loss_weight(top: _End) -> float:
    return top.layer.loss_weights[top.position] if top.layer.loss_weights else 0.0


def _split(top: _End, readers: list[_End]) -> Layer:
    producer, position = top
    blob, weight = producer.tops[position], _loss_weight(top)
    name = f"{blob}_{producer.name}_{position}_split"
    tops = [f"{name}_{k}" for k in range(len(readers) + bool(weight))]
    for reader, new_name in zip(readers, tops[bool(weight) :], strict=True):
        reader.layer.bottoms[reader.position] = new_name
    message = proto.new("LayerParameter", name=name, type="Split", bottom=[blob], top=tops)
    if weight:
        producer.loss_weights[position] = 0.0
        message.loss_weight.extend([weight] + [0.0] * len(readers))
    return Layer.of(message, producer.origin, producer.phase, producer.number)


def _unread_blobs(net: LayerGraph) -> list[str]:
    unread: set[str] = set()
    for layer in net.layers:
        unread.difference_update(layer.bottoms)
        unread.update(layer.tops)
    return sorted(unread)


def _unknown_bottom(net: LayerGraph, bottom: _End, known: list[str]) -> Diagnostic:
    layer, position = bottom
    name = layer.bottoms[position]
    notes: list[str] = []
    advice = suggest(name, known) or f"add a layer with `top: {quoted(name)}` before this one"
    later = next((other for other in net.layers if name in other.tops and name not in other.bottoms), None)
    excluded = next((other for other in net.excluded if name in other.tops), None)
    if later:
        notes.append(f"layer {quoted(later.name)} produces it, but later{_where(later, name)}")
        advice = "layers run in the order of the file: move that layer up"
    elif excluded:
        notes.append(f"layer {quoted(excluded.name)} produces it, but its rules leave it out{_where(excluded, name)}")
        advice = f"add a layer that produces it with `include {{ phase: {net.state.phase} }}`"
    message = f"layer {quoted(layer.name)} reads blob {quoted(name)}, which nothing produces in phase {net.state.phase}"
    return Diagnostic("unknown-bottom", message, layer.span("bottom", position), notes=notes, help=advice)


def _where(layer: Layer, top: str) -> str:
    span = layer.span("top", layer.tops.index(top))
    return f" ({span})" if span else ""
