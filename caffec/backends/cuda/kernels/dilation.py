"""Engine `caffe` for a dilated convolution: a rewrite into an undilated one, which needs no im2col buffer.

With a dilation of d and a stride of 1, a result reads only pixels that lie a multiple of d from one another. So each
image falls into d smaller ones along each axis, which join the batch (space-to-batch).
"""

import dataclasses
import math
from collections.abc import Sequence

from caffec import proto
from caffec.backends.cuda.kernels.channels_last import to_channels_last
from caffec.backends.cuda.kernels.convolution import is_depthwise
from caffec.backends.cuda.kernels.engines import cudnn
from caffec.backends.cuda.kernels.tuned import accepts
from caffec.ir import ops, opset
from caffec.ir.graph import Node, Value
from caffec.ir.layout import channels_last, row_major
from caffec.ir.types import Shape
from caffec.ir.window import Window

# In a small image with a wide dilation, most of the work would be on the pixels that fill up the smaller images.
_MAX_WASTE = 2


def undilate(node: Node[opset.Convolution], nhwc: bool) -> Sequence[Value] | None:
    op, window, layer = node.op, node.op.window, node.role.layer
    dilation, result = window.dilation, node.outputs[0]
    if max(dilation, default=1) == 1 or max(window.stride) > 1 or not accepts(node):
        return None
    first, second = node.inputs
    x, y, w = {opset.Conv: (first, result, second), opset.ConvDataGrad: (result, first, second)}.get(
        type(op), (first, second, result)
    )
    # A depthwise convolution has no buffer as it is, and a layer that names engine CAFFE is to do without cuDNN.
    names_caffe = layer and proto.enum_name(layer.message.convolution_param, "engine") == "CAFFE"
    if names_caffe or is_depthwise(op, [first.shape, second.shape, result.shape]):
        return None
    # The part of the padding that is a multiple of the dilation stays the convolution's own.
    pad, margins = zip(*map(divmod, window.pad, dilation), strict=True)
    plain = Window(window.kernel, window.stride, pad, (1,) * len(pad))
    positions = tuple(-(-length // step) for length, step in zip(y.shape[2:], dilation, strict=True))
    if math.prod(positions + dilation) > _MAX_WASTE * math.prod(y.shape[2:]):
        return None
    size, nhwc = plain.deconvolved(positions), nhwc and x.rank == 4
    images, responses = _Phases(dilation, size, margins, nhwc), _Phases(dilation, positions, (0,) * len(pad), nhwc)

    def convolve(small: opset.Convolution, *operands: Value) -> Value:
        (value,) = result.graph.append(inner := Node(small, list(operands), [], node.role, cudnn.name))
        return ((nhwc and to_channels_last(inner)) or [value])[0]

    if isinstance(op, opset.ConvDataGrad):
        gradient = convolve(dataclasses.replace(op, window=plain, size=size), responses.split(y), w)
        return [images.join(gradient, x.shape)]
    if isinstance(op, opset.ConvWeightGrad):
        return [convolve(dataclasses.replace(op, window=plain), images.split(x), responses.split(y))]
    return [responses.join(convolve(dataclasses.replace(op, window=plain), images.split(x), w), y.shape)]


@dataclasses.dataclass(frozen=True)
class _Phases:
    """Along each axis, so many small images of this size interleave to make one that begins with a margin of zeros."""

    counts: Shape
    size: Shape
    margins: Shape
    nhwc: bool

    def split(self, x: Value) -> Value:
        axes = zip(self.counts, self.size, self.margins, x.shape[2:], strict=True)
        widths = [(0, 0), (0, 0), *((margin, count * size - margin - length) for count, size, margin, length in axes)]
        order = self._order(x.rank)
        padded = ops.pad(ops.transpose(x, order), [widths[axis] for axis in order])
        whole, small = self._axes(x.rank)
        lengths = self._lengths(x.shape)
        phases = ops.transpose(ops.reshape(padded, [lengths[name] for name in whole]), list(map(whole.index, small)))
        shape = (x.shape[0] * math.prod(self.counts), x.shape[1], *self.size)
        return self._stacked(phases, shape)

    def join(self, x: Value, shape: Shape) -> Value:
        whole, small = self._axes(x.rank)
        lengths = self._lengths(shape)
        phases = ops.reshape(ops.transpose(x, self._order(x.rank)), [lengths[name] for name in small])
        padded = (*shape[:2], *(count * size for count, size in zip(self.counts, self.size, strict=True)))
        x = self._stacked(ops.transpose(phases, list(map(small.index, whole))), padded)
        for axis, margin in enumerate(self.margins, 2):
            x = x if x.shape[axis] == shape[axis] else ops.narrow(x, axis, margin, shape[axis])
        return x

    def _order(self, rank: int) -> tuple[int, ...]:
        return channels_last(rank) if self.nhwc else row_major(rank)

    def _stacked(self, x: Value, shape: Shape) -> Value:
        """Images of this shape, from their elements in the order of memory."""
        order = self._order(len(shape))
        in_memory = ops.reshape(x, [shape[axis] for axis in order])
        return ops.transpose(in_memory, [order.index(axis) for axis in range(len(shape))])

    def _axes(self, rank: int) -> tuple[list[str], list[str]]:
        """In the order of memory: for the whole images, and for the small ones."""
        names = [["image"], ["channel"], *([f"pixel{n}", f"phase{n}"] for n in range(rank - 2))]
        whole = [name for axis in self._order(rank) for name in names[axis]]
        phases = [name for name in whole if name.startswith("phase")]
        return whole, ["image", *phases, *(name for name in whole[1:] if name not in phases)]

    def _lengths(self, shape: Shape) -> dict[str, int]:
        pixels = {f"pixel{n}": size for n, size in enumerate(self.size)}
        phases = {f"phase{n}": count for n, count in enumerate(self.counts)}
        return {"image": shape[0], "channel": shape[1], **pixels, **phases}
