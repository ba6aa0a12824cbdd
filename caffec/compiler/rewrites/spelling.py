"""Spells a layer so that other readers of Caffe files take it as caffec does, whatever layers are around it."""

from caffec.ir.net import Layer
from caffec.ir.types import Shape
from caffec.layers import layer_types
from caffec.proto import Message


def spell(layer: Layer, bottoms: tuple[Shape, ...]) -> list[Message]:
    """New messages that stand for the layer in its net's state, without its rules. The first has its weights."""
    message = type(layer.message)()
    message.CopyFrom(layer.message)
    for name in ("include", "exclude", "blobs"):
        message.ClearField(name)
    respell = layer_types.get(layer.type).spell
    return list(respell(layer, message, bottoms)) if respell else [message]
