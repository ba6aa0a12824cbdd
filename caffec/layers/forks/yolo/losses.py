"""RegionLoss and Yolov3. As in Darknet, rules give the gradient, and its squared length is reported as the loss."""

import math
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from typing import ClassVar, NamedTuple

import numpy as np

from caffec import proto
from caffec.ir.types import Array, Shape, shape_text
from caffec.layers.base import host_layer
from caffec.layers.forks.yolo import heads
from caffec.layers.forks.yolo.heads import CLASSES, OBJECT
from caffec.layers.forks.yolo.overlaps import Pair
from caffec.layers.host import HostLayer
from caffec.proto import Message

_V2, _V3 = "region_loss_param", "yolov3_param"
_FOCAL_ALPHA = 0.5
_FOCAL_EPS = 1e-15


class _Object(NamedTuple):
    label: int
    box: Array
    # Its image, and the row and column that hold its centre.
    cell: tuple[int, int, int]


class _Pass:
    """One forward pass. Its arrays are `by_cell`."""

    def __init__(self, head: Array, anchors: Array) -> None:
        self.anchors = anchors
        self.raw = heads.by_cell(head, len(anchors))
        self.grid = heads.grid_size(self.raw)
        self.boxes = heads.decode(self.raw, anchors)
        self.gradient = np.zeros(head.shape, head.dtype)
        self.diff = heads.by_cell(self.gradient, len(anchors))

    def box_error(self, target: _Object, anchor: int) -> Array:
        """Of the centre within its cell, and of the logarithms of the sides."""
        raw, (_, row, column) = self.raw[target.cell][anchor], target.cell
        centre = heads.sigmoid(raw[:2]) - (target.box[:2] * self.grid - (column, row))
        return np.concatenate([centre, raw[2:4] - np.log(target.box[2:] * self.grid / self.anchors[anchor])])


def _centred(sizes: Array) -> Array:
    return np.concatenate([np.zeros_like(sizes), sizes], axis=-1)


class _Loss(HostLayer):
    """The second bottom has, for each image, rows of (class from 0, x, y, width, height). Empty boxes are unused."""

    block: ClassVar[str]
    # Of each prediction in a cell, in cells.
    _anchors: Array

    @property
    def settings(self) -> Message:
        return getattr(self.layer.message, self.block)

    @abstractmethod
    def _compare(self, run: _Pass, truths: list[Array]) -> float:
        """Fills in the gradient, and gives the loss of the whole batch."""

    def reshape(self, bottoms: Sequence[Shape]) -> list[Shape]:
        head, labels = bottoms
        heads.check_head(self.layer, 0, head, self.settings.num, self.settings.num_class)
        if labels[:1] != head[:1] or math.prod(labels[1:]) % 5 or labels[1:] == (1, labels[-2], 8):
            message = f"needs rows of 5 numbers for each of {head[0]} images, but gets {shape_text(labels)}"
            advice = "a row is (class, x, y, width, height), as AnnotatedData gives with `yolo_data_type: 1`"
            raise self.layer.problem("shape-mismatch", message, "bottom", 1, help=advice)
        return [()]

    def forward(self, bottoms: Sequence[Array]) -> list[Array]:
        head, labels = bottoms
        self.reshape([head.shape, labels.shape])
        truths = [rows[(rows[:, 3:] > 0).all(axis=1)] for rows in (each.reshape(-1, 5) for each in labels)]
        with np.errstate(all="ignore"):
            run = _Pass(head, self._anchors)
            loss = self._compare(run, truths)
        self._gradient = run.gradient / max(len(head), 1)
        return [np.array(loss / max(len(head), 1))]

    def backward(self, top_diffs: Sequence[Array], bottoms: Sequence[Array], wanted: Sequence[bool]) -> list[Array]:
        return [self._gradient * top_diffs[0]]

    def _is_background(self, run: _Pass, truths: list[Array], kind: str) -> Array:
        """Whether each prediction overlaps no object by more than `thresh`."""
        background = np.ones(run.boxes.shape[:-1], bool)
        for image, rows in enumerate(truths):
            overlaps = Pair(run.boxes[image, ..., None, :], rows[:, 1:]).overlap(kind)
            background[image] = ~(overlaps > self.settings.thresh).any(axis=-1)
        return background

    def _objects(self, run: _Pass, truths: list[Array]) -> Iterator[_Object]:
        for image, rows in enumerate(truths):
            for row in rows:
                if not 0 <= row[0] < self.settings.num_class:
                    message = f"gets the label {row[0]:g} in image {image}, but has {self.settings.num_class} classes"
                    raise self.layer.problem("index-out-of-range", message, "bottom", 1, help="its labels count from 0")
                if not np.isfinite(row).all():
                    raise self.layer.problem(
                        "index-out-of-range", f"gets a box that is not finite in image {image}", "bottom", 1
                    )
                column, line = (row[1:3] * run.grid.astype(row.dtype)).clip(0, run.grid - 1).astype(int)
                yield _Object(int(row[0]), row[1:], (image, line, column))


@host_layer("RegionLoss", bottoms=2, blocks=(_V2,), loss=True)
class RegionLoss(_Loss):
    block = _V2

    def setup(self, bottoms: Sequence[Shape]) -> list[Shape]:
        if self.settings.coords != 4:
            raise self.layer.problem("bad-value", "needs coords to be 4", _V2, "coords")
        tops = self.reshape(bottoms)
        self._anchors = heads.read_anchors(self.layer, _V2, range(self.settings.num))[: self.settings.num]
        return tops

    def _compare(self, run: _Pass, truths: list[Array]) -> float:
        param, belief = self.settings, heads.sigmoid(run.raw[..., OBJECT])
        slope = belief * (1 - belief)
        run.diff[..., OBJECT] = param.noobject_scale * belief * slope * self._is_background(run, truths, "IOU")
        for target in self._objects(run, truths):
            sizes = run.anchors / run.grid if param.bias_match else run.boxes[target.cell][:, 2:]
            anchor = int(Pair(_centred(sizes), _centred(target.box[2:])).overlap().argmax())
            place = (*target.cell, anchor)
            raw, diff = run.raw[place], run.diff[place]
            scale = param.coord_scale * (1 if param.rescore else 2 - target.box[2:].prod())
            diff[:OBJECT] = scale * run.box_error(target, anchor)
            diff[:2] *= heads.sigmoid(raw[:2]) * heads.sigmoid(-raw[:2])
            wanted = Pair(run.boxes[place], target.box).overlap() if param.rescore else 1
            diff[OBJECT] = param.object_scale * (belief[place] - wanted) * slope[place]
            is_label = np.arange(param.num_class) == target.label
            diff[CLASSES:] = param.class_scale * (heads.softmax(raw[CLASSES:]) - is_label)
        return float(np.square(run.gradient).sum())


@host_layer("Yolov3", bottoms=2, blocks=(_V3,), loss=True)
class Yolov3(_Loss):
    block = _V3

    def setup(self, bottoms: Sequence[Shape]) -> list[Shape]:
        param, tops = self.settings, self.reshape(bottoms)
        if len(param.mask) < param.num or param.anchors_scale == 0:
            message = f"needs {param.num} values of mask, and a positive anchors_scale"
            raise self.layer.problem("missing-field", message, _V3, "mask")
        self._kind = proto.enum_name(param, "iou_loss")
        self._mask = list(param.mask[: param.num])
        self._all_anchors = heads.read_anchors(self.layer, _V3, self._mask) / param.anchors_scale
        self._anchors = self._all_anchors[self._mask]
        return tops

    def _compare(self, run: _Pass, truths: list[Array]) -> float:
        param, belief = self.settings, heads.sigmoid(run.raw[..., OBJECT])
        run.diff[..., OBJECT] = belief * self._is_background(run, truths, self._kind)
        misses = []
        for target in self._objects(run, truths):
            for anchor in self._responsible(run, target):
                place = (*target.cell, anchor)
                misses.append(1 - self._pull_box(run, target, anchor))
                run.diff[place][OBJECT] = (belief[place] - 1) * (param.object_scale if param.use_logic_gradient else 1)
                self._pull_classes(heads.sigmoid(run.raw[place][CLASSES:]), run.diff[place][CLASSES:], target.label)
        if self._kind == "MSE":
            loss = np.square(run.gradient).sum()
        else:
            loss = np.square(run.diff[..., OBJECT:]).sum() + param.iou_normalizer * sum(misses) / max(len(misses), 1)
        if param.use_logic_gradient:
            for part in (slice(2), slice(OBJECT, None)):
                run.diff[..., part] *= heads.sigmoid(run.raw[..., part]) * heads.sigmoid(-run.raw[..., part])
        return float(loss)

    def _responsible(self, run: _Pass, target: _Object) -> list[int]:
        """The best of all anchors if it is one of this head's, and then those of its own that fit well enough."""
        fits = Pair(_centred(self._all_anchors / run.grid), _centred(target.box[2:])).overlap(self._kind)
        best = int(fits.argmax()) if fits.max() > 0 else -1
        chosen = [self._mask.index(best)] if best in self._mask else []
        # To pass over the best, the fork compares its place in the mask with the others' places among all anchors.
        passed_over = chosen[0] if chosen else best
        others = [each for each in sorted(set(self._mask)) if each != passed_over]
        return chosen + [self._mask.index(each) for each in others if 1 > self.settings.iou_thresh < fits[each]]

    def _pull_box(self, run: _Pass, target: _Object, anchor: int) -> float:
        """Gives the overlap that the loss reports."""
        param, place = self.settings, (*target.cell, anchor)
        diff, pair = run.diff[place][:OBJECT], Pair(run.boxes[place], target.box)
        if self._kind == "MSE":
            diff[:] = param.coord_scale * (2 - target.box[2:].prod()) * run.box_error(target, anchor)
            return float(pair.overlap())
        ascent = param.iou_normalizer * pair.ascent(self._kind) * (1, 1, *np.exp(run.raw[place][2:4]))
        diff[:] = diff * param.accumulate - np.nan_to_num(ascent, posinf=0, neginf=0).clip(
            -param.max_delta, param.max_delta
        )
        return float(pair.overlap("DIOU" if self._kind == "IOU" else self._kind))

    def _pull_classes(self, chances: Array, diff: Array, label: int) -> None:
        param, is_label = self.settings, np.arange(len(chances)) == label
        smoothed = is_label * (1 - param.label_smooth_eps) + param.label_smooth_eps / 2
        if diff[label]:
            # Another object has this prediction too, and keeps its class.
            diff[label] = param.class_scale * (chances - smoothed)[label]
        elif param.use_focal_loss:
            chance = chances[label] + _FOCAL_EPS
            focus = (chance - 1) * (2 * chance * np.log(chance) + chance - 1)
            diff[:] = param.class_scale * (chances - is_label) * _FOCAL_ALPHA * focus
        else:
            diff[:] = param.class_scale * (chances - smoothed)
