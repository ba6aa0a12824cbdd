"""Connectionist temporal classification: the losses, decoder and accuracy of warpctc-caffe and caffe_ocr.

Labels have a row for each item of the batch, in which blanks are only padding.
"""

import itertools
from collections.abc import Sequence
from typing import ClassVar

import numpy as np

from caffec.ir.net import Layer
from caffec.ir.types import Array, Shape, shape_text
from caffec.layers.base import host_layer
from caffec.layers.host import HostLayer

_LOSS, _DECODER, _ACCURACY = "ctc_loss_param", "ctc_decoder_param", "labelsequence_accuracy_param"


def _check_shapes(layer: Layer, bottoms: Sequence[Shape], batch_axis: int) -> None:
    scores = bottoms[0]
    if len(scores) < 3 or 0 in scores or set(scores[3:]) - {1}:
        axes = "steps, batch" if batch_axis else "batch, steps"
        message = f"needs scores of shape ({axes}, classes), but gets {shape_text(scores)}"
        raise layer.problem("shape-mismatch", message, "bottom", 0)
    for labels in bottoms[1:]:
        if len(labels) < 2 or labels[0] != scores[batch_axis]:
            message = f"needs a row of labels for each of {scores[batch_axis]} items, but gets {shape_text(labels)}"
            raise layer.problem("shape-mismatch", message, "bottom", 1)


def _without_blanks(labels: Array, blank: int) -> list[list[float]]:
    return [[label for label in np.trunc(row).ravel().tolist() if label != blank] for row in labels]


def _best_paths(scores: Array, blank: int, merge: bool = True) -> list[list[float]]:
    """Of scores (batch, steps, classes)."""
    paths = scores.reshape(scores.shape[:3]).argmax(axis=2).tolist()
    merged = [[label for label, _ in itertools.groupby(path)] for path in paths] if merge else paths
    return [[label for label in path if label != blank] for path in merged]


def _path_sums(emitted: Array, can_skip: Array, first: Array) -> Array:
    """For each time step, item and state, the log probability of all paths that arrive there, before it emits."""
    steps, items, states = emitted.shape
    sums = np.empty_like(emitted)
    offsets = np.arange(states) - first[:, None]
    sums[0] = np.where((offsets == 0) | (offsets == 1), 0, -np.inf)
    before, toll = np.full((items, states + 2), -np.inf), np.where(can_skip, 0, -np.inf)
    for step in range(1, steps):
        before[:, 2:] = sums[step - 1] + emitted[step - 1]
        sums[step] = np.logaddexp(np.logaddexp(before[:, 2:], before[:, 1:-1]), before[:, :-2] + toll)
    return sums


def _ctc(scores: Array, targets: list[list[float]], blank: int) -> tuple[Array, Array]:
    """The loss of each item, and its gradient. As in warp-ctc, both are 0 if the labels do not fit in the steps."""
    shifted = scores - scores.max(axis=2, keepdims=True)
    logs = shifted - np.log(np.exp(shifted).sum(axis=2, keepdims=True))
    # The states are the labels, with a blank before, between and after them.
    counts = np.array([2 * len(target) + 1 for target in targets])
    states = np.full((len(targets), counts.max()), blank)
    for row, target in zip(states, targets, strict=True):
        row[1 : 2 * len(target) : 2] = target
    is_used = np.arange(states.shape[1]) < counts[:, None]
    emitted = np.where(is_used, np.take_along_axis(logs, states[None], axis=2).astype(np.float64), -np.inf)

    def can_skip(labels: Array) -> Array:
        differs: Array = labels != np.roll(labels, 2, axis=1)
        return differs

    ahead = _path_sums(emitted, can_skip(states), np.zeros_like(counts))
    behind = _path_sums(emitted[::-1, :, ::-1], can_skip(states[:, ::-1]), counts.max() - counts)[::-1, :, ::-1]
    through = ahead + emitted + behind
    totals = np.logaddexp.reduce(through[0], axis=1)
    fits = totals != -np.inf
    gradient = np.exp(logs) * fits[:, None]
    visits = np.exp(through - np.where(fits, totals, 0)[:, None])
    np.subtract.at(gradient, (*np.ogrid[: len(scores), : len(states), :1][:2], states), visits.astype(gradient.dtype))
    return np.where(fits, -totals, 0), gradient


class _CtcLoss(HostLayer):
    """The mean loss of a batch. As in the forks, the gradient is that of the sum."""

    blank_field: ClassVar[str]
    foreign_fields: ClassVar[tuple[str, ...]]

    def setup(self, bottoms: Sequence[Shape]) -> list[Shape]:
        for field in filter(self.layer.message.ctc_loss_param.HasField, self.foreign_fields):
            message = f"has {field}, which is the other fork's field and not {self.layer.type}'s"
            raise self.layer.problem("conflicting-fields", message, _LOSS, field)
        self._blank = getattr(self.layer.message.ctc_loss_param, self.blank_field)
        return self.reshape(bottoms)

    def reshape(self, bottoms: Sequence[Shape]) -> list[Shape]:
        _check_shapes(self.layer, bottoms, batch_axis=1)
        param, (steps, _, classes, *_) = self.layer.message.ctc_loss_param, bottoms[0]
        if param.alphabet_size not in (0, classes) or param.time_step > steps:
            message = f"has an alphabet_size or a time_step that does not fit scores of shape {shape_text(bottoms[0])}"
            raise self.layer.problem("shape-mismatch", message, _LOSS)
        if not 0 <= self._blank < classes:
            message = f"has the blank {self._blank}, but {classes} classes"
            raise self.layer.problem("index-out-of-range", message, _LOSS, self.blank_field)
        return [()]

    def forward(self, bottoms: Sequence[Array]) -> list[Array]:
        scores, labels = bottoms
        self.reshape([scores.shape, labels.shape])
        classes, steps = scores.shape[2], self.layer.message.ctc_loss_param.time_step or len(scores)
        for label in labels[~((labels >= 0) & (labels < classes))][:1]:
            message = f"gets the label {label:g}, but has {classes} classes"
            raise self.layer.problem(
                "index-out-of-range", message, "bottom", 1, help="pad each row of labels with the blank"
            )
        self._gradient = np.zeros(scores.shape[:3], scores.dtype)
        with np.errstate(all="ignore"):
            read = scores.reshape(scores.shape[:3])[:steps]
            losses, self._gradient[:steps] = _ctc(read, _without_blanks(labels, self._blank), self._blank)
        return [losses.mean()]

    def backward(self, top_diffs: Sequence[Array], bottoms: Sequence[Array], wanted: Sequence[bool]) -> list[Array]:
        return [self._gradient.reshape(bottoms[0].shape) * top_diffs[0]]


@host_layer("CtcLoss", bottoms=2, blocks=(_LOSS,), loss=True)
class CtcLoss(_CtcLoss):
    blank_field, foreign_fields = "blank_label", ("blank_index",)


@host_layer("WarpCTCLoss", bottoms=2, blocks=(_LOSS,), loss=True)
class WarpCTCLoss(_CtcLoss):
    blank_field, foreign_fields = "blank_index", ("blank_label",)


def _edit_distance(first: list[float], second: list[float]) -> int:
    row = list(range(len(second) + 1))
    for done, label in enumerate(first, 1):
        above, row = row, [done]
        for place, other in enumerate(second):
            row.append(min(above[place + 1] + 1, row[place] + 1, above[place] + (label != other)))
    return row[-1]


@host_layer("CTCGreedyDecoder", bottoms=(1, 2), blocks=(_DECODER,))
class CTCGreedyDecoder(HostLayer):
    """Each item's best path, padded with -1. Given labels, it instead gives the accuracies by edits and by lines."""

    def setup(self, bottoms: Sequence[Shape]) -> list[Shape]:
        return self.reshape(bottoms)

    def reshape(self, bottoms: Sequence[Shape]) -> list[Shape]:
        _check_shapes(self.layer, bottoms, batch_axis=1)
        steps, items = bottoms[0][:2]
        return [(1, 2, 1, 1) if bottoms[1:] else (items, steps, 1, 1)]

    def forward(self, bottoms: Sequence[Array]) -> list[Array]:
        param, scores = self.layer.message.ctc_decoder_param, bottoms[0]
        [shape] = self.reshape([bottom.shape for bottom in bottoms])
        blank = param.blank_index if param.blank_index >= 0 else scores.shape[2] - 1
        paths = _best_paths(scores.swapaxes(0, 1), blank, param.ctc_merge_repeated)
        if len(bottoms) == 1:
            return [np.reshape([path + [-1] * (len(scores) - len(path)) for path in paths], shape)]
        targets = [
            list(itertools.takewhile(lambda label: label >= 0, row)) for row in _without_blanks(bottoms[1], blank)
        ]
        # The fork counts a line as neither wrong nor right if both it and its labels are empty.
        errors = [_edit_distance(*pair) / max(map(len, pair)) for pair in zip(paths, targets, strict=True) if any(pair)]
        return [np.reshape([1 - sum(errors) / len(paths), errors.count(0) / len(paths)], shape)]


@host_layer("LabelsequenceAccuracy", bottoms=2, blocks=(_ACCURACY,))
class LabelsequenceAccuracy(HostLayer):
    """The share of items whose best path is their labels. Its scores have the batch first."""

    def setup(self, bottoms: Sequence[Shape]) -> list[Shape]:
        _check_shapes(self.layer, bottoms, batch_axis=0)
        return [()]

    def forward(self, bottoms: Sequence[Array]) -> list[Array]:
        _check_shapes(self.layer, [bottom.shape for bottom in bottoms], batch_axis=0)
        blank = self.layer.message.labelsequence_accuracy_param.blank_label
        pairs = zip(_best_paths(bottoms[0], blank), _without_blanks(bottoms[1], blank), strict=True)
        return [np.array(np.mean([path == target for path, target in pairs]))]
