"""A net for inference as Caffe files, with BatchNorm, Scale and Bias folded into the linear layer before them."""

import contextlib
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from caffec import proto
from caffec.api.nets import open_net
from caffec.export.comparison import compare, declared_inputs, sample_inputs, stray_share
from caffec.export.filters import scaled_filters
from caffec.formats.atomic import all_or_none, replacing
from caffec.formats.weights import LayerWeights, write_weights
from caffec.grammar import parse_text
from caffec.ir.net import TRAIN, Layer, NetState
from caffec.ir.types import Array
from caffec.layers import layer_types
from caffec.proto import Message, to_text
from caffec.runtime.net import Net

_LINEAR_BLOCKS = {
    "Convolution": "convolution_param",
    "ConvolutionDepthwise": "convolution_param",
    "Deconvolution": "convolution_param",
    "DepthwiseConvolution": "convolution_param",
    "InnerProduct": "inner_product_param",
}


@dataclass
class FoldedNet:
    name: str
    layers: list[LayerWeights] = field(default_factory=list)
    removed: set[Layer] = field(default_factory=set)

    def prototxt(self) -> str:
        return to_text(proto.new("NetParameter", name=self.name or None, layer=[each.message for each in self.layers]))


def fold_net(net: Net) -> FoldedNet:
    """The layers of the net's own state, without their rules and without the splits that Caffe adds by itself."""
    folded = FoldedNet(net.graph.name)
    for index, layer in enumerate(net.graph.layers):
        if layer in folded.removed or layer not in layer.peers:
            continue
        message = type(layer.message)()
        message.CopyFrom(layer.message)
        for name in ("include", "exclude", "blobs"):
            message.ClearField(name)
        if layer_types.get(layer.type).is_input:
            del message.input_param.shape[:]
            for shape in net.info.top_shapes[index]:
                message.input_param.shape.add(dim=shape)
        arrays = _arrays(net, index)
        if layer.type in _LINEAR_BLOCKS and len(layer.tops) == 1 and not layer.aliases:
            arrays = _absorb(net, index, message, arrays, folded.removed)
        folded.layers.append(LayerWeights(message, arrays))
    return folded


def _arrays(net: Net, index: int) -> list[Array]:
    return [net.weights.data(use.param).read().reshape(use.shape) for use in net.info.uses[index]]


def _absorb(net: Net, index: int, message: Message, arrays: list[Array], removed: set[Layer]) -> list[Array]:
    """Make `message` do the work of the affine layers that follow it, and give its new weights."""
    layers, param = net.graph.layers, getattr(message, _LINEAR_BLOCKS[message.type])
    shape = net.info.top_shapes[index][0]
    axis = param.axis % len(net.info.bottom_shapes[index][0])
    scale, shift = np.ones(shape[axis]), arrays[1].astype(np.float64) if param.bias_term else np.zeros(shape[axis])
    last = index
    while (reader := _reader(net, last)) is not None:
        affine = _affine(layers[reader], _arrays(net, reader), axis, len(shape))
        if affine is None or not all(np.isfinite(part).all() for part in affine):
            break
        scale, shift, last = scale * affine[0], shift * affine[0] + affine[1], reader
        removed.add(layers[reader])
    if last == index:
        return arrays
    message.top[0] = layers[last].message.top[0]
    param.bias_term = True
    # Weights that were shared are now this layer's own.
    for spec in message.param:
        spec.ClearField("name")
        spec.ClearField("share_mode")
    if message.type == "InnerProduct":
        weights = scaled_filters(arrays[0], scale, param.transpose)
    else:
        weights = scaled_filters(arrays[0], scale, message.type == "Deconvolution", param.group)
    return [weights.astype(np.float32), shift.astype(np.float32)]


def _reader(net: Net, index: int) -> int | None:
    """The one layer that reads this one's top. A top with several readers, or with a loss too, is read by a Split."""
    layers = net.graph.layers
    return next(
        (later for later in range(index + 1, len(layers)) if layers[index].tops[0] in layers[later].bottoms), None
    )


def _affine(layer: Layer, arrays: list[Array], axis: int, rank: int) -> tuple[Array, Array] | None:
    """The layer's factor and term for each index along `axis`, if that is all it does."""
    message, blobs = layer.message, [array.astype(np.float64) for array in arrays]
    if len(layer.bottoms) != 1 or any(message.loss_weight):
        return None
    if layer.type == "BatchNorm":
        param = message.batch_norm_param
        stored = param.use_global_stats if param.HasField("use_global_stats") else layer.phase != TRAIN
        if not stored or axis != 1 or len(blobs) != 3:
            return None
        mean, variance = (total / blobs[2] if blobs[2] else 0 * total for total in blobs[:2])
        with np.errstate(all="ignore"):
            gain = 1 / np.sqrt(variance + param.eps)
            return gain, -mean * gain
    if layer.type not in ("Scale", "Bias"):
        return None
    param = message.scale_param if layer.type == "Scale" else message.bias_param
    if blobs[0].ndim > 1 or (blobs[0].ndim == 1 and param.axis % rank != axis):
        return None
    if layer.type == "Bias":
        return np.ones(()), blobs[0]
    return blobs[0], blobs[1] if param.bias_term else np.zeros(())


def check_folded(net: Net, folded: FoldedNet) -> float:
    """The largest relative difference between the two nets' outputs. A mismatch is an error."""
    for layer in net.graph.layers:
        if layer.type == "HDF5Output":
            message = "would overwrite its file when the export is checked"
            raise layer.problem("not-exportable", message, help="remove it, or export a deploy net")
    shapes = declared_inputs(net)
    feed = sample_inputs(shapes)
    document = parse_text(folded.prototxt(), "NetParameter", "<folded net>")
    with contextlib.closing(open_net(document, NetState(), net.options, shapes=shapes, seed=net.seed)) as copy:
        written = [uses for layer, uses in zip(copy.graph.layers, copy.info.uses, strict=True) if layer in layer.peers]
        for uses, stored in zip(written, folded.layers, strict=True):
            for use, array in zip(uses, stored.arrays, strict=True):
                copy.weights.assign(use.param, array)
        # A host layer, such as DetectionOutput, is copied as it is. It may sort what rounding can swap.
        hosted = [host.layer for host in net.hosts.layers.values() if host.layer.bottoms]
        skipped = {name for layer in hosted for name in layer.tops}
        sources = {name for layer in hosted for name in layer.message.bottom}
        names = sorted((set(net.graph.outputs) | sources).difference(skipped) & copy.info.blob_shapes.keys())
        own, theirs = (each.forward(feed, observe=names).blobs for each in (net, copy))
    return max((compare(name, theirs[name], own[name], stray_share(net)) for name in names), default=0.0)


def write_folded(folded: FoldedNet, prototxt: Path, caffemodel: Path) -> None:
    with all_or_none():
        write_weights(caffemodel, folded.name, folded.layers)
        with replacing(prototxt) as temporary:
            temporary.write_bytes(folded.prototxt().encode())
