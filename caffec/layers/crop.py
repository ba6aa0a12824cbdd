"""Crop: a block of the first bottom, the size of the second."""

from collections.abc import Sequence

from caffec.ir import ops
from caffec.ir.graph import Value
from caffec.ir.net import Layer
from caffec.ir.types import Shape, shape_text
from caffec.layers.base import Expansion, layer
from caffec.layers.forks.aligned_crop import aligned_offsets
from caffec.layers.site import LayerSite
from caffec.proto import Message


def _offsets(crop: Layer, rank: int) -> list[int]:
    param = crop.message.crop_param
    return list((aligned_offsets(crop) if rank == 4 or param.align else None) or param.offset or [0])


def _spell(crop: Layer, message: Message, bottoms: Sequence[Shape]) -> list[Message]:
    """Even an offset of 0 is written out: without a crop_param, the rest of the net decides what is meant."""
    message.crop_param.ClearField("align")
    message.crop_param.offset[:] = _offsets(crop, len(bottoms[0]))
    return [message]


@layer("Crop", bottoms=2, blocks=("crop_param",), any_size=True, value_bottoms=1, spell=_spell)
def crop(site: LayerSite, x: Value, model: Value) -> Expansion:
    return cut(site, x, model, _offsets(site.layer, x.rank))


def cut(site: LayerSite, x: Value, model: Value, given: Sequence[int]) -> Expansion:
    """`given` has one offset, or one for each cropped axis."""
    param = site.message.crop_param
    if x.rank != model.rank:
        message = f"needs bottoms with as many axes, but gets {shape_text(x.shape)} and {shape_text(model.shape)}"
        raise site.error("shape-mismatch", message, "bottom", 1)
    axes = range(site.axis(param.axis, x, "crop_param", "axis"), x.rank)
    offsets = given if len(given) > 1 else [*given] * len(axes)
    if len(offsets) != len(axes):
        message = f"gives {len(offsets)} offsets for {len(axes)} cropped axes"
        raise site.error("bad-offset", message, "crop_param", "offset", help="give one, or one for each axis")
    margins = [(start, x.shape[axis] - model.shape[axis] - start) for axis, start in zip(axes, offsets, strict=True)]
    if any(after < 0 for _, after in margins):
        message = (
            f"cannot cut {shape_text(model.shape[axes.start :])} out of {shape_text(x.shape[axes.start :])} "
            f"at offset {shape_text(tuple(offsets))}"
        )
        raise site.error("shape-mismatch", message, "bottom", 1)
    y = x
    for axis, start in zip(axes, offsets, strict=True):
        y = ops.narrow(y, axis, start, model.shape[axis])
    return Expansion(y, lambda dy: ops.pad(dy, margins))
