"""The ONNX for resizing, region alignment, non-maximum suppression and the batched product."""

from typing import Any

import numpy as np

from caffec.diagnostics import Diagnostic
from caffec.export.onnx.batch import fixed
from caffec.export.onnx.detection import survivors
from caffec.export.onnx.image import is_free
from caffec.export.onnx.rules import OpSite, rule
from caffec.export.onnx.tensors import FLOAT, INT64, Tensor, cast, floats, integers, narrow, node, reshape, top_places
from caffec.ir import vision


@rule(vision.Resize, any_size=True)
def resize(op: vision.Resize, site: OpSite) -> list[Tensor]:
    settings: dict[str, Any] = {"mode": "linear", "coordinate_transformation_mode": "align_corners"}
    if is_free((site.shape, site.operands[0].shape)):
        return [node("Resize", site.whole(), floats([]), floats([]), site.batch.sizes(site.shape), **settings)]
    # Sizes would have to name the batch. The scales are rounded up, since an engine rounds the result's size down.
    ratios = np.float32(np.divide(fixed(op.size), fixed(site.operands[0].shape[2:])))
    scales = floats([1, 1, *np.where(ratios % 1, np.nextafter(ratios, np.float32(np.inf)), ratios)])
    return [node("Resize", site.whole(), floats([]), scales, **settings)]


@rule(vision.RegionAlign)
def region_align(op: vision.RegionAlign, site: OpSite) -> list[Tensor]:
    regions, (height, width) = site.whole(1), fixed(op.size)
    images = cast(reshape(narrow(regions, 1, 0, 1), [-1]), INT64)
    # The other mode would stretch a region to a whole pixel. This one moves it by half a pixel, which is undone here.
    settings: dict[str, Any] = {"coordinate_transformation_mode": "half_pixel", "sampling_ratio": op.samples}
    corners = narrow(regions, 1, 1, 5) + 0.5
    if not op.samples:
        # ONNX Runtime fails on a region that is inside out. Like an empty one, it has no samples.
        low, high = narrow(corners, 1, 0, 2), narrow(corners, 1, 2, 4)
        corners = node("Concat", low, node("Max", low, high), axis=1)
    return [node("RoiAlign", site.whole(), corners, images, output_height=height, output_width=width, **settings)]


@rule(vision.NMS)
def nms(op: vision.NMS, site: OpSite) -> list[Tensor]:
    if op.eta != 1 and op.overlap_threshold > 0.5:
        raise Diagnostic("not-exportable", "a layer adapts its threshold by eta, which ONNX's NonMaxSuppression cannot")
    top_k, capacity = fixed([op.top_k, op.capacity])
    # A NaN is no candidate, and TopK might put it first.
    scores = node("Where", node("Greater", site.whole(1), op.score_threshold), site.whole(1), -np.inf)
    places = top_places(scores, top_k, 2)
    corners = node("Expand", reshape(places, [0, -1, 1]), integers([1, 1, 4]))
    boxes = node("GatherElements", site.whole(), corners, axis=1)
    ranked = node("GatherElements", scores, places, axis=2)
    kept = survivors(boxes, ranked, top_k, op.score_threshold, op.overlap_threshold)
    # Those that are kept move to the front, in their order.
    first = top_places(kept * floats(np.arange(top_k, 0, -1)), min(top_k, capacity), 2)
    indices = node("GatherElements", kept * (cast(places, FLOAT) + 1), first, axis=2)
    return [node("Pad", indices, integers([0] * 5 + [max(capacity - top_k, 0)])) - 1]


@rule(vision.BatchedMatmul)
def batched_matmul(op: vision.BatchedMatmul, site: OpSite) -> list[Tensor]:
    return [node("MatMul", site.whole(0), site.whole(1))]
