"""Reads a net's outputs as answers: a classifier's top classes, or a detector's boxes."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from caffec import proto
from caffec.diagnostics import Diagnostic, quoted, warn
from caffec.ir.net import Layer, LayerGraph
from caffec.ir.types import Array, Shape, shape_text
from caffec.layers import HostContext, layer_types
from caffec.layers.forks.neighbours import nearest_convolutions
from caffec.layers.forks.ssd.detection_output import DetectionOutput

# For each feature map, the sides in pixels of the square priors in each of its cells.
Priors = Sequence[Sequence[float]]

_TOP_CLASSES = 5
_MIN_BOX_SCORE = 0.5
_DETECTION_ROW = 7
_VARIANCES = (0.1, 0.1, 0.2, 0.2)
_MAX_OVERLAP = 0.3
# Those of the Ultra-Light face detectors.
_USUAL_PRIORS = ((10, 16, 24), (32, 48), (64, 96), (128, 192, 256))


class Answer(NamedTuple):
    label: int
    score: float
    # Left, top, right and bottom, as fractions of the image.
    box: tuple[float, ...] = ()


class Limits(NamedTuple):
    """The most answers for an image, and the least score. None leaves it to the kind of net."""

    top: int | None = None
    threshold: float | None = None


class Decoder(ABC):
    finds_boxes = False
    # The blobs that it reads, and the number of classes if that is known.
    blobs: list[str]
    classes: int | None

    @abstractmethod
    def decode(self, blobs: Mapping[str, Array], count: int, limits: Limits) -> list[list[Answer]]:
        """For each of the `count` images, its answers by falling score."""

    @abstractmethod
    def describe(self) -> str: ...


class Classes(Decoder):
    def __init__(self, blob: str, classes: int, softmax: bool) -> None:
        self.blobs, self.classes, self._softmax = [blob], classes, softmax

    def describe(self) -> str:
        return f"{self.classes} classes, from {'the softmax of ' * self._softmax}blob {quoted(self.blobs[0])}"

    def decode(self, blobs: Mapping[str, Array], count: int, limits: Limits) -> list[list[Answer]]:
        scores = blobs[self.blobs[0]].reshape(count, -1)
        if self._softmax:
            with np.errstate(invalid="ignore"):
                scores = np.exp(scores - scores.max(1, keepdims=True))
            scores /= scores.sum(1, keepdims=True)
        labels = np.argsort(-scores, axis=1, kind="stable")[:, : limits.top or _TOP_CLASSES]
        rows = zip(labels.tolist(), np.take_along_axis(scores, labels, 1).tolist(), strict=True)
        answers = [list(map(Answer, *row)) for row in rows]
        minimum = limits.threshold
        return answers if minimum is None else [[x for x in row if x.score >= minimum] for row in answers]


class Detections(Decoder):
    """Rows as DetectionOutput gives them."""

    finds_boxes = True

    def __init__(self, blob: str, classes: int | None) -> None:
        self.blobs, self.classes = [blob], classes

    def describe(self) -> str:
        return f"boxes, from blob {quoted(self.blobs[0])}"

    def decode(self, blobs: Mapping[str, Array], count: int, limits: Limits) -> list[list[Answer]]:
        minimum = _MIN_BOX_SCORE if limits.threshold is None else limits.threshold
        rows = self._rows(blobs, minimum).reshape(-1, _DETECTION_ROW)
        rows = rows[(rows[:, 1] >= 0) & (rows[:, 2] >= minimum) & np.isfinite(rows).all(1)]
        rows = rows[np.argsort(-rows[:, 2], kind="stable")]
        images = (rows[rows[:, 0] == image][: limits.top] for image in range(count))
        return [[Answer(int(x[1]), float(x[2]), tuple(x[3:].clip(0, 1).tolist())) for x in each] for each in images]

    def _rows(self, blobs: Mapping[str, Array], minimum: float) -> Array:
        return blobs[self.blobs[0]]


class PriorOffsets(Detections):
    """An SSD that was converted from another framework, and leaves its priors and NMS to a script."""

    def __init__(self, blobs: list[str], classes: int, grids: Sequence[Shape], size: Shape, sides: Priors) -> None:
        self.blobs, self.classes, self._sides = blobs, classes, sides
        cells = [_priors(grid[1:], size, each) for grid, each in zip(grids, sides, strict=True)]
        centres, extents = np.split(np.concatenate(cells).clip(0, 1), 2, 1)
        corners = np.hstack([centres - extents / 2, centres + extents / 2])
        settings = {"num_classes": classes, "code_type": "CENTER_SIZE", "nms_param": {"nms_threshold": _MAX_OVERLAP}}
        message = proto.new("LayerParameter", detection_output_param=settings)
        self._layer = DetectionOutput(Layer.of(message), HostContext())
        self._priors = np.stack([corners, np.broadcast_to(_VARIANCES, corners.shape)]).reshape(1, 2, -1)

    def describe(self) -> str:
        return f"boxes, from blobs {' and '.join(map(quoted, self.blobs))} with the priors {_priors_text(self._sides)}"

    def _rows(self, blobs: Mapping[str, Array], minimum: float) -> Array:
        self._layer.settings.confidence_threshold = minimum
        return self._layer.forward([*(blobs[name] for name in self.blobs), self._priors])[0]


def _priors(grid: Shape, size: Shape, sides: Sequence[float]) -> Array:
    """Rows of (x, y, width, height), as fractions of the input."""
    centres = []
    for cells, pixels in zip(grid, size, strict=True):
        # Halving rounds up, so the last cell may reach past the input.
        stride = 2 ** round(math.log2(pixels / cells))
        centres.append((np.arange(cells) + 0.5) * (stride / pixels if -(-pixels // stride) == cells else 1 / cells))
    y, x, side = (each.ravel() for each in np.meshgrid(*centres, sides, indexing="ij"))
    return np.column_stack([x, y, side / size[1], side / size[0]])


def _priors_text(sides: Priors) -> str:
    return "/".join(",".join(f"{side:g}" for side in each) for each in sides)


def choose_decoder(
    net: LayerGraph, blobs: Sequence[str], shapes: Mapping[str, Shape], image: Shape, priors: Priors | None = None
) -> Decoder:
    """`net` is whole and has no Split layers. `shapes` are those of its blobs for an input of the shape `image`."""
    writers = {top: layer for layer in net.layers for top in layer.tops}
    probabilities = [name for name in blobs if _has_softmax(writers[name])]
    for name in reversed(blobs):
        if len(shapes[name]) == 4 and shapes[name][:2] == (1, 1) and shapes[name][3] == _DETECTION_ROW:
            return Detections(name, writers[name].message.detection_output_param.num_classes or None)
    for name, scores in ((name, scores) for name in blobs for scores in probabilities if name != scores):
        if len(shapes[scores]) == 3 and shapes[name] == (*shapes[scores][:2], 4):
            grids = _grids(writers[name], shapes)
            if sum(map(math.prod, grids)) == shapes[name][1]:
                return PriorOffsets([name, scores], shapes[scores][2], grids, image[2:], _sides(grids, priors))
    for name in reversed([*blobs, *probabilities]):
        shape = shapes[name]
        if shape[:1] == image[:1] and math.prod(shape[1:]) == max(shape[1:], default=1):
            losses = (x for x in net.layers if x.bottoms[:1] == [name] and _has_softmax(x))
            return Classes(name, math.prod(shape[1:]), any(layer_types.get(x.type).loss for x in losses))
    found = ", ".join(f"{quoted(name)} {shape_text(shapes[name])}" for name in blobs)
    advice = "name a blob of scores with --outputs; `caffec run PLAN forward` gives any blob as it is"
    raise Diagnostic("no-answer", f"the net gives neither classes nor boxes, but {found}", help=advice)


def _has_softmax(layer: Layer) -> bool:
    kind = layer_types.find(layer.type)
    return bool(kind and "softmax_param" in kind.blocks)


def _grids(joiner: Layer, shapes: Mapping[str, Shape]) -> list[Shape]:
    """For each head whose offsets the layer joins: its priors for each cell, its rows and its columns."""
    heads = [head for place in range(len(joiner.bottoms)) for head in nearest_convolutions(joiner, place)]
    return [(shape[1] // 4, *shape[2:]) for shape in (shapes[head.tops[0]] for head in heads) if len(shape) == 4]


def _sides(grids: Sequence[Shape], given: Priors | None) -> Priors:
    sides, counts = given or _USUAL_PRIORS, [grid[0] for grid in grids]
    advice = "give their sides in pixels, as in --priors 16,32/64,128/256,512"
    if [len(each) for each in sides] != counts:
        message = f"the net leaves its priors to a script, and has {', '.join(map(str, counts))} in its maps' cells"
        raise Diagnostic("missing-priors", message, help=advice)
    if not given:
        message = "the net does not hold its priors, so those of the Ultra-Light face detectors, which fit it, are used"
        warn(Diagnostic("assumed-priors", message, help=f"if it was trained with others, {advice}"))
    return sides
