"""Interp, Unpooling, and the two layers called Upsample: SegNet's unpooling and YOLO's repetition of pixels."""

import math

from caffec.ir import ops
from caffec.ir.graph import Value
from caffec.ir.types import Shape, shape_text
from caffec.layers.base import Expansion, layer, layer_types
from caffec.layers.forks.neighbours import writer
from caffec.layers.shape_checks import require_images, require_one_shape, require_positive
from caffec.layers.site import LayerSite

_INTERP, _UPSAMPLE, _UNPOOLING = "interp_param", "upsample_param", "unpooling_param"


@layer("Interp", bottoms=(1, 2), value_bottoms=1, blocks=(_INTERP,), any_size=True)
def interp(site: LayerSite, x: Value, model: Value | None = None) -> Expansion:
    """Bilinear, with the corner pixels aligned."""
    param = site.message.interp_param
    require_images(site, x)
    for field in ("pad_beg", "pad_end"):
        if getattr(param, field) > 0:
            raise site.error("bad-size", f"has a positive {field}, but can only crop", _INTERP, field)
    cropped = tuple(size + param.pad_beg + param.pad_end for size in x.shape[2:])
    size = _interp_size(site, cropped, model)
    if any(length < 1 for length in (*cropped, *size)):
        raise site.error("empty-output", f"cannot resize {shape_text(cropped)} to {shape_text(size)}", _INTERP)
    site.layer.check_size((*x.shape[:2], *size))
    for axis, length in enumerate(cropped, 2):
        x = ops.narrow(x, axis, -param.pad_beg, length) if param.pad_beg or param.pad_end else x
    margins = [(-param.pad_beg, -param.pad_end)] * 2
    if size == cropped:
        # The fork copies, so a NaN does not reach the neighbours that would give it a weight of 0.
        return Expansion(x, lambda dy: ops.pad(dy, margins))
    return Expansion(ops.resize(x, size), lambda dy: ops.pad(ops.resize_grad(dy, cropped), margins))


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


@layer("Upsample", bottoms=(1, 2), blocks=(_UPSAMPLE,), any_size=True)
def upsample(site: LayerSite, x: Value, places: Value | None = None) -> Expansion:
    require_images(site, x)
    return _repeat(site, x) if places is None else _unpool(site, x, places, _unpooled_size(site, x.shape[2:]))


@layer("Unpooling", bottoms=2, blocks=(_UNPOOLING,), any_size=True)
def unpooling(site: LayerSite, x: Value, places: Value) -> Expansion:
    """DeconvNet's. With a mask, its kernel and stride have no effect."""
    require_images(site, x)
    param = site.message.unpooling_param
    fields = ("unpool_size",) * 2 if param.HasField("unpool_size") else ("unpool_h", "unpool_w")
    require_positive(site, _UNPOOLING, *fields)
    return _unpool(site, x, places, tuple(getattr(param, field) for field in fields))


def _repeat(site: LayerSite, x: Value) -> Expansion:
    (batch, channels, height, width), (down, across) = x.shape, _repeats(site, x.shape[2:])
    blocks, kept = (batch, channels, height, down, width, across), (0, 1, 2, 4)
    y = ops.reshape(ops.broadcast(x, blocks, kept), (batch, channels, height * down, width * across))
    return Expansion(y, lambda dy: ops.unbroadcast(ops.reshape(dy, blocks), kept))


def _repeats(site: LayerSite, size: Shape) -> Shape:
    """Converters from PyTorch write SegNet's fields here too: a scale, and beside it the size that they traced."""
    param = site.message.upsample_param
    for field in ("pad_out_h", "pad_out_w"):
        if getattr(param, field):
            message = f"sets {field}, which only SegNet's Upsample has, but lacks its second bottom"
            raise site.error("wrong-bottom-count", message, _UPSAMPLE, field, help="add the pooling layer's mask")
    scales, wanted = _scales(site), _both(site, "upsample")
    if wanted is None:
        if scales is None:
            message = "is ambiguous: without a scale, some forks keep the size and others double it"
            advice = "add `upsample_param { scale: 2 }`, or the scale you need"
            raise site.error("ambiguous-layer", message, help=advice)
        if min(scales) == 0:
            raise site.error("bad-size", "needs a scale of 1 or more", _UPSAMPLE)
        return scales
    repeats = scales or tuple(after // max(before, 1) for before, after in zip(size, wanted, strict=True))
    if min(wanted) == 0 or any(before * n != after for before, n, after in zip(size, repeats, wanted, strict=True)):
        by = f"{shape_text(scales)} times" if scales else "a whole number of times"
        message = f"cannot turn {shape_text(size)} into {shape_text(wanted)} by repeating each pixel {by}"
        advice = "set upsample_h and upsample_w to the input's size times the scale"
        raise site.error("bad-size", message, _UPSAMPLE, "upsample_h", help=advice)
    return repeats


def _both(site: LayerSite, stem: str) -> Shape | None:
    param, names = site.message.upsample_param, (f"{stem}_h", f"{stem}_w")
    if param.HasField(names[0]) != param.HasField(names[1]):
        raise site.error("bad-size", f"needs both {names[0]} and {names[1]}, or neither", _UPSAMPLE)
    return tuple(getattr(param, name) for name in names) if param.HasField(names[0]) else None


def _scales(site: LayerSite) -> Shape | None:
    param, scales = site.message.upsample_param, _both(site, "scale")
    if scales and param.HasField("scale") and not param.HasField("upsample_h"):
        raise site.error("conflicting-fields", "sets scale beside scale_h and scale_w", _UPSAMPLE, "scale")
    return scales or ((param.scale, param.scale) if param.HasField("scale") else None)


def _unpool(site: LayerSite, x: Value, places: Value, size: Shape) -> Expansion:
    require_one_shape(site, [x, places])
    # Pooling marks a window that holds no pixel with -1.
    site.check_indices(places, math.prod(size), "mask entry", ignored=-1)
    lines = (*x.shape[:2], math.prod(x.shape[2:]))
    targets = ops.reshape(places, lines)
    written = ops.where(_is_last_to_write(site, places, math.prod(size)), x, 0)
    y = ops.scatter(ops.reshape(written, lines), targets, 2, math.prod(size))

    def backward(dy: Value) -> Value:
        return ops.where(places >= 0, ops.reshape(ops.gather(ops.reshape(dy, y.shape), targets, 2), x.shape), 0)

    return Expansion(ops.reshape(y, (*x.shape[:2], *size)), backward)


def _unpooled_size(site: LayerSite, size: Shape) -> Shape:
    param = site.message.upsample_param
    down, across = _scales(site) or (param.scale, param.scale)
    result = _both(site, "upsample") or (size[0] * down - param.pad_out_h, size[1] * across - param.pad_out_w)
    if min(result) < 1:
        raise site.error("empty-output", f"cannot resize {shape_text(size)} to {shape_text(result)}", _UPSAMPLE)
    return result


def _is_last_to_write(site: LayerSite, places: Value, pixels: int) -> Value:
    """Several entries can name one pixel. SegNet keeps the last of their values, where a scatter would add."""
    source = writer(site.layer, 1)
    if source and list(source.message.top[1:]) == [site.message.bottom[1]] and source.message.HasField("pooling_param"):
        geometry = layer_types.get(source.type).geometry_of(source.message)
        if geometry:
            overlaps = zip(geometry.window.extent, geometry.window.stride, strict=True)
            return _is_last_of_neighbours(places, max((extent - 1) // stride for extent, stride in overlaps))
    return _is_last_of_all(places, pixels)


def _is_last_of_all(places: Value, pixels: int) -> Value:
    """Finds the highest entry number for each pixel bit by bit, since sums are all that a scatter gives."""
    entries = math.prod(places.shape[2:])
    targets = ops.reshape(places, (*places.shape[:2], entries))
    last, rest, bit = targets >= 0, ops.iota_like(targets, 2), 1
    while 2 * bit < entries:
        bit *= 2
    while bit:
        high = rest >= bit
        high_rivals = ops.gather(ops.scatter(last * high, targets, 2, pixels), targets, 2)
        last, rest, bit = ops.where(high_rivals > 0, last * high, last), rest - bit * high, bit // 2
    return ops.reshape(last, places.shape)


def _is_last_of_neighbours(places: Value, reach: int) -> Value:
    """In a pooling layer's mask, only windows that overlap can name one pixel."""
    last = places >= 0
    padded = ops.pad(places + 1, [(0, reach), (reach, reach)])
    for down in range(reach + 1):
        for across in range(-reach if down else 1, reach + 1):
            later = ops.narrow(ops.narrow(padded, 2, down, places.shape[2]), 3, reach + across, places.shape[3])
            last = last * ops.not_equal(later, places + 1)
    return last
