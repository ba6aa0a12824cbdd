"""Interp, and the two layers called Upsample: SegNet's unpooling and YOLO's repetition of pixels."""

import math

import numpy as np

from caffec.ir import ops
from caffec.ir.graph import Value
from caffec.ir.types import Array, Shape, shape_text
from caffec.layers.base import Expansion, layer
from caffec.layers.forks.neighbours import writer
from caffec.layers.shape_checks import require_images, require_one_shape
from caffec.layers.site import LayerSite

_INTERP, _UPSAMPLE = "interp_param", "upsample_param"


@layer("Interp", bottoms=(1, 2), blocks=(_INTERP,))
def interp(site: LayerSite, x: Value, model: Value | None = None) -> Expansion:
    """Bilinear, with the corner pixels aligned. A product with a matrix for each axis has the plainest gradient."""
    param = site.message.interp_param
    require_images(site, x)
    for field in ("pad_beg", "pad_end"):
        if getattr(param, field) > 0:
            raise site.error("bad-size", f"has a positive {field}, but can only crop", _INTERP, field)
    cropped = tuple(size + param.pad_beg + param.pad_end for size in x.shape[2:])
    size = _interp_size(site, cropped, model)
    if min(*cropped, *size) < 1:
        raise site.error("empty-output", f"cannot resize {shape_text(cropped)} to {shape_text(size)}", _INTERP)
    site.layer.check_size((*x.shape[:2], *size))
    blends = []
    for whole, part, result in zip(x.shape[2:], cropped, size, strict=True):
        site.layer.check_table(whole * result)
        blends.append(np.pad(_blend(part, result), [(-param.pad_beg, -param.pad_end), (0, 0)]))

    def resize(images: Value, matrices: list[Array]) -> Value:
        for matrix in matrices:
            lines = ops.transpose(images, (0, 1, 3, 2))
            rows = ops.reshape(lines, (math.prod(lines.shape[:3]), lines.shape[3]))
            images = ops.reshape(ops.matmul(rows, site.constant(matrix)), (*lines.shape[:3], matrix.shape[1]))
        return images

    return Expansion(resize(x, blends), lambda dy: resize(dy, [matrix.T for matrix in blends]))


def _interp_size(site: LayerSite, size: Shape, model: Value | None) -> Shape:
    param = site.message.interp_param
    factors = [field for field in ("shrink_factor", "zoom_factor") if param.HasField(field)]
    sized = param.HasField("height") or param.HasField("width")
    if sized + bool(factors) + (model is not None) != 1:
        message = "needs one size: a height and width, or a zoom_factor or shrink_factor, or a second bottom"
        raise site.error("bad-size", message, _INTERP)
    if model is not None:
        require_images(site, model)
        return model.shape[2:]
    if sized:
        return param.height, param.width
    for field in factors:
        if getattr(param, field) < 1:
            raise site.error("bad-size", f"needs a {field} of 1 or more", _INTERP, field)
    return tuple((extent - 1) // param.shrink_factor * param.zoom_factor + 1 for extent in size)


def _blend(before: int, after: int) -> Array:
    """How much each pixel of a line adds to each pixel of the resized line."""
    return np.maximum(1 - abs(np.arange(before)[:, None] - np.linspace(0, before - 1, after)), 0)


@layer("Upsample", bottoms=(1, 2), blocks=(_UPSAMPLE,))
def upsample(site: LayerSite, x: Value, places: Value | None = None) -> Expansion:
    require_images(site, x)
    return _repeat(site, x) if places is None else _unpool(site, x, places)


def _repeat(site: LayerSite, x: Value) -> Expansion:
    param = site.message.upsample_param
    for field, _ in param.ListFields():
        if field.name != "scale":
            message = f"sets {field.name}, which only SegNet's Upsample has, but lacks its second bottom"
            raise site.error("wrong-bottom-count", message, _UPSAMPLE, field.name, help="add the pooling layer's mask")
    if not param.HasField("scale"):
        message = "is ambiguous: without a scale, some forks keep the size and others double it"
        raise site.error("ambiguous-layer", message, help="add `upsample_param { scale: 2 }`, or the scale you need")
    (batch, channels, height, width), scale = x.shape, param.scale
    if scale == 0:
        raise site.error("bad-size", "needs a scale of 1 or more", _UPSAMPLE, "scale")
    blocks, kept = (batch, channels, height, scale, width, scale), (0, 1, 2, 4)
    y = ops.reshape(ops.broadcast(x, blocks, kept), (batch, channels, height * scale, width * scale))
    return Expansion(y, lambda dy: ops.unbroadcast(ops.reshape(dy, blocks), kept))


def _unpool(site: LayerSite, x: Value, places: Value) -> Expansion:
    require_one_shape(site, [x, places])
    size = _unpooled_size(site, x.shape[2:])
    # Pooling marks a window that holds no pixel with -1.
    site.check_indices(places, math.prod(size), "mask entry", ignored=-1)
    lines = (*x.shape[:2], math.prod(x.shape[2:]))
    targets = ops.reshape(places, lines)
    written = ops.where(_is_last_to_write(site, places), x, 0)
    y = ops.scatter(ops.reshape(written, lines), targets, 2, math.prod(size))

    def backward(dy: Value) -> Value:
        return ops.where(places >= 0, ops.reshape(ops.gather(ops.reshape(dy, y.shape), targets, 2), x.shape), 0)

    return Expansion(ops.reshape(y, (*x.shape[:2], *size)), backward)


def _unpooled_size(site: LayerSite, size: Shape) -> Shape:
    param = site.message.upsample_param
    for stem in ("upsample", "scale"):
        if param.HasField(f"{stem}_h") != param.HasField(f"{stem}_w"):
            raise site.error("bad-size", f"needs both {stem}_h and {stem}_w, or neither", _UPSAMPLE)
    if param.HasField("upsample_h"):
        result = (param.upsample_h, param.upsample_w)
    elif param.HasField("scale_h") and param.HasField("scale"):
        raise site.error("conflicting-fields", "sets scale beside scale_h and scale_w", _UPSAMPLE, "scale")
    else:
        scales = (param.scale_h, param.scale_w) if param.HasField("scale_h") else (param.scale, param.scale)
        result = (size[0] * scales[0] - param.pad_out_h, size[1] * scales[1] - param.pad_out_w)
    if min(result) < 1:
        raise site.error("empty-output", f"cannot resize {shape_text(size)} to {shape_text(result)}", _UPSAMPLE)
    return result


def _is_last_to_write(site: LayerSite, places: Value) -> Value:
    """Overlapping windows can name one pixel. SegNet keeps the last of their values, where a scatter would add."""
    reach, pooling = 1, writer(site.layer, 1)
    if pooling and pooling.type == "Pooling":
        param = pooling.message.pooling_param
        kernel = max(param.kernel_size, param.kernel_h, param.kernel_w, 1)
        reach = (kernel - 1) // min(param.stride_h or param.stride, param.stride_w or param.stride)
    last = places >= 0
    padded = ops.pad(places + 1, [(0, reach), (reach, reach)])
    for down in range(reach + 1):
        for across in range(-reach if down else 1, reach + 1):
            later = ops.narrow(ops.narrow(padded, 2, down, places.shape[2]), 3, reach + across, places.shape[3])
            last = last * ops.not_equal(later, places + 1)
    return last
