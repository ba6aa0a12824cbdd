"""Looks around a net, for layers that mean one thing in one fork and another in the next."""

from collections.abc import Iterator

from caffec.ir.net import Layer


def of_same_type(layer: Layer) -> list[Layer]:
    """The net's layers of this one's type, itself included."""
    return [each for each in layer.peers or [layer] if each.type == layer.type]


def with_block(layer: Layer, block: str) -> list[Layer]:
    """The net's layers that have this block of settings."""
    return [each for each in layer.peers if each.message.HasField(block)]


def writer(reader: Layer, position: int) -> Layer | None:
    """The layer that produces a bottom, as the file has it: Split layers are not yet inserted."""
    name = reader.message.bottom[position]
    earlier = reader.peers[: reader.peers.index(reader)] if reader.peers else []
    return next((layer for layer in reversed(earlier) if name in layer.message.top), None)


def nearest_convolutions(reader: Layer, position: int) -> Iterator[Layer]:
    """The last convolution on each path that leads to a bottom."""
    pending, seen = [writer(reader, position)], set()
    while pending:
        layer = pending.pop()
        if layer is None or layer in seen:
            continue
        seen.add(layer)
        if layer.message.HasField("convolution_param"):
            yield layer
        else:
            pending += [writer(layer, index) for index in range(len(layer.message.bottom))]
