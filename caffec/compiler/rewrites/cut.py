"""Cuts a net at named blobs."""

from collections.abc import Iterable

from caffec.compiler.net.filter_layers import filter_layers
from caffec.grammar import editing
from caffec.ir.net import NetState
from caffec.layers import layer_types
from caffec.proto import Document


def cut(document: Document, state: NetState, blobs: Iterable[str]) -> Document:
    """The net with only the layers of this state that the blobs' last values depend on. Origins are kept.

    A fork's layer that tells its meaning by its neighbours sees only those that stay, unless `spell` has fixed it.
    """
    layers = filter_layers(document, state).layers
    # By blob, the blob whose storage it is in Caffe. A write in place to one changes all that share it.
    storage: dict[str, str] = {}
    for layer in layers:
        if layer_types.get(layer.type, layer.span("type")).shares_storage(len(layer.bottoms), len(layer.tops)):
            storage.update(dict.fromkeys(layer.tops, storage.get(layer.bottoms[0], layer.bottoms[0])))
    needed, kept = set(blobs), set()
    needed_storage = {storage.get(name, name) for name in needed}
    for layer in reversed(layers):
        overwritten = (storage.get(name, name) for name in layer.in_place_tops)
        if needed.intersection(layer.tops) or needed_storage.intersection(overwritten):
            kept.add(layer.number)
            needed.update(layer.bottoms)
            needed_storage.update(storage.get(name, name) for name in layer.bottoms)
    result = editing.copy(document)
    editing.remove(result, "layer")
    for number, (message, origin) in enumerate(editing.occurrences(document, "layer")):
        if number in kept:
            copy = editing.open_block(result, "layer", origin.span)
            copy.message.CopyFrom(message)
            copy.origin.fields.update(editing.copy(Document(message, origin)).origin.fields)
    return result
