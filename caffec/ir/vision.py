"""The ops that detection and segmentation add to `opset`, and the functions for them that `ops` exports.

Regions and boxes are data, so no shape depends on where they lie, and a kernel stays in bounds whatever they hold.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from caffec.ir.graph import Value
from caffec.ir.opset import Broadcast, Op
from caffec.ir.types import Array, Shape

# Along each axis of a bin of RegionAlign. It bounds the time that an absurd region takes.
MAX_SAMPLES = 1024


def _are_images(*shapes: Shape) -> bool:
    return all(len(shape) == 4 for shape in shapes)


@dataclass(frozen=True)
class Resampling(Op):
    """`size` is the spatial size of the result."""

    size: Shape

    def infer(self, shapes: list[Shape]) -> list[Shape]:
        self.require(len(shapes) == 1 and _are_images(*shapes) and len(self.size) == 2, shapes)
        return [(*shapes[0][:2], *self.size)]


@dataclass(frozen=True)
class Resize(Resampling):
    """Bilinear, with the corner pixels aligned. Each result reads the four pixels that `resize_taps` names."""

    def flops(self, shapes: list[Shape]) -> int:
        return 9 * math.prod(shapes[0][:2]) * math.prod(self.size)


@dataclass(frozen=True)
class ResizeGrad(Resampling):
    """(dy)."""

    def flops(self, shapes: list[Shape]) -> int:
        return 9 * math.prod(shapes[0])


def resize_ratio(before: int, after: int) -> np.float32:
    """Interp works out positions in float32, whatever the net's type."""
    return np.float32(before - 1) / np.float32(after - 1) if after > 1 else np.float32(0)


def resize_taps(before: int, after: int) -> tuple[Array, Array]:
    """For each pixel of a resized line, the two pixels that it blends, and their weights."""
    positions = resize_ratio(before, after) * np.arange(after, dtype=np.float32)
    low = np.minimum(positions.astype(np.int64), before - 1)
    share = positions.astype(np.float64) - low
    return np.column_stack([low, np.minimum(low + 1, before - 1)]), np.column_stack([1 - share, share])


class Bins(NamedTuple):
    """A grid of rectangles in each region. The layer works them out, since each fork rounds in its own way.

    A bin has the rows from its top up to but not including its bottom, and likewise the columns. All numbers are
    truncated and clamped into the images, and a bin with NaN for a bound is empty.
    """

    # (regions,)
    images: Value
    # (regions, rows of the grid)
    tops: Value
    bottoms: Value
    # (regions, columns of the grid)
    lefts: Value
    rights: Value


@dataclass(frozen=True)
class BinPool(Op):
    """An op whose operands after the first are `Bins`."""

    def grid(self, shapes: list[Shape]) -> Shape:
        """The numbers of regions, and of rows and columns in each."""
        self.require([len(shape) for shape in shapes] == [4, 1, 2, 2, 2, 2], shapes)
        _, (count,), tops, bottoms, lefts, rights = shapes
        self.require(tops == bottoms and lefts == rights and tops[0] == lefts[0] == count, shapes)
        return count, tops[1], lefts[1]

    def flops(self, shapes: list[Shape]) -> int:
        """As if each bin had one pixel: their sizes are data."""
        return math.prod(self.infer(shapes)[0])


@dataclass(frozen=True)
class RegionMaxPool(BinPool):
    """(x, *bins): each bin's first maximum in row order, or a NaN. An empty bin gives 0 at place -1.

    If `indexed`, also its place (image * height + row) * width + column, as int32.
    """

    indexed: bool = True

    def infer(self, shapes: list[Shape]) -> list[Shape]:
        count, *size = self.grid(shapes)
        return [(count, shapes[0][1], *size)] * (2 if self.indexed else 1)

    def infer_types(self, dtypes: list[str]) -> list[str]:
        return super().infer_types(dtypes) + (["int32"] if self.indexed else [])


@dataclass(frozen=True)
class RegionMaxPoolGrad(Op):
    """(dy, places): adds each dy at its place in zeros of `shape`. A place outside them is skipped."""

    shape: Shape

    def infer(self, shapes: list[Shape]) -> list[Shape]:
        dy, places = shapes
        self.require(_are_images(dy, self.shape) and dy == places and dy[1] == self.shape[1], shapes)
        return [self.shape]

    def infer_types(self, dtypes: list[str]) -> list[str]:
        self.require(dtypes[1:] == ["int32"], dtypes)
        return super().infer_types(dtypes[:1])

    def flops(self, shapes: list[Shape]) -> int:
        return math.prod(shapes[0])


@dataclass(frozen=True)
class PositionSensitivePool(BinPool):
    """(x, *bins): each bin's mean, or 0 if it is empty, over channels of its own: x's are (channel, row, column)."""

    def infer(self, shapes: list[Shape]) -> list[Shape]:
        count, rows, columns = self.grid(shapes)
        self.require(rows * columns > 0 and shapes[0][1] % (rows * columns) == 0, shapes)
        return [(count, shapes[0][1] // (rows * columns), rows, columns)]


@dataclass(frozen=True)
class PositionSensitivePoolGrad(BinPool):
    """(dy, *bins), for an x of `shape`."""

    shape: Shape

    def infer(self, shapes: list[Shape]) -> list[Shape]:
        self.require(PositionSensitivePool().infer([self.shape, *shapes[1:]]) == shapes[:1], shapes)
        return [self.shape]


@dataclass(frozen=True)
class RegionAlign(Op):
    """(x, regions): cuts each region into `size` equal bins, and gives the mean of bilinear samples in each.

    A region is a row (image, left, top, right, bottom), in which pixel i lies at i. A bin has `samples` along each
    axis, or with 0 its length rounded up, to at most `MAX_SAMPLES`. A sample is moved onto the image if it lies no
    more than a pixel outside, and otherwise counts as 0.
    """

    size: Shape
    samples: int

    def infer(self, shapes: list[Shape]) -> list[Shape]:
        x, regions = shapes
        self.require(_are_images(x) and regions[1:] == (5,), shapes)
        self.require(len(self.size) == 2 and type(self.samples) is int and 0 <= self.samples <= MAX_SAMPLES, shapes)
        return [(regions[0], x[1], *self.size)]

    def flops(self, shapes: list[Shape]) -> int:
        return 8 * max(self.samples, 1) ** 2 * math.prod(self.infer(shapes)[0])


@dataclass(frozen=True)
class RegionAlignGrad(Op):
    """(dy, regions), for an x of `shape`."""

    shape: Shape
    samples: int

    def infer(self, shapes: list[Shape]) -> list[Shape]:
        dy, regions = shapes
        self.require(RegionAlign(dy[2:], self.samples).infer([self.shape, regions]) == [dy], shapes)
        return [self.shape]

    def flops(self, shapes: list[Shape]) -> int:
        return 8 * max(self.samples, 1) ** 2 * math.prod(shapes[0])


@dataclass(frozen=True)
class NMS(Op):
    """(boxes, scores): SSD's non-maximum suppression, for each image and class.

    Boxes are (image, box, 4) of left, top, right and bottom, and scores (image, class, box). The candidates are the
    `top_k` best of those above `score_threshold`; a tie goes to the lowest index. Each in turn is kept if its
    intersection over union with every box kept so far is at most `overlap_threshold`. While that is above 0.5, each
    box that is kept multiplies it by `eta`.

    The result is (image, class, capacity): the indices of the first that are kept, as int32, and then -1.
    """

    overlap_threshold: float
    score_threshold: float
    eta: float
    top_k: int
    capacity: int

    def infer(self, shapes: list[Shape]) -> list[Shape]:
        boxes, scores = shapes
        self.require(len(scores) == 3 and boxes == (scores[0], scores[2], 4), shapes)
        self.require(0 < self.top_k <= scores[2] and self.capacity > 0, shapes)
        return [(*scores[:2], self.capacity)]

    def infer_types(self, dtypes: list[str]) -> list[str]:
        super().infer_types(dtypes)
        return ["int32"]

    def flops(self, shapes: list[Shape]) -> int:
        """One comparison for each score: how many boxes are then compared is data."""
        return math.prod(shapes[1])


@dataclass(frozen=True)
class BatchedMatmul(Op):
    """(batch, m, k) by (batch, k, n)."""

    def infer(self, shapes: list[Shape]) -> list[Shape]:
        a, b = shapes
        self.require(len(a) == len(b) == 3 and a[0] == b[0] and a[2] == b[1], shapes)
        return [(a[0], a[1], b[2])]

    def flops(self, shapes: list[Shape]) -> int:
        return 2 * math.prod(shapes[0]) * shapes[1][2]


def resize(x: Value, size: Shape) -> Value:
    return x.graph.add(Resize(size), x)[0]


def resize_grad(dy: Value, size: Shape) -> Value:
    return dy.graph.add(ResizeGrad(size), dy)[0]


def region_max_pool(x: Value, bins: Bins) -> tuple[Value, Value]:
    maxima, places = x.graph.add(RegionMaxPool(), x, *bins)
    return maxima, places


def region_max_pool_grad(dy: Value, places: Value, shape: Shape) -> Value:
    return dy.graph.add(RegionMaxPoolGrad(shape), dy, places)[0]


def position_sensitive_pool(x: Value, bins: Bins) -> Value:
    return x.graph.add(PositionSensitivePool(), x, *bins)[0]


def position_sensitive_pool_grad(dy: Value, bins: Bins, shape: Shape) -> Value:
    return dy.graph.add(PositionSensitivePoolGrad(shape), dy, *bins)[0]


def region_align(x: Value, regions: Value, size: Shape, samples: int = 0) -> Value:
    return x.graph.add(RegionAlign(size, samples), x, regions)[0]


def region_align_grad(dy: Value, regions: Value, shape: Shape, samples: int = 0) -> Value:
    return dy.graph.add(RegionAlignGrad(shape, samples), dy, regions)[0]


def nms(
    boxes: Value,
    scores: Value,
    capacity: int,
    overlap_threshold: float,
    *,
    score_threshold: float = -math.inf,
    top_k: int | None = None,
    eta: float = 1.0,
) -> Value:
    """Without `top_k`, every box above the score threshold is a candidate."""
    graph, (images, classes, count) = boxes.graph, scores.shape
    top_k = count if top_k is None else min(top_k, count)
    if top_k == 0 or capacity == 0:
        return graph.add(Broadcast((images, classes, capacity), ()), graph.constant(-1, "int32"))[0]
    return graph.add(NMS(overlap_threshold, score_threshold, eta, top_k, capacity), boxes, scores)[0]


def batched_matmul(a: Value, b: Value) -> Value:
    """The gradients are `batched_matmul` too, of dy and the other operand transposed."""
    return a.graph.add(BatchedMatmul(), a, b)[0]
