"""SSD's MultiBoxLoss: matches priors to objects, mines hard examples, and adds a location and a confidence loss."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from caffec import proto
from caffec.diagnostics import warn
from caffec.ir.types import Array, Shape
from caffec.layers.base import host_layer
from caffec.layers.forks.ssd import matching
from caffec.layers.forks.ssd.blobs import (
    TRUTH_WIDTH,
    Truth,
    background_label,
    check_rows,
    count_priors,
    read_predictions,
    read_truth,
)
from caffec.layers.forks.ssd.boxes import Coding, areas
from caffec.layers.host import HostLayer
from caffec.layers.loss_support import fixed_normalizer, normalization_mode

_BLOCK = "multibox_loss_param"
# The fork takes the logarithm of no probability below the smallest normal float.
_MAX_SOFTMAX_LOSS = -float(np.log(np.finfo(np.float32).tiny))


class _Positives(NamedTuple):
    """For each prior that is matched to an object."""

    images: Array
    priors: Array
    box_sets: Array
    labels: Array
    # Its offsets less those that it should have.
    errors: Array


@host_layer("MultiBoxLoss", bottoms=4, blocks=(_BLOCK, "loss_param"), loss=True, resizes=True)
class MultiBoxLoss(HostLayer):
    """The bottoms are locations, scores, priors and the ground truth, whose number of rows differs in every batch."""

    def setup(self, bottoms: Sequence[Shape]) -> list[Shape]:
        param = self._param = self.layer.message.multibox_loss_param
        self._background = background_label(param)
        self._coding = Coding(proto.enum_name(param, "code_type"), param.encode_variance_in_target)
        self._mining = proto.enum_name(param, "mining_type")
        self._is_softmax = proto.enum_name(param, "conf_loss_type") == "SOFTMAX"
        self._has_nms = param.HasField("nms_param") and param.nms_param.nms_threshold > 0
        # A part that does not propagate is left out of the loss as well.
        self._parts = list(self.layer.message.propagate_down)[:2] or [True, True]
        self._check_settings()
        self._warn_of_faults()
        return self.reshape(bottoms)

    def reshape(self, bottoms: Sequence[Shape]) -> list[Shape]:
        count_priors(self.layer, self._param, bottoms)
        check_rows(self.layer, bottoms, 3, TRUTH_WIDTH, "ground truth")
        return [()]

    def _check_settings(self) -> None:
        param, mines, background = self._param, self._mining != "NONE", self._background
        if param.num_classes == 0:
            raise self.layer.problem("missing-field", "needs a num_classes of 1 or more", _BLOCK, "num_classes")
        rules = [
            (
                "background_label_id",
                (0 if self._is_softmax else -1) <= background < param.num_classes,
                "needs a background_label_id below num_classes",
            ),
            (
                "do_neg_mining",
                not param.HasField("do_neg_mining") or param.do_neg_mining == mines,
                f"has a do_neg_mining that contradicts its mining_type, {self._mining}",
            ),
            ("share_location", param.share_location or not mines, "needs mining_type NONE without share_location"),
            ("sample_size", param.sample_size > 0 or self._mining != "HARD_EXAMPLE", "needs a sample_size above 0"),
            ("neg_pos_ratio", param.neg_pos_ratio >= 0, "needs a neg_pos_ratio of 0 or more"),
            (
                "map_object_to_agnostic",
                not param.map_object_to_agnostic or (param.num_classes == background + 2 and background <= 0),
                "maps all objects to one class, and so needs num_classes 2 and background_label_id 0",
            ),
        ]
        for field, holds, message in rules:
            if not holds:
                raise self.layer.problem("bad-value", message, _BLOCK, field)

    def _warn_of_faults(self) -> None:
        """Settings with which the fork's numbers, which these are, cannot train a detector."""
        mines = self._mining != "NONE"
        if not self._is_softmax and (self._background or not mines):
            message = "has LOGISTIC targets that are wrong for these settings, as in the SSD fork"
            advice = "use SOFTMAX, or else mining and a background_label_id of 0"
            warn(self.layer.problem("fork-fault", message, _BLOCK, "conf_loss_type", help=advice))
        if mines and self._has_nms and self._param.nms_param.top_k == 0:
            message = "mines no examples, because its nms_param has no top_k, as in the SSD fork"
            warn(self.layer.problem("fork-fault", message, _BLOCK, "nms_param", help="set top_k, to -1 for no limit"))

    def forward(self, bottoms: Sequence[Array]) -> list[Array]:
        offsets, scores, priors = read_predictions(self.layer, self._param, bottoms)
        truth = read_truth(self.layer, self._param, bottoms)
        truth = truth if self._param.use_difficult_gt else truth.select(~truth.difficult)
        # A net that has diverged overflows, and the solver reports its loss.
        with np.errstate(all="ignore"):
            positives, negatives = self._select(offsets, scores, priors, truth)
            location_losses, location_slopes = self._location_losses(positives.errors)
            rows, targets = self._targets(scores.shape, positives, negatives)
            score_losses, score_slopes = self._score_losses(scores.reshape(-1, scores.shape[2])[rows], targets)
        mode = normalization_mode(self.layer.message)
        divisor = fixed_normalizer(self.layer.message, mode, len(scores), scores[..., 0].size)
        divisor = max(1, len(positives.labels)) if mode == "VALID" else divisor
        weights = [self._param.loc_weight * self._parts[0] / divisor, self._parts[1] / divisor]
        boxes = np.ravel_multi_index(positives[:3], offsets.shape[:3])
        self._slopes = [(boxes, location_slopes * weights[0]), (rows, score_slopes * weights[1])]
        sums = [losses.sum(dtype=np.float64) for losses in (location_losses, score_losses)]
        return [np.array(sum(weight * total for weight, total in zip(weights, sums, strict=True) if weight))]

    def backward(self, top_diffs: Sequence[Array], bottoms: Sequence[Array], wanted: Sequence[bool]) -> list[Array]:
        gradients = [np.zeros(bottom.shape, bottom.dtype) for bottom in bottoms[:2]]
        for gradient, (rows, slopes) in zip(gradients, self._slopes, strict=True):
            gradient.reshape(-1, slopes.shape[1])[rows] = slopes * top_diffs[0].item()
        return gradients

    def _select(self, offsets: Array, scores: Array, priors: Array, truth: Truth) -> tuple[_Positives, Array]:
        """The positives, and the negatives as rows of all the batch's priors. An image without objects has neither."""
        nothing = np.empty(0, np.intp)
        found = [_Positives(nothing, nothing, nothing, nothing, np.empty((0, 4), offsets.dtype))]
        negatives = [nothing]
        for image in range(len(scores)):
            objects = truth.select(truth.images == image)
            if not len(objects.labels):
                continue
            for box_set, boxes, matches, overlaps in self._matches(offsets[image], priors, objects):
                places = np.flatnonzero(matches >= 0)
                matched = objects.select(matches[places])
                labels = matched.labels
                if self._param.map_object_to_agnostic:
                    labels = np.full_like(labels, self._background + 1)
                predicted = offsets[image, :, box_set]
                errors = self._errors(predicted[places], priors[:, places], boxes[places], matched.boxes)
                positives = _Positives(
                    np.full_like(places, image), places, np.full_like(places, box_set), labels, errors
                )
                if self._mining != "NONE":
                    mined = self._mine(predicted, scores[image], priors, matches, overlaps, positives)
                    negatives.append(mined[matches[mined] == matching.UNMATCHED] + image * len(matches))
                    if self._mining == "HARD_EXAMPLE":
                        positives = _Positives(*(column[np.isin(places, mined)] for column in positives))
                found.append(positives)
        return _Positives(*map(np.concatenate, zip(*found, strict=True))), np.concatenate(negatives)

    def _matches(self, offsets: Array, priors: Array, objects: Truth) -> Iterator[tuple[int, Array, Array, Array]]:
        """For each set of boxes of one image: its number, the boxes that were matched, and what `match` gives."""
        param = self._param
        threshold = param.overlap_threshold if proto.enum_name(param, "match_type") == "PER_PREDICTION" else None

        def match(boxes: Array, candidates: Array) -> tuple[Array, Array]:
            ignored = np.zeros(len(boxes), bool)
            if param.ignore_cross_boundary_bbox:
                ignored |= _is_outside(boxes).any(1)
            if not param.use_prior_for_matching:
                # No offsets lead from a prior of no area to an object.
                ignored |= (areas(priors[0]) == 0) & (self._coding.code_type != "CORNER")
            return matching.match(candidates, boxes, ignored, threshold)

        by_prior = match(priors[0], objects.boxes) if param.use_prior_for_matching else None
        for box_set in [0] if param.share_location else np.unique(objects.labels[objects.labels < param.num_classes]):
            belongs = (objects.labels == box_set) | param.share_location
            if by_prior:
                matches, overlaps = by_prior
                yield box_set, priors[0], np.where((matches < 0) | belongs[matches.clip(0)], matches, -1), overlaps
            else:
                boxes = self._coding.decode(offsets[:, box_set], priors)
                yield box_set, boxes, *match(boxes, objects.boxes * belongs[:, None])

    def _errors(self, offsets: Array, priors: Array, matched: Array, objects: Array) -> Array:
        errors: Array = offsets - self._coding.encode(objects, priors)
        if self._param.bp_inside:
            errors[_is_outside(matched)] = 0
        # The fork leaves this division out of the gradient.
        return errors / priors[1] if self._coding.variance_in_target else errors

    def _mine(
        self, offsets: Array, scores: Array, priors: Array, matches: Array, overlaps: Array, positives: _Positives
    ) -> Array:
        """The priors of one image that have the largest losses."""
        param = self._param
        labels = np.full(len(matches), self._background)
        labels[positives.priors] = positives.labels
        losses = _softmax_losses(scores, labels) if self._is_softmax else _logistic_losses(scores, labels)
        if self._mining == "HARD_EXAMPLE":
            losses[positives.priors] += self._location_losses(positives.errors)[0]
            eligible, count = np.arange(len(matches)), param.sample_size
        else:
            eligible = np.flatnonzero((matches == matching.UNMATCHED) & (overlaps < param.neg_overlap))
            count = int(np.fmin(np.float32(len(positives.priors)) * np.float32(param.neg_pos_ratio), len(eligible)))
        if not self._has_nms:
            return eligible[matching.hardest(losses[eligible], count)]
        top_k = param.nms_param.top_k if param.nms_param.top_k >= 0 else len(eligible)
        ranked = eligible[matching.hardest(losses[eligible], top_k)]
        boxes = (
            priors[0, ranked] if param.use_prior_for_nms else self._coding.decode(offsets[ranked], priors[:, ranked])
        )
        return ranked[matching.suppress(boxes, param.nms_param.nms_threshold, count)]

    def _location_losses(self, errors: Array) -> tuple[Array, Array]:
        """Each box's loss, and its gradient."""
        slopes = errors if proto.enum_name(self._param, "loc_loss_type") == "L2" else errors.clip(-1, 1)
        return (slopes * (errors - slopes / 2)).sum(1), slopes

    def _targets(self, shape: Shape, positives: _Positives, negatives: Array) -> tuple[Array, Array]:
        """The rows of the batch's scores that count, and for each its class, or LOGISTIC's target for each class."""
        images, priors, classes = shape
        matched = positives.images * priors + positives.priors
        mines = self._mining != "NONE"
        rows = np.concatenate([matched, negatives]) if mines else np.arange(images * priors)
        labels = np.full(len(rows), self._background)
        labels[np.arange(len(matched)) if mines else matched] = positives.labels
        if self._is_softmax:
            return rows, labels
        # The fork starts every target from the background's number. Without mining, it gives the background no
        # target, and moves on from one image to the next by the number of priors and not of scores.
        targets = np.full((len(rows), classes), self._background)
        if mines:
            targets[_one_hot(labels, classes)] = 1
        else:
            targets.flat[positives.images * priors + positives.priors * classes + positives.labels] = 1
        return rows, targets

    def _score_losses(self, scores: Array, targets: Array) -> tuple[Array, Array]:
        """Each row's loss, and its gradient."""
        if not self._is_softmax:
            return (_softplus(scores) - scores * targets).sum(1), np.exp(-_softplus(-scores)) - targets
        exponentials = np.exp(scores - scores.max(1, keepdims=True))
        probabilities = exponentials / exponentials.sum(1, keepdims=True)
        return _softmax_losses(scores, targets), probabilities - _one_hot(targets, scores.shape[1])


def _is_outside(boxes: Array) -> Array:
    return (boxes < 0) | (boxes > 1)


def _one_hot(labels: Array, classes: int) -> Array:
    marks: Array = labels[:, None] == np.arange(classes)
    return marks


def _softplus(x: Array) -> Array:
    result: Array = np.maximum(x, 0) + np.log1p(np.exp(-abs(x)))
    return result


def _softmax_losses(scores: Array, labels: Array) -> Array:
    # NumPy reduces a long axis far faster than many short ones.
    by_class = scores.T.copy()
    by_class -= by_class.max(0)
    own = by_class[labels, np.arange(len(labels))]
    losses: Array = np.minimum(np.log(np.exp(by_class).sum(0)) - own, _MAX_SOFTMAX_LOSS)
    return losses


def _logistic_losses(scores: Array, labels: Array) -> Array:
    losses: Array = (_softplus(scores) - scores * _one_hot(labels, scores.shape[1])).sum(1)
    return losses
