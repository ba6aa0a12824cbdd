"""A net's blobs, and which of them a range of layers reads and changes."""

import functools
import math
from dataclasses import dataclass
from typing import SupportsIndex

from caffe._live.slots import Slot
from caffe._live.views import Clock
from caffec import proto
from caffec.compiler.net.describe import NetInfo
from caffec.ir.net import Layer
from caffec.ir.types import Array, Shape
from caffec.layers import layer_types
from caffec.layers.blob import Blob

_RANGES_KEPT = 1024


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

    def _view(self, name: str) -> Array:
        return (self.data_slot if name == "data" else self.diff_slot).view(self.shape)


@dataclass(frozen=True)
class ForwardUse:
    # The blobs whose present contents go in.
    fed: tuple[str, ...]
    # For each slot that compiled layers change, the name under which the last of them does.
    computed: dict[Slot, str]


@dataclass(frozen=True)
class BackwardUse:
    # The blobs whose present diffs go in, and those whose diffs are replaced.
    seeds: tuple[str, ...]
    computed: tuple[str, ...]


class Blobs(dict[str, NetBlob]):
    def __init__(self, info: NetInfo, clock: Clock) -> None:
        super().__init__()
        self._info = info
        # What scripts write to these stays, since in Caffe their layers never write to them after setup.
        self.kept: dict[str, float] = {name: value for layer in info.net.layers for name, value in _kept_tops(layer)}
        weights = {top: w for layer in info.net.layers for top, w in zip(layer.tops, layer.loss_weights, strict=True)}
        for layer in info.net.layers:
            for name in layer.tops:
                if name not in self:
                    shared = _shares_storage(layer)
                    data = self[layer.bottoms[0]].data_slot if shared else Slot(clock, self.kept.get(name, 0.0))
                    self[name] = NetBlob(info.blob_shapes[name], data, Slot(clock, weights[name]))
        self.forward_use = functools.lru_cache(_RANGES_KEPT)(self._forward_use)
        self.backward_use = functools.lru_cache(_RANGES_KEPT)(self._backward_use)

    def _forward_use(self, layers: range) -> ForwardUse:
        fed: dict[str, None] = {}
        made: set[str] = set()
        computed: dict[Slot, str] = {}
        for layer in (self._info.net.layers[index] for index in layers):
            fed.update((name, None) for name in layer.bottoms if name not in made)
            fed.update((name, None) for name in layer.tops if name in self.kept and not layer.bottoms)
            made.update(layer.tops)
            if layer_types.get(layer.type).expand and not _shares_storage(layer):
                computed.update((self[name].data_slot, name) for name in layer.tops)
        return ForwardUse(tuple(fed), computed)

    def _backward_use(self, layers: range) -> BackwardUse:
        needs = self._info.backward
        seeds: dict[str, None] = {}
        computed: dict[str, None] = {}
        for index in reversed(layers):
            if needs.layers[index]:
                layer = self._info.net.layers[index]
                seeds.update((name, None) for name in layer.tops if name not in computed)
                wanted = zip(layer.bottoms, needs.bottoms[index], strict=True)
                computed.update((name, None) for name, wants in wanted if wants)
        return BackwardUse(tuple(seeds), tuple(computed))


def _shares_storage(layer: Layer) -> bool:
    return layer_types.get(layer.type).shares_storage(len(layer.bottoms), len(layer.tops))


def _kept_tops(layer: Layer) -> list[tuple[str, float]]:
    if layer.type == "Input":
        return [(name, 0.0) for name in layer.tops]
    if layer.type != "DummyData":
        return []
    fillers = list(layer.message.dummy_data_param.data_filler) or [proto.new("FillerParameter")]
    pairs = zip(layer.tops, fillers * len(layer.tops), strict=False)
    return [(name, filler.value) for name, filler in pairs if filler.type == "constant"]
