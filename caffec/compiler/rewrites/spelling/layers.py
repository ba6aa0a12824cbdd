"""Spells a net's layers so that other readers of Caffe files take them as caffec does."""

import copy
import dataclasses
from collections import Counter
from collections.abc import Container, Sequence

from caffec.compiler.net.expansion import expand_alone
from caffec.compiler.optimisation.simplify import remove_dead_nodes
from caffec.compiler.rewrites.spelling.draft import Blob, Draft, Names, copied, silenced, unread
from caffec.compiler.rewrites.spelling.from_ops import Evaluate, spell_ops
from caffec.compiler.rewrites.spelling.refusals import Refusal, Unspellable, refuse_all
from caffec.compiler.rewrites.spelling.views import Tensor, stored
from caffec.compiler.rewrites.spelling.vocabulary import Vocabulary
from caffec.diagnostics import Diagnostic
from caffec.formats.weights import LayerWeights
from caffec.ir.description import NetInfo
from caffec.ir.graph import Kind, Port, Value
from caffec.ir.net import Layer
from caffec.ir.types import Array, Shape
from caffec.layers import layer_types
from caffec.proto import Message


def spell(layer: Layer, bottoms: tuple[Shape, ...]) -> list[Message]:
    """New messages that stand for the layer whatever is around it, without its rules. The first has its weights."""
    message = type(layer.message)()
    message.CopyFrom(layer.message)
    for name in ("include", "exclude", "blobs"):
        message.ClearField(name)
    hook = layer_types.get(layer.type).spell
    return list(hook(layer, message, bottoms)) if hook else [message]


def respell(
    info: NetInfo, layers: Sequence[LayerWeights], vocabulary: Vocabulary, evaluate: Evaluate
) -> tuple[list[LayerWeights], dict[str, str]]:
    """A net's layers in the vocabulary, and the new names of its blobs. `info` describes the net that they make.

    A blob that was written in place keeps its name for its last value, unless it is an input.
    """
    indices = [index for index, layer in enumerate(info.net.layers) if layer in layer.peers]
    kept = [_as_it_is(info, index, vocabulary) for index in indices]
    blob_names, layer_names = Names(info.blob_shapes), Names(each.name for each in kept if each)
    rewrites = Counter(top for each, stays in zip(layers, kept, strict=True) if not stays for top in _in_place(each))
    # A spelling cannot work in place, so each one that replaces such a layer starts a new blob.
    current: dict[str, str] = {}
    spelt: list[LayerWeights] = []
    refusals = {}
    for index, weights, message in zip(indices, layers, kept, strict=True):
        layer = info.net.layers[index]
        bottoms = [current[name] for name in layer.message.bottom]
        for top in layer.message.top:
            if top not in current:
                is_input = layer_types.get(layer.type).is_input
                current[top] = blob_names.fresh(top) if rewrites[top] and not is_input else top
            elif not message:
                rewrites[top] -= 1
                is_free = not rewrites[top] and all(top not in each.message.top for each in spelt)
                current[top] = top if is_free else blob_names.fresh(top if rewrites[top] else f"{top}_out")
        tops = [current[name] for name in layer.message.top]
        if message:
            message.bottom[:], message.top[:] = bottoms, tops
            spelt.append(LayerWeights(message, weights.arrays))
            continue
        draft = Draft(vocabulary)
        draft.label = layer.name or layer.type
        blobs = [Blob(draft, shape, name=name) for shape, name in zip(info.bottom_shapes[index], bottoms, strict=True)]
        try:
            results = _by_ops(info, index, draft, blobs, weights.arrays, evaluate)
            spelt += draft.finish(dict(zip(tops, results, strict=True)), blob_names, layer_names)
        except Unspellable as cause:
            cause.missing = layer.type if layer.type not in vocabulary else cause.missing
            refusals[layer] = Refusal(layer.type, layer.name, cause)
    if refusals:
        raise refuse_all(list(refusals.values()), "layer", _blobs_before(info, refusals))
    outputs = [current[name] for name in unread([each.message for each in layers])]
    return silenced(spelt, outputs, vocabulary, layer_names), current


def _in_place(layer: LayerWeights) -> set[str]:
    return set(layer.message.top) & set(layer.message.bottom)


def _as_it_is(info: NetInfo, index: int, vocabulary: Vocabulary) -> Message | None:
    """The layer's message, if the reader has its type and all those of its fields that change its ops."""
    layer = info.net.layers[index]
    if layer.type not in vocabulary:
        return None
    message = vocabulary.restricted(layer.message)
    if message == layer.message:
        return message
    if layer.engine == "host":
        return None
    plain = copy.copy(info)
    plain.net = dataclasses.replace(info.net, layers=[*info.net.layers])
    plain.net.layers[index] = dataclasses.replace(layer, message=message, peers=())
    try:
        return message if _listing(plain, index) == _listing(info, index) else None
    except Diagnostic:
        return None


def _listing(info: NetInfo, index: int) -> list[object]:
    graph, expanded = expand_alone(info, index)
    values = [*expanded.bottoms, *(x for node in graph.nodes for x in node.outputs)]
    names = {value: name for name, value in (*enumerate(values), *graph.inputs.items())}
    return [(node.op, [names[x] for x in node.inputs]) for node in graph.nodes]


def _by_ops(
    info: NetInfo, index: int, draft: Draft, bottoms: Sequence[Blob], arrays: Sequence[Array], evaluate: Evaluate
) -> list[Blob]:
    layer = info.net.layers[index]
    if layer.engine == "host":
        raise Unspellable("has a fork's fields" if layer.type in draft.vocabulary else "has no spelling")
    graph, expanded = expand_alone(info, index)
    if any(layer.loss_weights) or layer.message.loss_weight:
        raise Unspellable("is a loss")
    if expanded.states or any(port.is_variable for port in graph.outputs):
        raise Unspellable("keeps a state")
    graph.outputs = {Port(Kind.BLOB, str(number)): top for number, top in enumerate(expanded.tops)}
    remove_dead_nodes(graph)
    params = [use.param for use in info.uses[index]]
    given = graph.constants | {param.port: x.reshape(param.shape) for param, x in zip(params, arrays, strict=True)}
    if not graph.inputs.keys() <= given.keys():
        raise Unspellable("draws random numbers")
    leaves: dict[Value, Tensor] = dict(zip(expanded.bottoms, bottoms, strict=True))
    leaves |= {value: given[port].astype(value.dtype) for port, value in graph.inputs.items()}
    known = spell_ops(graph, leaves, evaluate)
    return [_unshared(stored(known[top], draft)) for top in expanded.tops]


def _unshared(top: Blob) -> Blob:
    """A Reshape is its bottom's storage, so a later layer that works in place would change the bottom too."""
    source = top.recipe[1] if top.recipe[:1] == ("reshape",) else None
    return copied(top) if source and source.producer is None else top


def _blobs_before(info: NetInfo, refused: Container[Layer]) -> list[str]:
    """Where to cut the net so that none of those layers is left."""
    layers = [layer for layer in info.net.layers if layer in layer.peers]
    late: set[str] = set()
    # A cut takes a blob's last value, so one that a refused layer overwrites is lost from its start.
    lost = {top for layer in layers if layer in refused for top in layer.message.top}
    ends: dict[str, None] = {}
    for layer in layers:
        if lost.intersection(layer.message.top) or late.intersection(layer.message.bottom):
            ends.update(dict.fromkeys(layer.message.bottom))
            late.update(layer.message.top)
    ends.update(dict.fromkeys(unread([layer.message for layer in layers])))
    inputs = {top for layer in layers if not layer.bottoms for top in layer.message.top}
    return [name for name in ends if name not in late | inputs]
