"""The region pooling of Fast R-CNN, R-FCN and Mask R-CNN: ROIPooling, PSROIPooling and ROIAlign.

A region is a row (image, left, top, right, bottom). Each layer cuts it into bins with its fork's own rounding.
"""

import math
from typing import NamedTuple

from caffec.ir import ops
from caffec.ir.graph import Value
from caffec.ir.types import shape_text
from caffec.ir.vision import MAX_SAMPLES
from caffec.layers.base import Expansion, layer
from caffec.layers.shape_checks import require_images, require_positive
from caffec.layers.site import LayerSite


class _Regions(NamedTuple):
    image: Value
    left: Value
    top: Value
    right: Value
    bottom: Value


@layer("ROIPooling", bottoms=2, value_bottoms=1, blocks=("roi_pooling_param",), any_size=True)
def roi_pooling(site: LayerSite, x: Value, rois: Value) -> Expansion:
    param = site.message.roi_pooling_param
    require_positive(site, "roi_pooling_param", "pooled_h", "pooled_w")
    regions = _read_regions(site, x, rois)

    def bounds(low: Value, high: Value, count: int) -> tuple[Value, Value]:
        first, last = (_round(_for_each_bin(corner, count) * param.spatial_scale) for corner in (low, high))
        length, number = ops.maximum(last - first + 1, 1) / count, ops.iota_like(first, 1)
        return ops.floor(number * length) + first, _ceil((number + 1) * length) + first

    rows = bounds(regions.top, regions.bottom, param.pooled_h)
    columns = bounds(regions.left, regions.right, param.pooled_w)
    y, places = ops.region_max_pool(x, ops.Bins(regions.image, *rows, *columns))
    return Expansion(y, lambda dy: ops.region_max_pool_grad(dy, places, x.shape))


@layer("PSROIPooling", bottoms=2, value_bottoms=1, blocks=("psroi_pooling_param",), any_size=True)
def psroi_pooling(site: LayerSite, x: Value, rois: Value) -> Expansion:
    param = site.message.psroi_pooling_param
    require_positive(site, "psroi_pooling_param", "spatial_scale", "output_dim", "group_size")
    regions = _read_regions(site, x, rois)
    side, channels = param.group_size, param.output_dim * param.group_size**2
    if x.shape[1] != channels:
        message = f"needs output_dim * group_size * group_size = {channels} channels, but gets {x.shape[1]}"
        raise site.error("shape-mismatch", message, "bottom")

    def bounds(low: Value, high: Value) -> tuple[Value, Value]:
        first = _round(_for_each_bin(low, side)) * param.spatial_scale
        stop = (_round(_for_each_bin(high, side)) + 1) * param.spatial_scale
        length, number = ops.maximum(stop - first, 0.1) / side, ops.iota_like(first, 1)
        return ops.floor(number * length + first), _ceil((number + 1) * length + first)

    bins = ops.Bins(regions.image, *bounds(regions.top, regions.bottom), *bounds(regions.left, regions.right))
    return Expansion(
        ops.position_sensitive_pool(x, bins), lambda dy: ops.position_sensitive_pool_grad(dy, bins, x.shape)
    )


@layer("ROIAlign", bottoms=2, value_bottoms=1, blocks=("roi_align_param", "roi_pooling_param"), any_size=True)
def roi_align(site: LayerSite, x: Value, rois: Value) -> Expansion:
    """Mask R-CNN's, as Detectron has it. Some forks keep its settings in ROIPooling's block."""
    block = "roi_pooling_param" if site.message.HasField("roi_pooling_param") else "roi_align_param"
    param, samples = getattr(site.message, block), max(site.message.roi_align_param.sampling_ratio, 0)
    require_positive(site, block, "pooled_h", "pooled_w", "spatial_scale")
    site.layer.check_limit(samples, MAX_SAMPLES, "has a sampling_ratio of {}", "roi_align_param", "sampling_ratio")
    if not site.message.roi_align_param.HasField("sampling_ratio"):
        message = "is taken for Detectron's ROIAlign, a mean of samples; some forks take their maximum instead"
        site.warn("ambiguous-layer", message, help="if that is right, set sampling_ratio in roi_align_param; 0 adapts")
    image, *corners = _read_regions(site, x, rois)
    left, top, right, bottom = (corner * param.spatial_scale for corner in corners)
    columns = [image, left, top, ops.maximum(right, left + 1), ops.maximum(bottom, top + 1)]
    regions = ops.concat([ops.reshape(column, (*column.shape, 1)) for column in columns], 1)
    y = ops.region_align(x, regions, (param.pooled_h, param.pooled_w), samples)
    return Expansion(y, lambda dy: ops.region_align_grad(dy, regions, x.shape, samples))


def _read_regions(site: LayerSite, x: Value, rois: Value) -> _Regions:
    require_images(site, x)
    if rois.rank < 2 or math.prod(rois.shape[1:]) != len(_Regions._fields):
        message = f"needs regions of shape (count, 5), but gets {shape_text(rois.shape)}"
        raise site.error("shape-mismatch", message, "bottom", 1, help="a region is (image, left, top, right, bottom)")
    columns = ops.split(ops.reshape(rois, (rois.shape[0], 5)), 1, [1] * 5)
    regions = _Regions(*(ops.reshape(column, rois.shape[:1]) for column in columns))
    site.check_indices(regions.image, x.shape[0], "region's image number")
    return regions


def _for_each_bin(corner: Value, count: int) -> Value:
    return ops.broadcast(corner, (corner.shape[0], count), [0])


def _round(x: Value) -> Value:
    """As C does: halves go away from zero. Adding a half first would itself round."""
    whole = ops.trunc(x)
    return whole + ops.trunc(2 * (x - whole))


def _ceil(x: Value) -> Value:
    return -ops.floor(-x)
