"""Blobs that change between a layer's forward pass and its backward pass, which in Caffe reads them as they are."""

from collections import defaultdict
from collections.abc import Iterable

from caffe._live.blobs import Blobs
from caffe._live.slots import Slot
from caffec.ir.description import NetInfo
from caffec.ir.types import Array
from caffec.layers import layer_types


class Edits:
    def __init__(self, info: NetInfo, blobs: Blobs) -> None:
        self._count = len(info.net.layers)
        self._blobs = blobs
        self._reads: dict[int, Iterable[str]] = {}
        self._readers: dict[Slot, list[int]] = defaultdict(list)
        # The first layer to write each slot.
        self._makers: dict[Slot, int] = {}
        # The layers that have had one of those blobs changed since they ran.
        self._affected: set[int] = set()
        for index, layer in enumerate(info.net.layers):
            for name in layer.tops:
                self._makers.setdefault(blobs[name].data_slot, index)
            self._reads[index] = (
                layer_types.get(layer.type).backward_reads(layer) if info.backward.layers[index] else ()
            )
            for name in self._reads[index]:
                blobs[name].data_slot.tracks_edits = True
                self._readers[blobs[name].data_slot].append(index)
        for name in blobs.kept:
            self._makers.pop(blobs[name].data_slot, None)

    def note_forward(self, layers: range) -> None:
        """A partial pass also changes the bottoms of the layers that it stops short of."""
        self._notice()
        if self._affected:
            self._affected.difference_update(layers)
        for slot, readers in self._readers.items() if layers.stop < self._count else ():
            if self._makers.get(slot, -1) in layers:
                self._affected.update(index for index in readers if index >= layers.stop)

    def among(self, layers: Iterable[int]) -> dict[int, dict[str, Array]]:
        """For each layer that is affected, copies of all the blobs that its backward pass reads."""
        self._notice()
        return {
            index: {name: self._blobs[name].peek().copy() for name in self._reads[index]}
            for index in self._affected.intersection(layers)
        }

    def _notice(self) -> None:
        for slot, readers in self._readers.items():
            if slot.shadow is not None and slot.take_edit():
                self._affected.update(readers)
