"""What loss layers share: class labels, and the number that a summed loss is divided by."""

import math
from dataclasses import dataclass

from caffec import proto
from caffec.ir import ops
from caffec.ir.graph import Operand, Value
from caffec.ir.types import shape_text
from caffec.layers.site import LayerSite
from caffec.proto import Message


def ignored_label(block: Message) -> int | None:
    """The `ignore_label` of a parameter block. No label is ignored unless one is written out."""
    return int(block.ignore_label) if block.HasField("ignore_label") else None


@dataclass(frozen=True)
class Labels:
    """One class for each position of a blob of scores, whose classes lie along `axis`."""

    axis: int
    # Of the scores' shape: 1 at each position's class. An ignored position has no 1.
    one_hot: Value
    # Of the scores' shape without the axis: 1 where the label counts. None if no label is ignored.
    valid: Value | None

    @property
    def positions(self) -> int:
        return math.prod(self.one_hot.shape[axis] for axis in self._other_axes)

    @property
    def _other_axes(self) -> tuple[int, ...]:
        return ops.other_axes(self.one_hot, [self.axis])

    def spread(self, per_position: Value) -> Value:
        """Repeat along the class axis."""
        return ops.broadcast(per_position, self.one_hot.shape, self._other_axes)

    def pick(self, scores: Value) -> Value:
        """Each position's score for its own class."""
        return ops.sum(ops.where(self.one_hot, scores, 0), [self.axis])

    def masked(self, x: Value) -> Value:
        """`x`, with or without the class axis, zeroed at ignored positions."""
        if self.valid is None:
            return x
        return ops.where(self.valid if x.rank == self.valid.rank else self.spread(self.valid), x, 0)


def read_labels(site: LayerSite, scores: Value, labels: Value, axis: int, ignored: int | None = None) -> Labels:
    """Check the layer's second bottom against its first. A label out of range will fail the run."""
    others = ops.other_axes(scores, [axis])
    shape = tuple(scores.shape[each] for each in others)
    if labels.size != math.prod(shape):
        message = (
            f"needs {math.prod(shape)} labels for scores of shape {shape_text(scores.shape)} with classes on "
            f"axis {axis}, but gets shape {shape_text(labels.shape)}"
        )
        raise site.error("shape-mismatch", message, "bottom", 1, help="give one class number for each position")
    labels = ops.reshape(labels, shape)
    site.check_indices(labels, scores.shape[axis], "label", ignored)
    classes, valid = ops.trunc(labels), None
    if ignored is not None:
        valid = ops.not_equal(classes, ignored)
        classes = ops.where(valid, classes, -1)
    one_hot = ops.equal(ops.iota_like(scores, axis), ops.broadcast(classes, scores.shape, others))
    return Labels(axis, one_hot, valid)


def normalizer(site: LayerSite, batch: int, positions: int, valid: Value | None, default: str = "VALID") -> Operand:
    """The divisor that `loss_param` asks for, at least 1. `valid` is 1 where a position counts; None is everywhere."""
    mode = normalization_mode(site.message, default)
    if mode == "VALID" and valid is not None:
        return ops.maximum(ops.sum(valid), 1)
    return fixed_normalizer(site.message, mode, batch, positions)


def normalization_mode(message: Message, default: str = "VALID") -> str:
    param = message.loss_param
    if param.HasField("normalization"):
        return proto.enum_name(param, "normalization")
    if param.HasField("normalize"):
        return "VALID" if param.normalize else "BATCH_SIZE"
    return default


def fixed_normalizer(message: Message, mode: str, batch: int, positions: int) -> float:
    """The divisor if every position counts."""
    if mode == "PRE_FIXED":
        return max(1.0, float(message.loss_param.pre_fixed_normalizer))
    return max(1, {"VALID": positions, "FULL": positions, "BATCH_SIZE": batch, "NONE": 1}[mode])
