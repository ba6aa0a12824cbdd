"""Keeps the layers whose rules admit the net's phase, level and stages, and that its outputs depend on."""

from caffec import proto
from caffec.diagnostics import Diagnostic, quoted, suggest
from caffec.ir.net import Layer, LayerGraph, NetState
from caffec.layers import layer_types
from caffec.proto import Document, Message

MAX_LAYERS = 50_000
# A layer's bottoms, and its tops.
MAX_ENDS = 10_000


def filter_layers(document: Document, state: NetState) -> LayerGraph:
    net = document.message
    graph = LayerGraph(net.name, state, [], net.force_backward, net.debug_info)
    for index, message in enumerate(net.layer):
        phase = proto.enum_name(message, "phase") if message.HasField("phase") else state.phase
        layer = Layer.of(message, document.origin.at("layer", index), phase, index)
        layer.check_limit(index + 1, MAX_LAYERS, "is layer number {}")
        layer.check_limit(len(layer.bottoms), MAX_ENDS, "has {} bottoms")
        layer.check_limit(len(layer.tops), MAX_ENDS, "has {} tops")
        (graph.layers if _admitted(layer, state) else graph.excluded).append(layer)
    peers = tuple(graph.layers)
    for layer in peers:
        layer.peers = peers
    if state.outputs:
        _check_outputs(graph)
        graph.layers = _needed_layers(graph.layers, state.outputs)
    return graph


def _check_outputs(graph: LayerGraph) -> None:
    known = [top for layer in graph.layers for top in layer.tops]
    for name in graph.state.outputs:
        if name not in known:
            tops = [top for layer in graph.layers if layer.name == name for top in layer.tops]
            advice = f"that is a layer, whose top is {quoted(tops[0])}" if tops else suggest(name, known)
            message = f"the net has no blob {quoted(name)} in phase {graph.state.phase}"
            raise Diagnostic("unknown-blob", message, help=advice or "name a layer's top")


def _needed_layers(layers: list[Layer], outputs: tuple[str, ...]) -> list[Layer]:
    """Those that the outputs' last values depend on. Their types need not be known."""
    # By blob, the blob whose storage it is in Caffe. A write in place to one changes all that share it.
    storage: dict[str, str] = {}
    for layer in layers:
        layer_type = layer_types.find(layer.type)
        if layer_type and layer.bottoms and layer_type.shares_storage(len(layer.bottoms), len(layer.tops)):
            storage.update(dict.fromkeys(layer.tops, storage.get(layer.bottoms[0], layer.bottoms[0])))
    needed, kept = set(outputs), []
    needed_storage = {storage.get(name, name) for name in needed}
    for layer in reversed(layers):
        overwritten = (storage.get(name, name) for name in layer.in_place_tops)
        if needed.intersection(layer.tops) or needed_storage.intersection(overwritten):
            kept.append(layer)
            needed.update(layer.bottoms)
            needed_storage.update(storage.get(name, name) for name in layer.bottoms)
    return kept[::-1]


def _admitted(layer: Layer, state: NetState) -> bool:
    include, exclude = layer.message.include, layer.message.exclude
    if include and exclude:
        raise layer.problem("conflicting-fields", "has both include and exclude rules", "exclude", help="use one kind")
    if include:
        return any(_matches(rule, state) for rule in include)
    return not any(_matches(rule, state) for rule in exclude)


def _matches(rule: Message, state: NetState) -> bool:
    return (
        (not rule.HasField("phase") or proto.enum_name(rule, "phase") == state.phase)
        and (not rule.HasField("min_level") or state.level >= rule.min_level)
        and (not rule.HasField("max_level") or state.level <= rule.max_level)
        and all(stage in state.stages for stage in rule.stage)
        and not any(stage in state.stages for stage in rule.not_stage)
    )
