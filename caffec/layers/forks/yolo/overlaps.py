"""Intersection over union and its variants GIoU, DIoU and CIoU, with the gradients that the fork takes for theirs."""

import math

import numpy as np

from caffec.ir.types import Array
from caffec.layers.forks.yolo.heads import edges

_CIOU_EPS = 1e-6
_DIOU_POWER = 0.6


class Pair:
    """Predicted boxes and true ones, which broadcast against each other."""

    def __init__(self, box: Array, truth: Array) -> None:
        self.box, self.truth = box, truth
        (self.low, self.high), (self.true_low, self.true_high) = edges(box), edges(truth)
        # The sides of the intersection, negative where there is none, and of the smallest box around both.
        self.inner = np.minimum(self.high, self.true_high) - np.maximum(self.low, self.true_low)
        self.outer = np.maximum(self.high, self.true_high) - np.minimum(self.low, self.true_low)
        self.areas = box[..., 2] * box[..., 3] + truth[..., 2] * truth[..., 3]

    def overlap(self, kind: str = "IOU") -> Array:
        """`kind` is an `iou_loss`."""
        shared = self.inner[..., 0].clip(0) * self.inner[..., 1].clip(0)
        union = self.areas - shared
        result: Array = shared / union
        if kind == "GIOU":
            result -= 1 - union / self.outer.prod(axis=-1)
        elif kind == "DIOU":
            result -= self._remoteness() ** _DIOU_POWER
        elif kind == "CIOU":
            result -= self._remoteness() + self._skew_weight(result) * self._skew() ** 2
        return result

    def _remoteness(self) -> Array:
        """The squared distance of the centres, over the squared diagonal of the box around both."""
        ratio: Array = np.square(self.box[..., :2] - self.truth[..., :2]).sum(-1) / np.square(self.outer).sum(-1)
        return ratio

    def _skew(self) -> Array:
        true_angle, angle = (np.arctan(each[..., 2] / each[..., 3]) for each in (self.truth, self.box))
        skew: Array = (true_angle - angle) * (2 / math.pi)
        return skew

    def _skew_weight(self, overlap: Array) -> Array:
        penalty = self._skew() ** 2
        weight: Array = penalty / (1 - overlap + penalty + _CIOU_EPS)
        return weight

    def ascent(self, kind: str) -> Array:
        """For one pair, the direction in which the fork moves the box. It is Darknet's, and not the true gradient."""
        # Rows are for the low and the high edge, and columns for x and y.
        outward = np.array([[-1], [1]])
        is_inside = np.array([self.low > self.true_low, self.high < self.true_high])
        is_outside = np.array([self.low < self.true_low, self.high > self.true_high])
        shared, apart = self.inner.prod(), (self.inner <= 0).any()
        union, hull = self.areas - shared, self.outer.prod()
        d_shared = outward * is_inside * self.inner[::-1]
        d_union = outward * self.box[:1:-1] - d_shared
        by_edge = (union * d_shared - shared * d_union) / union**2 if union > 0 else np.zeros((2, 2))
        if kind == "GIOU":
            by_edge = by_edge * ~apart + (hull * d_union - union * outward * is_outside * self.outer[::-1]) / hull**2
        by_centre, by_size = by_edge.sum(axis=0), by_edge[1] - by_edge[0]
        if kind in ("DIOU", "CIOU"):
            diagonal = np.square(self.outer).sum()
            growth = 2 * self.outer * self._remoteness() / diagonal
            pull = 2 * (self.truth[:2] - self.box[:2]) / diagonal
            by_centre = by_centre * ~apart + pull - growth * (outward * is_outside).sum(axis=0)
            by_size = by_size * ~apart + growth * is_outside.mean(axis=0)
        if kind == "CIOU":
            by_size += self._skew_weight(shared / union) * (4 / math.pi) * self._skew() * self.box[:1:-1] * (1, -1)
        return np.concatenate([by_centre, by_size])
