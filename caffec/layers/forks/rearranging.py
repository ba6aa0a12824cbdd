"""Layers that only move numbers: Permute, ShuffleChannel and CropCenter."""

from caffec.ir import ops
from caffec.ir.graph import Value
from caffec.ir.types import shape_text
from caffec.layers.base import Expansion, layer
from caffec.layers.site import LayerSite


@layer("Permute", blocks=("permute_param",), any_size=True)
def permute(site: LayerSite, x: Value) -> Expansion:
    order = list(site.message.permute_param.order)
    for position, axis in enumerate(order):
        site.axis(axis, x, "permute_param", "order", position)
        if axis in order[:position]:
            raise site.error("bad-axis", f"lists axis {axis} twice", "permute_param", "order", position)
    order += ops.other_axes(x, order)
    inverse = [order.index(axis) for axis in range(x.rank)]
    return Expansion(ops.transpose(x, order), lambda dy: ops.transpose(dy, inverse))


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
