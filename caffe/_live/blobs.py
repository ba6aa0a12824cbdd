"""A net's blobs, and which of them a range of layers reads and changes."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import SupportsIndex

from caffe._live.slots import Session, Slot
from caffec.ir.description import NetInfo
from caffec.ir.net import Layer
from caffec.ir.types import Array, Shape
from caffec.layers import layer_types
from caffec.layers.blob import Blob

_MAX_RANGES = 4096


class NetBlob(Blob):
    """A blob of a net. Blobs that share their data in Caffe, such as the tops of a Split, share a slot."""

    def __init__(self, shape: Shape, data: Slot, diff: Slot) -> None:
        super().__init__()
        self.data_slot = data
        self.diff_slot = diff
        self.resize(shape)

    def reshape(self, *dims: SupportsIndex) -> None:
        super().reshape(*dims)
        self.resize(self.shape)

    def resize(self, shape: Shape) -> None:
        """`reshape`, to a shape that is known to be valid."""
        self._shape, self._count = shape, math.prod(shape)
        self.data_slot.reserve(self._count)
        self.diff_slot.reserve(self._count)

    def peek(self) -> Array:
        return self.data_slot.peek(self._shape)

    def _view(self, name: str) -> Array:
        return (self.data_slot if name == "data" else self.diff_slot).view(self.shape)


@dataclass(frozen=True)
class ForwardUse:
    # The blobs whose present contents go in, and their slots.
    fed: tuple[str, ...]
    fed_slots: frozenset[Slot]
    # The layers without bottoms that fill their tops, and those tops by position.
    sources: tuple[tuple[int, int, str], ...]
    # For each slot that other layers change, the name under which the last of them does.
    computed: dict[Slot, str]


@dataclass(frozen=True)
class BackwardUse:
    # The layers that run.
    layers: tuple[int, ...]
    # The blobs whose present diffs go in, those whose diffs are replaced, and those of them that earlier layers make.
    seeds: tuple[str, ...]
    computed: dict[Slot, str]
    leaving: tuple[str, ...]


class Blobs(dict[str, NetBlob]):
    def __init__(self, info: NetInfo, kept: Mapping[str, float], session: Session) -> None:
        """What scripts write to the `kept` blobs stays, since in Caffe their layers fill them only once."""
        super().__init__()
        self._info = info
        self.kept = kept
        weights = {top: w for layer in info.net.layers for top, w in zip(layer.tops, layer.loss_weights, strict=True)}
        for layer in info.net.layers:
            for name in layer.tops:
                if name not in self:
                    shared = _shares_storage(layer)
                    data = self[layer.bottoms[0]].data_slot if shared else Slot(session, kept.get(name, 0.0))
                    self[name] = NetBlob(info.blob_shapes[name], data, Slot(session, weights[name]))
        self._forward_uses: dict[range, ForwardUse] = {}
        self._backward_uses: dict[range, BackwardUse] = {}

    def resize(self, shapes: Mapping[str, Shape]) -> None:
        for name, shape in shapes.items():
            if self[name]._shape != shape:
                self[name].resize(shape)

    def forward_use(self, layers: range) -> ForwardUse:
        if layers not in self._forward_uses:
            if len(self._forward_uses) > _MAX_RANGES:
                self._forward_uses, self._backward_uses = {}, {}
            self._forward_uses[layers] = self._find_forward_use(layers)
        return self._forward_uses[layers]

    def backward_use(self, layers: range) -> BackwardUse:
        if layers not in self._backward_uses:
            self._backward_uses[layers] = self._find_backward_use(layers)
        return self._backward_uses[layers]

    def _find_forward_use(self, layers: range) -> ForwardUse:
        fed: dict[str, None] = {}
        made: set[str] = set()
        sources = []
        computed: dict[Slot, str] = {}
        for index in layers:
            layer = self._info.net.layers[index]
            fed.update((name, None) for name in layer.bottoms if name not in made)
            made.update(layer.tops)
            if not layer.bottoms and layer_types.get(layer.type).expand is None:
                fed.update((name, None) for name in layer.tops if name in self.kept)
                sources += [(index, place, name) for place, name in enumerate(layer.tops) if name not in self.kept]
            elif not _shares_storage(layer):
                computed.update((self[name].data_slot, name) for name in layer.tops)
        return ForwardUse(tuple(fed), frozenset(self[name].data_slot for name in fed), tuple(sources), computed)

    def _find_backward_use(self, layers: range) -> BackwardUse:
        needs = self._info.backward
        running = tuple(index for index in layers if needs.layers[index])
        seeds: dict[str, None] = {}
        computed: dict[str, None] = {}
        for index in reversed(running):
            layer = self._info.net.layers[index]
            seeds.update((name, None) for name in layer.tops if name not in computed)
            wanted = zip(layer.bottoms, needs.bottoms[index], strict=True)
            computed.update((name, None) for name, wants in wanted if wants)
        members = [self._info.net.layers[index] for index in layers]
        made = {name for layer in members for name in layer.tops if name not in layer.bottoms}
        leaving = tuple(name for name in computed if name not in made)
        return BackwardUse(running, tuple(seeds), {self[name].diff_slot: name for name in computed}, leaving)


def _shares_storage(layer: Layer) -> bool:
    return layer_types.get(layer.type).shares_storage(len(layer.bottoms), len(layer.tops))
