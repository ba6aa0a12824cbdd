"""Keeps the layers whose rules admit the net's phase, level and stages."""

from caffec import proto
from caffec.ir.net import Layer, LayerGraph, NetState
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
    return graph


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
