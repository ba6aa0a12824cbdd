"""Layers that only move numbers: Permute, Transpose, Reverse, ShuffleChannel and CropCenter."""

from collections.abc import Iterable

from caffec.ir import ops
from caffec.ir.graph import Value
from caffec.ir.types import shape_text
from caffec.layers.base import Expansion, layer
from caffec.layers.site import LayerSite


def _permuted(site: LayerSite, x: Value, block: str, field: str) -> Expansion:
    """The axes that the field lists come first."""
    order: list[int] = []
    for position, listed in enumerate(getattr(getattr(site.message, block), field)):
        axis = site.axis(listed, x, block, field, position)
        if axis in order:
            raise site.error("bad-axis", f"lists axis {axis} twice", block, field, position)
        order.append(axis)
    order += ops.other_axes(x, order)
    inverse = [order.index(axis) for axis in range(x.rank)]
    return Expansion(ops.transpose(x, order), lambda dy: ops.transpose(dy, inverse))


@layer("Permute", blocks=("permute_param",), any_size=True)
def permute(site: LayerSite, x: Value) -> Expansion:
    return _permuted(site, x, "permute_param", "order")


@layer("Transpose", blocks=("transpose_param",), any_size=True)
def transpose(site: LayerSite, x: Value) -> Expansion:
    if (count := len(site.message.transpose_param.dim)) != x.rank:
        message = f"gives {count} values of dim for {x.rank} axes"
        raise site.error("bad-axis", message, "transpose_param", help="list every axis, in its new place")
    return _permuted(site, x, "transpose_param", "dim")


def reversed_along(x: Value, axes: Iterable[int]) -> Value:
    for axis in axes:
        x = ops.gather(x, x.shape[axis] - 1 - ops.iota_like(x, axis), axis)
    return x


@layer("Reverse", blocks=("reverse_param",))
def reverse(site: LayerSite, x: Value) -> Expansion:
    axes = [site.axis(site.message.reverse_param.axis, x, "reverse_param", "axis")]
    return Expansion(reversed_along(x, axes), lambda dy: reversed_along(dy, axes))


@layer("ShuffleChannel", blocks=("shuffle_channel_param",), any_size=True)
def shuffle_channel(site: LayerSite, x: Value) -> Expansion:
    groups, channels = site.message.shuffle_channel_param.group, x.shape[site.axis(1, x, "bottom")]
    if groups == 0 or channels % groups:
        message = f"cannot divide {channels} channels into {groups} groups"
        raise site.error("bad-group", message, "shuffle_channel_param", "group")

    def interleave(blob: Value, rows: int, columns: int) -> Value:
        table = ops.reshape(blob, (x.shape[0], rows, columns, *x.shape[2:]))
        return ops.reshape(ops.transpose(table, (0, 2, 1, *range(3, table.rank))), x.shape)

    members = channels // groups
    return Expansion(interleave(x, groups, members), lambda dy: interleave(dy, members, groups))


@layer("CropCenter", blocks=("crop_center_param",), any_size=True)
def crop_center(site: LayerSite, x: Value) -> Expansion:
    margins = tuple(site.message.crop_center_param.crop_size)
    if len(margins) != x.rank:
        message = f"gives {len(margins)} values of crop_size for {x.rank} axes"
        raise site.error("bad-offset", message, "crop_center_param", help="give one for each axis, the batch included")
    y = x
    for axis, margin in enumerate(margins):
        if margin and 2 * margin >= x.shape[axis]:
            message = f"leaves nothing of its input {shape_text(x.shape)} with crop_size {shape_text(margins)}"
            raise site.error("empty-output", message, "crop_center_param", "crop_size", axis)
        y = ops.narrow(y, axis, margin, x.shape[axis] - 2 * margin) if margin else y
    return Expansion(y, lambda dy: ops.pad(dy, [(margin, margin) for margin in margins]))
