"""The rules for operators that only move numbers."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from caffec.compiler.rewrites.spelling import basic, indexing, views
from caffec.compiler.rewrites.spelling.refusals import Unspellable
from caffec.compiler.rewrites.spelling.views import Tensor
from caffec.importers.onnx.rules import Site, rule
from caffec.ir.types import Array


@rule("Reshape", "Flatten", "Squeeze", "Unsqueeze", any_type=True)
def reshape(site: Site) -> Tensor:
    if math.prod(site.shape) != math.prod(site.x.shape):
        raise ValueError(f"it cannot reshape {site.x.shape} to {site.shape}")
    return views.reshape(site.x, site.shape)


@rule("Transpose", any_type=True)
def transpose(site: Site) -> Tensor:
    return views.transpose(site.x, site.get("perm") or range(site.x.ndim)[::-1])


@rule("Expand", any_type=True)
def expand(site: Site) -> Tensor:
    return views.broadcast(site.x, site.shape)


@rule("Tile", any_type=True)
def tile(site: Site) -> Tensor:
    repeats = site.constant(1).tolist()
    y = views.stored(site.x)
    for axis, count in enumerate(repeats):
        y = basic.tile(y, axis, count)
    return y


@rule("DepthToSpace", any_type=True)
def depth_to_space(site: Site) -> Tensor:
    (batch, _, height, width), channels, side = site.x.shape, site.shape[1], site.get("blocksize")
    if site.require("mode", "DCR", "CRD") == "DCR":
        shape, order = (batch, side, side, channels, height, width), (0, 3, 4, 1, 5, 2)
    else:
        shape, order = (batch, channels, side, side, height, width), (0, 1, 4, 2, 5, 3)
    return views.reshape(views.transpose(views.reshape(site.x, shape), order), site.shape)


@rule("SpaceToDepth", any_type=True)
def space_to_depth(site: Site) -> Tensor:
    (batch, channels), (height, width), side = site.x.shape[:2], site.shape[2:], site.get("blocksize")
    order = (0, 3, 5, 1, 2, 4) if site.require("mode", "DCR", "CRD") == "DCR" else (0, 1, 3, 5, 2, 4)
    blocks = views.reshape(site.x, (batch, channels, height, side, width, side))
    return views.reshape(views.transpose(blocks, order), site.shape)


@rule("Concat", any_type=True)
def concat(site: Site) -> Tensor:
    return indexing.concat(site.inputs, site.axis())


@rule("Split", any_type=True)
def split(site: Site) -> tuple[Tensor, ...]:
    return tuple(indexing.split(site.x, site.axis(), [shape[site.axis()] for shape in site.shapes]))


@rule("SplitToSequence", any_type=True)
def split_to_sequence(site: Site) -> list[Tensor]:
    axis, given = site.axis(), site.setting("split")
    size, step = site.x.shape[axis], given or 1
    sizes = given if isinstance(given, list) else [min(step, size - start) for start in range(0, size, step)]
    parts = indexing.split(site.x, axis, sizes)
    drops_axis = given is None and not site.get("keepdims")
    return [views.reshape(x, x.shape[:axis] + x.shape[axis + 1 :]) if drops_axis else x for x in parts]


@rule("SequenceAt", any_type=True)
def sequence_at(site: Site) -> Any:
    return site.inputs[0][site.constant(1).item()]


@rule("Slice", any_type=True)
def slice_(site: Site) -> Tensor:
    x, starts = site.x, site.setting("starts")
    axes, steps = site.setting("axes") or range(len(starts)), site.setting("steps") or [1] * len(starts)
    for axis, start, stop, step in zip(axes, starts, site.setting("ends"), steps, strict=True):
        # Going backwards, ONNX moves a start before the axis onto it, where Python gives nothing.
        start = max(start, -x.shape[axis])
        x = indexing.take(x, axis % x.ndim, np.arange(x.shape[axis])[start:stop:step])
    return x


def _gather(x: Tensor, axis: int, indices: Array) -> Tensor:
    taken = indexing.take(x, axis, np.arange(x.shape[axis])[indices.ravel()])
    return views.reshape(taken, (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]))


@rule("Gather", any_type=True)
def gather(site: Site) -> Tensor:
    return _gather(site.x, site.axis(), site.constant(1))


@rule("Pad", any_type=True)
def pad(site: Site) -> Tensor:
    pads: Sequence[int] = site.setting("pads")
    axes, widths = site.setting("axes") or range(site.x.ndim), [(0, 0)] * site.x.ndim
    for axis, before, after in zip(axes, pads[: len(axes)], pads[len(axes) :], strict=True):
        widths[axis] = before, after
    mode = site.require("mode", "constant", "edge", "reflect", "wrap")
    if mode != "constant" and min(pads) < 0 < max(pads):
        raise Unspellable(f"has negative pads in mode {mode!r}")
    if any(
        max(-before, 0) + max(-after, 0) >= size for (before, after), size in zip(widths, site.x.shape, strict=True)
    ):
        raise Unspellable("has negative pads that leave nothing")
    values = np.ravel(site.setting("constant_value", site.get("value", 0)))
    return indexing.pad(site.x, widths, mode, float(values[0]) if values.size else 0)
