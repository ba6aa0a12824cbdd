"""PVANet's Proposal, the C++ form of Faster R-CNN's Python layer. How many regions it gives depends on the data."""

import math
from collections.abc import Sequence

import numpy as np

from caffec.ir.types import Array, Shape, shape_text
from caffec.layers.base import host_layer
from caffec.layers.forks.suppression import survivors
from caffec.layers.host import HostLayer
from caffec.proto import Message

_BLOCK = "proposal_param"


@host_layer("Proposal", bottoms=3, tops=(1, 2), blocks=(_BLOCK,), resizes=True)
class Proposal(HostLayer):
    """From scores, box offsets and `im_info`: rows of (image, left, top, right, bottom), and their scores."""

    def setup(self, bottoms: Sequence[Shape]) -> list[Shape]:
        param = self.layer.message.proposal_param
        for field in ("ratio", "scale"):
            values = getattr(param, field)
            if not values or not all(0 < each < math.inf for each in values):
                raise self.layer.problem("missing-field", f"needs one positive {field} or more", _BLOCK, field)
        for field in ("pre_nms_topn", "post_nms_topn"):
            if getattr(param, field) == 0:
                raise self.layer.problem("missing-field", f"needs a positive {field}", _BLOCK, field)
        self._anchors = _anchors(param).astype(self.context.dtype)
        self._check(bottoms)
        count = bottoms[0][0] * param.post_nms_topn
        self.layer.check_size((count, 5))
        return [(count, 5), (count,)][: len(self.layer.tops)]

    def _check(self, bottoms: Sequence[Shape]) -> None:
        (scores, _, info), anchors = bottoms, len(self._anchors)
        for index, (what, each) in enumerate([("scores", 2), ("offsets", 4)]):
            if len(scores) != 4 or bottoms[index] != (scores[0], each * anchors, *scores[2:]):
                message = (
                    f"needs a map of {each * anchors} channels of {what} for its {anchors} anchors, "
                    f"but gets {shape_text(bottoms[index])}"
                )
                raise self.layer.problem("shape-mismatch", message, "bottom", index, help="check ratio and scale")
        if len(info) < 2 or info[0] not in (1, scores[0]) or math.prod(info[1:]) < 3:
            message = f"needs the height, width and scale of each image, but gets {shape_text(info)}"
            raise self.layer.problem("shape-mismatch", message, "bottom", 2)

    def forward(self, bottoms: Sequence[Array]) -> list[Array]:
        self._check([bottom.shape for bottom in bottoms])
        scores, offsets, info = bottoms
        found = [np.empty((0, 6))]
        # An untrained net overflows, and its boxes are then cut to the image.
        with np.errstate(all="ignore"):
            for image in range(len(scores)):
                boxes, chances = self._propose(scores[image], offsets[image], info[image % len(info)].ravel())
                found.append(np.column_stack([np.full(len(boxes), image), boxes, chances]))
        rows = np.concatenate(found)
        return [rows[:, :5], rows[:, 5]][: len(self.layer.tops)]

    def _propose(self, scores: Array, offsets: Array, info: Array) -> tuple[Array, Array]:
        param, anchors = self.layer.message.proposal_param, self._anchors
        # All are laid out as (row, column, anchor, coordinate).
        moves = offsets.reshape(len(anchors), 4, *offsets.shape[1:]).transpose(2, 3, 0, 1)
        cells = np.indices(offsets.shape[1:], moves.dtype)[::-1].transpose(1, 2, 0)[:, :, None] * param.feat_stride
        sizes = anchors[:, 2:] - anchors[:, :2] + 1
        centres = moves[..., :2] * sizes + (cells + anchors[:, :2] + sizes / 2)
        halves = np.exp(moves[..., 2:]) * sizes / 2
        boxes = np.concatenate([centres - halves, centres + halves], axis=-1).reshape(-1, 4)
        boxes = np.maximum(np.minimum(boxes, np.tile(info[1::-1] - 1, 2)), 0)
        # PVANet's im_info has a scale for the height and one for the width, and Faster R-CNN's one for both.
        is_large = (boxes[:, 2:] - boxes[:, :2] + 1 >= param.min_size * info[2:4][::-1]).all(axis=1)
        chances = is_large * scores[len(anchors) :].transpose(1, 2, 0).ravel()
        best = np.argsort(-chances, kind="stable")[: param.pre_nms_topn]
        kept = best[survivors(boxes[best], lambda overlap: overlap > param.nms_thresh, param.post_nms_topn, pixel=1)]
        return boxes[kept], chances[kept]


def _anchors(param: Message) -> Array:
    """Those of the first cell, by ratio and then by scale."""
    ratios = np.array(param.ratio)
    widths = np.floor(np.sqrt(param.base_size**2 / ratios) + 0.5)
    sizes = np.column_stack([widths, np.floor(widths * ratios + 0.5)])
    halves = ((sizes[:, None] * np.array(param.scale)[:, None] - 1) / 2).reshape(-1, 2)
    anchors: Array = (param.base_size - 1) / 2 + np.hstack([-halves, halves])
    return anchors
