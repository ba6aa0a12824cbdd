"""How positions in one top of a NetSpec correspond to those in another, to crop one to the other.

A map is `(axis, scale, shift)`: the last axis that is not spatial, or None for any, and the line that takes
a position in a layer's bottom to that in its top.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np

from caffe.net_spec import Function, Top, layers

Map = tuple[int | None, Any, Any]

PASS_THROUGH_LAYERS = [
    "AbsVal",
    "BatchNorm",
    "Bias",
    "BNLL",
    "Clip",
    "Dropout",
    "Eltwise",
    "ELU",
    "Exp",
    "Log",
    "LRN",
    "MVN",
    "Power",
    "PReLU",
    "ReLU",
    "Scale",
    "Sigmoid",
    "Split",
    "Swish",
    "TanH",
    "Threshold",
]

_IDENTITY: Map = (None, 1, 0)


class UndefinedMapException(Exception):
    """The layer does not keep positions."""


class AxisMismatchException(Exception):
    """Two maps disagree on which axes are spatial."""


def _require(holds: Any, message: str) -> None:
    """Scripts catch AssertionError here."""
    if not holds:
        raise AssertionError(message)


def conv_params(fn: Function) -> tuple[int, Any, Any, Any]:
    """The axis, the stride, the extent of the dilated kernel, and the padding."""
    settings = fn.params.get("convolution_param") or fn.params.get("pooling_param") or fn.params
    _require(not any(key.endswith(("_h", "_w")) for key in settings), "give sizes as lists, not as _h and _w")
    stride, dilation = (np.atleast_1d(settings.get(key, 1)) for key in ("stride", "dilation"))
    extent = dilation * (np.atleast_1d(settings["kernel_size"]) - 1) + 1
    return settings.get("axis", 1), stride, extent, np.atleast_1d(settings.get("pad", 0))


def crop_params(fn: Function) -> tuple[int, Any]:
    settings = fn.params.get("crop_param", fn.params)
    return settings.get("axis", 2), np.atleast_1d(settings.get("offset", 0))


def coord_map(fn: Function) -> Map:
    if fn.type_name in PASS_THROUGH_LAYERS:
        return _IDENTITY
    if fn.type_name == "Crop":
        first_cropped, offset = crop_params(fn)
        return first_cropped - 1, 1, -offset
    if fn.type_name not in ("Convolution", "Deconvolution", "Im2col", "Pooling"):
        raise UndefinedMapException(fn.type_name)
    axis, stride, extent, pad = conv_params(fn)
    top_to_bottom = (axis, stride, (extent - 1) / 2 - pad)
    return top_to_bottom if fn.type_name == "Deconvolution" else inverse(top_to_bottom)


def compose(base_map: Map, next_map: Map) -> Map:
    """The map that applies `next_map` and then `base_map`."""
    (axis, scale, shift), (next_axis, next_scale, next_shift) = base_map, next_map
    if None not in (axis, next_axis) and axis != next_axis:
        raise AxisMismatchException(axis, next_axis)
    return next_axis if axis is None else axis, scale * next_scale, scale * next_shift + shift


def inverse(coord_map: Map) -> Map:
    axis, scale, shift = coord_map
    return axis, 1 / scale, -shift / scale


def _ancestors(top: Top) -> Iterator[tuple[Top, Map]]:
    """The top and those that it comes from, nearest first, each with the map from it to the top."""
    maps, queue = {top: _IDENTITY}, [top]
    for each in queue:
        yield each, maps[each]
        try:
            through = compose(maps[each], coord_map(each.fn))
        except UndefinedMapException:
            continue
        # A Crop takes only a size from its second bottom.
        for bottom in each.fn.inputs[:1] if each.fn.type_name == "Crop" else each.fn.inputs:
            if bottom not in maps:
                maps[bottom] = through
                queue.append(bottom)


def coord_map_from_to(top_from: Top, top_to: Top) -> Map:
    sources = dict(_ancestors(top_from))
    for ancestor, to_target in _ancestors(top_to):
        if ancestor in sources:
            return compose(to_target, inverse(sources[ancestor]))
    raise RuntimeError("the two tops do not come from one blob through layers that keep positions")


def crop(top_from: Top, top_to: Top) -> Any:
    """A Crop layer that cuts out of `top_from` what lies over `top_to`."""
    axis, scale, shift = coord_map_from_to(top_from, top_to)
    offset = -np.atleast_1d(shift)
    _require(np.all(scale == 1), f"the tops differ in scale, by {scale}")
    _require(np.all(offset >= 0), f"the crop would need a negative offset, {offset}")
    _require(np.all(offset == offset.round()), f"the crop would need a fractional offset, {offset}")
    settings = {"axis": 2 if axis is None else axis + 1, "offset": offset.astype(int).tolist()}
    return layers.Crop(top_from, top_to, crop_param=settings)
