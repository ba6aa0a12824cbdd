"""The region pooling of Fast R-CNN and R-FCN: ROIPooling and PSROIPooling.

A region is a row (image, left, top, right, bottom). Regions are data, so no op's shape may depend on their sizes.
"""

import math
from typing import NamedTuple

from caffec.ir import ops
from caffec.ir.graph import Value
from caffec.ir.types import shape_text
from caffec.layers.base import Expansion, layer
from caffec.layers.forks.range_maxima import RangeMaxima, Ranges
from caffec.layers.shape_checks import require_images
from caffec.layers.site import LayerSite


class _Regions(NamedTuple):
    image: Value
    left: Value
    top: Value
    right: Value
    bottom: Value


@layer("ROIPooling", bottoms=2, blocks=("roi_pooling_param",))
def roi_pooling(site: LayerSite, x: Value, rois: Value) -> Expansion:
    param = site.message.roi_pooling_param
    _require_positive(site, "roi_pooling_param", "pooled_h", "pooled_w")
    regions = _read_regions(site, x, rois)
    bins = (rois.shape[0], param.pooled_h, param.pooled_w)

    def ranges(low: Value, high: Value, axis: int) -> Ranges:
        first, last = _round(low * param.spatial_scale), _round(high * param.spatial_scale)
        steps = ops.broadcast(ops.maximum(last - first + 1, 1) / bins[axis], bins, [0])
        number, origin = ops.iota_like(steps, axis), ops.broadcast(first, bins, [0])
        return _clipped(ops.floor(number * steps) + origin, _ceil((number + 1) * steps) + origin, x.shape[axis + 1])

    rows, columns = ranges(regions.top, regions.bottom, 1), ranges(regions.left, regions.right, 2)
    maxima = RangeMaxima(site, x, ops.broadcast(regions.image, bins, [0]), rows, columns)
    y = ops.transpose(maxima.result, (0, 3, 1, 2))
    return Expansion(y, lambda dy: maxima.backward(ops.transpose(dy, (0, 2, 3, 1))))


@layer("PSROIPooling", bottoms=2, blocks=("psroi_pooling_param",), any_size=True)
def psroi_pooling(site: LayerSite, x: Value, rois: Value) -> Expansion:
    """Each bin has channels of its own, and its means are their product with a matrix of regions by pixels."""
    param = site.message.psroi_pooling_param
    _require_positive(site, "psroi_pooling_param", "spatial_scale", "output_dim", "group_size")
    regions = _read_regions(site, x, rois)
    (batch, channels, height, width), side, depth = x.shape, param.group_size, param.output_dim
    if channels != depth * side**2:
        message = f"needs output_dim * group_size * group_size = {depth * side**2} channels, but gets {channels}"
        raise site.error("shape-mismatch", message, "bottom")
    count, pixels = rois.shape[0], batch * height * width

    def shares(low: Value, high: Value, size: int) -> list[Value]:
        """For each bin along an axis, the share in its mean of each line, for each region."""
        first = _round(low) * param.spatial_scale
        step = ops.maximum((_round(high) + 1) * param.spatial_scale - first, 0.1) / side
        steps, origin = (ops.broadcast(each, (side, count), [1]) for each in (step, first))
        number = ops.iota_like(steps, 0)
        bounds = _clipped(ops.floor(number * steps + origin), _ceil((number + 1) * steps + origin), size)
        start, stop = (ops.broadcast(each, (side, count, size), [0, 1]) for each in bounds)
        line = ops.iota_like(start, 2)
        table = ops.where((line >= start) * (line < stop), 1 / ops.maximum(stop - start, 1), 0)
        return [ops.reshape(each, (count, size)) for each in ops.split(table, 0, [1] * side)]

    grid = (count, batch, height, width)
    images = ops.broadcast(regions.image, grid, [0])
    own_image = ops.equal(images, ops.iota_like(images, 1))
    rows = [own_image * ops.broadcast(each, grid, [0, 2]) for each in shares(regions.top, regions.bottom, height)]
    columns = [ops.broadcast(each, grid, [0, 3]) for each in shares(regions.left, regions.right, width)]
    matrices = [ops.reshape(row * column, (count, pixels)) for row in rows for column in columns]

    def by_bin(blob: Value, lines: int, left: list[Value]) -> Value:
        """Each matrix times its bin of a blob (lines, depth, bins)."""
        bins = ops.split(ops.reshape(blob, (lines, depth, side**2)), 2, [1] * side**2)
        products = [ops.matmul(m, ops.reshape(each, (lines, depth))) for m, each in zip(left, bins, strict=True)]
        return ops.concat([ops.reshape(each, (*each.shape, 1)) for each in products], 2)

    def backward(dy: Value) -> Value:
        dx = by_bin(dy, count, [ops.transpose(matrix) for matrix in matrices])
        return ops.transpose(ops.reshape(dx, (batch, height, width, channels)), (0, 3, 1, 2))

    y = by_bin(ops.transpose(x, (0, 2, 3, 1)), pixels, matrices)
    return Expansion(ops.reshape(y, (count, depth, side, side)), backward)


def _require_positive(site: LayerSite, block: str, *fields: str) -> None:
    for field in fields:
        if not getattr(getattr(site.message, block), field) > 0:
            raise site.error("missing-field", f"needs a positive {field}", block, field)


def _read_regions(site: LayerSite, x: Value, rois: Value) -> _Regions:
    require_images(site, x)
    if rois.rank < 2 or math.prod(rois.shape[1:]) != len(_Regions._fields):
        message = f"needs regions of shape (count, 5), but gets {shape_text(rois.shape)}"
        raise site.error("shape-mismatch", message, "bottom", 1, help="a region is (image, left, top, right, bottom)")
    columns = ops.split(ops.reshape(rois, (rois.shape[0], 5)), 1, [1] * 5)
    image, *corners = (ops.reshape(column, rois.shape[:1]) for column in columns)
    site.check_indices(image, x.shape[0], "region's image number")
    return _Regions(ops.trunc(image), *corners)


def _round(x: Value) -> Value:
    """As C does: halves go away from zero."""
    return ops.trunc(x + ops.where(x < 0, -0.5, 0.5))


def _ceil(x: Value) -> Value:
    return -ops.floor(-x)


def _clipped(start: Value, stop: Value, size: int) -> Ranges:
    return Ranges(*(ops.minimum(ops.maximum(each, 0), size) for each in (start, stop)))
