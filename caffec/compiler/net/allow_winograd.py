"""Finds the layers that may convolve by Winograd's algorithm.

It spreads a pixel's rounding error, or its NaN, over a whole tile. That is harmless among learned features, but a
net's input may hold no-data values, and a hand-set filter is often meant to give exact zeros or counts.
"""

from caffec import proto
from caffec.ir.net import Layer, LayerGraph
from caffec.layers import layer_types
from caffec.proto import Message

_HAND_SET_FILLERS = ("constant", "bilinear")


def allow_winograd(net: LayerGraph) -> None:
    # The blobs that some input reaches without passing through a learned filter.
    raw: set[str] = set()
    # By the name of a shared filter. The first layer to use it fills it.
    learned: dict[str, bool] = {}
    for layer in net.layers:
        layer_type = layer_types.get(layer.type)
        reads_raw = not layer.bottoms or not raw.isdisjoint(layer.bottoms[: layer_type.value_bottoms])
        is_learned = False
        if layer_type.filter_block:
            settings: Message = getattr(layer.message, layer_type.filter_block)
            is_learned = not (settings.HasField("weight_filler") and settings.weight_filler.type in _HAND_SET_FILLERS)
            if shared := _filter_name(layer):
                is_learned = learned.setdefault(shared, is_learned)
            layer.winograd = is_learned and not reads_raw and not _asks_for_caffe(settings)
        if reads_raw and not is_learned:
            raw.update(layer.tops)
        else:
            raw.difference_update(layer.tops)


def _filter_name(layer: Layer) -> str:
    return str(layer.message.param[0].name) if layer.message.param else ""


def _asks_for_caffe(settings: Message) -> bool:
    return "engine" in settings.DESCRIPTOR.fields_by_name and proto.enum_name(settings, "engine") == "CAFFE"
