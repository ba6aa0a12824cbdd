"""The Crop of HED and the first FCN release, which has no settings and works its offset out of the net's geometry.

BVLC's Crop reads the same text as offset 0, so the rest of the net has to show which of the two is meant.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from fractions import Fraction
from weakref import WeakKeyDictionary

from caffec.ir.net import Layer
from caffec.ir.types import Shape
from caffec.layers.base import LayerType, layer_types
from caffec.layers.geometry import Geometry

_BLOCK = "crop_param"
# The blocks that BVLC added to LayerParameter after those forks had left it, from batch_norm_param to clip_param.
_LATER_BLOCKS = range(139, 149)


@dataclass(frozen=True)
class _Grid:
    """Along each axis, a blob's pixel `i` lies over the point `start + i * step` of the blob `root`."""

    root: tuple[int, int]
    start: tuple[Fraction, ...] = (Fraction(0),) * 2
    step: tuple[Fraction, ...] = (Fraction(1),) * 2
    # Whether some pad on the way is wider than its window. That has no use but to leave a margin to crop.
    has_margin: bool = False

    def through(self, geometry: Geometry) -> "_Grid":
        window, transposed = geometry
        centres = [Fraction(extent - 1, 2) - pad for extent, pad in zip(window.extent, window.pad, strict=True)]
        if transposed:
            step = tuple(each / stride for each, stride in zip(self.step, window.stride, strict=True))
            return replace(self, step=step).moved([-centre for centre in centres])
        step = tuple(each * stride for each, stride in zip(self.step, window.stride, strict=True))
        wide = any(pad > extent for pad, extent in zip(window.pad, window.extent, strict=True))
        return replace(self.moved(centres), step=step, has_margin=self.has_margin or wide)

    def moved(self, pixels: Sequence[Fraction | int]) -> "_Grid":
        return replace(self, start=tuple(a + n * s for a, n, s in zip(self.start, pixels, self.step, strict=True)))

    def offsets_to(self, other: "_Grid") -> Shape | None:
        """None where the forks abort: for unrelated blobs, other scales, and negative or fractional offsets."""
        offsets = [(b - a) / step for a, b, step in zip(self.start, other.start, self.step, strict=True)]
        whole = all(each >= 0 and each.denominator == 1 for each in offsets)
        return tuple(map(int, offsets)) if whole and (self.root, self.step) == (other.root, other.step) else None


@dataclass
class _Survey:
    """What one sweep finds. It holds layers weakly, so that keeping it does not keep the net."""

    # The aligned offsets of each Crop that gives no axis or offset.
    offsets: WeakKeyDictionary[Layer, Shape | None] = field(default_factory=WeakKeyDictionary)
    # Whether the forks would refuse one of the net's Crops.
    refused: bool = False
    has_margin: bool = False
    # A layer that computes something that the forks cannot.
    later_layer: str | None = None
    has_input_layer: bool = False


# By the net's first layer. A sweep for each Crop would take quadratic time.
_surveys: WeakKeyDictionary[Layer, _Survey] = WeakKeyDictionary()


def _survey_around(layer: Layer) -> _Survey:
    peers = layer.peers or (layer,)
    if peers[0] not in _surveys:
        _surveys[peers[0]] = _survey(peers)
    return _surveys[peers[0]]


def later_layer(layer: Layer) -> str | None:
    """Something in this layer's net that is newer than those forks."""
    return _survey_around(layer).later_layer


def required_offsets(crop: Layer) -> Shape:
    """The offsets along height and width, for a layer that is known to align."""
    param = crop.message.crop_param
    if param.offset or param.HasField("axis"):
        raise crop.problem("conflicting-fields", "aligns by itself, but has an axis or offset", _BLOCK, "align")
    offsets = _survey_around(crop).offsets.get(crop)
    if offsets is None:
        cause = "its bottoms must come from one blob, at one scale, and the first must start whole pixels earlier"
        raise crop.problem("bad-offset", f"cannot be aligned: {cause}", "bottom")
    return offsets


def aligned_offsets(crop: Layer) -> Shape | None:
    """The offsets along height and width, if this is the forks' Crop."""
    if crop.message.HasField(_BLOCK):
        return required_offsets(crop) if crop.message.crop_param.align else None
    survey = _survey_around(crop)
    offsets = survey.offsets.get(crop)
    if offsets is None or not any(offsets) or survey.refused:
        return None
    if survey.has_margin and survey.later_layer is None:
        return offsets
    if not survey.has_margin and (survey.later_layer is not None or survey.has_input_layer):
        return None
    cause = (
        f"the net has their wide pad, but also {survey.later_layer}, which they lack"
        if survey.has_margin
        else "nothing in the net shows which it was written for"
    )
    problem = (
        f"is ambiguous: without a crop_param, BVLC's Crop cuts at offset 0, but that of HED and the first FCN release "
        f"cuts at {list(offsets)}; {cause}"
    )
    advice = f"add `crop_param {{ offset: 0 }}` for the first, or `crop_param {{ offset: {list(offsets)} }}`"
    raise crop.problem("ambiguous-layer", problem, help=advice)


def _survey(layers: Sequence[Layer]) -> _Survey:
    survey = _Survey()
    grids: dict[str, _Grid] = {}
    for index, layer in enumerate(layers):
        message, kind = layer.message, layer_types.find(layer.type) or LayerType(layer.type)
        bottoms = [grids.get(name, _Grid((index, -1 - position))) for position, name in enumerate(message.bottom)]
        grid = None
        if _BLOCK in kind.blocks and len(bottoms) == 2:
            grid = _visit_crop(survey, layer, *bottoms)
        else:
            _note_age(survey, layer, kind)
            # As in the forks, a layer with several bottoms follows the first.
            if bottoms and (geometry := kind.geometry_of(message)):
                grid = bottoms[0].through(geometry)
        for position, name in enumerate(message.top):
            if grid or name not in message.bottom[position : position + 1]:
                grids[name] = grid or _Grid((index, position))
    return survey


def _visit_crop(survey: _Survey, crop: Layer, source: _Grid, model: _Grid) -> _Grid | None:
    param = crop.message.crop_param
    if crop.message.HasField(_BLOCK) and not param.align:
        survey.refused = True
        given = list(param.offset or [0])
        return source.moved((given * 2)[-2:]) if param.axis in (0, 1, 2) else None
    offsets = survey.offsets[crop] = source.offsets_to(model)
    survey.refused |= offsets is None
    survey.has_margin |= source.has_margin
    return source.moved(offsets) if offsets else source


def _note_age(survey: _Survey, layer: Layer, kind: LayerType) -> None:
    fields = layer.message.DESCRIPTOR.fields_by_name
    is_later = any(block in fields and fields[block].number in _LATER_BLOCKS for block in kind.blocks)
    if is_later and not layer.message.bottom:
        # The layer that stands for a net's `input` fields has no lines of its own. One that has may still be that
        # layer, written out by an upgrade, so it weighs less than a wide pad.
        survey.has_input_layer |= layer.span("type") != layer.span("name")
    elif is_later:
        survey.later_layer = f"a {layer.type} layer"
    elif any(each > 1 for each in layer.message.convolution_param.dilation):
        survey.later_layer = "a dilated convolution"
