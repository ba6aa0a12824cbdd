"""Blobs that change between a layer's forward pass and its backward pass, which in Caffe reads them as they are."""

from collections import defaultdict
from collections.abc import Iterable

from caffe._live.blobs import Blobs
from caffe._live.slots import Slot
from caffec.compiler.net.describe import NetInfo
from caffec.ir.net import Layer
from caffec.ir.types import Array
from caffec.layers import layer_types

# What each of Caffe's backward passes reads. Other layers read only what they put aside going forward.
# These read blobs that are on the tape as they are...
_READ_BOTTOMS = {"Convolution", "Deconvolution", "InnerProduct", "ELU", "LSTM", "RNN"}
_READ_TOPS = {"Sigmoid", "TanH", "Exp", "Softmax", "Swish", "ELU", "MVN"}
# ...and the tape of these is made again: from all bottoms, from all unless the layer works in place, from the labels.
_FROM_BOTTOMS = {
    *("ReLU", "ReLU6", "Clip", "AbsVal", "Reduction", "Embed", "BatchReindex", "MultinomialLogisticLoss"),
    *("ConvolutionDepthwise", "DepthwiseConvolution", "Axpy"),
}
_FROM_BOTTOMS_APART = {"PReLU", "Scale", "BNLL", "Log", "Power"}
_FIRST_LABEL = {"SoftmaxWithLoss": 1, "SigmoidCrossEntropyLoss": 1, "InfogainLoss": 1, "ContrastiveLoss": 2}


def _taped_blobs(layer: Layer) -> list[str]:
    bottoms = layer.bottoms if layer.type in _READ_BOTTOMS else ()
    return [*bottoms, *(layer.tops if layer.type in _READ_TOPS else ())]


def _retaped_bottoms(layer: Layer) -> list[str]:
    eltwise = layer.message.eltwise_param
    if layer.type in _FROM_BOTTOMS or (layer.type == "Eltwise" and eltwise.operation == eltwise.PROD):
        return list(layer.bottoms)
    if layer.type in _FROM_BOTTOMS_APART:
        return [name for name in layer.bottoms if name not in layer.tops]
    return list(layer.bottoms[_FIRST_LABEL.get(layer.type, len(layer.bottoms)) :])


class Edits:
    def __init__(self, info: NetInfo, blobs: Blobs) -> None:
        self._layers = info.net.layers
        self._blobs = blobs
        self._readers: dict[Slot, list[int]] = defaultdict(list)
        # The first layer to write each slot.
        self._makers: dict[Slot, int] = {}
        # For each layer, the slots that have changed since it ran, and what they held then if that is known.
        self._changed: dict[int, dict[Slot, Array | None]] = defaultdict(dict)
        for index, layer in enumerate(self._layers):
            for name in layer.tops:
                self._makers.setdefault(blobs[name].data_slot, index)
            for name in _watched(layer) if info.backward.layers[index] else ():
                blobs[name].data_slot.tracks_edits = True
                self._readers[blobs[name].data_slot].append(index)
        for name in blobs.kept:
            self._makers.pop(blobs[name].data_slot, None)

    def notice(self) -> None:
        for slot, readers in self._readers.items():
            if (before := slot.take_edit()) is not None:
                for index in readers:
                    self._changed[index].setdefault(slot, before)

    def note_forward(self, layers: range) -> None:
        """A partial pass also changes the bottoms of the layers that it stops short of."""
        self.notice()
        for index in layers:
            self._changed.pop(index, None)
        for slot, readers in self._readers.items() if layers.stop < len(self._layers) else ():
            if self._makers.get(slot, -1) in layers:
                for index in readers:
                    if index >= layers.stop:
                        self._changed[index].setdefault(slot, None)

    def touch(self, index: int) -> bool:
        return bool(self._changed.get(index))

    def taped_blobs(self, index: int) -> dict[str, Array]:
        """The changed blobs that are to replace their copies on a layer's tape."""
        names = self._among(index, _taped_blobs(self._layers[index]))
        return {name: self._blobs[name].data.copy() for name in names}

    def bottoms_to_retape(self, index: int) -> dict[str, Array]:
        """All the bottoms from which to make a layer's tape again, or none if it stands."""
        layer = self._layers[index]
        read = _retaped_bottoms(layer)
        if not self._among(index, read):
            return {}
        bottoms = {}
        for name in layer.bottoms:
            blob = self._blobs[name]
            before = None if name in read else self._changed[index].get(blob.data_slot)
            if before is None or before.size < blob.count:
                bottoms[name] = blob.data.copy()
            else:
                bottoms[name] = before[: blob.count].reshape(blob.shape)
        return bottoms

    def _among(self, index: int, names: Iterable[str]) -> list[str]:
        return [name for name in names if self._blobs[name].data_slot in self._changed[index]]


def _watched(layer: Layer) -> list[str]:
    if layer_types.get(layer.type).expand is None:
        return [*layer.bottoms, *layer.tops] if layer.bottoms else []
    return [*_taped_blobs(layer), *(layer.bottoms if _retaped_bottoms(layer) else ())]
