"""R-FCN's online hard example mining: BoxAnnotatorOHEM, and the names that py-R-FCN gives R-FCN's two losses."""

import math
from collections.abc import Sequence

import numpy as np

from caffec.ir.graph import Value
from caffec.ir.types import Array, Shape, shape_text
from caffec.layers.base import Expansion, host_layer, later_bottoms, layer
from caffec.layers.classification import softmax_with_loss
from caffec.layers.forks.smooth_l1 import smooth_l1
from caffec.layers.host import HostLayer
from caffec.layers.site import LayerSite

_BLOCK = "box_annotator_ohem_param"


@layer(
    "SoftmaxWithLossOHEM",
    bottoms=2,
    tops=(1, 3),
    blocks=("softmax_param", "loss_param"),
    loss=True,
    any_size=True,
    backward_reads=later_bottoms,
)
def softmax_with_loss_ohem(site: LayerSite, x: Value, label: Value) -> Expansion:
    return softmax_with_loss(site, x, label)


@layer("SmoothL1LossOHEM", bottoms=(2, 3), tops=(1, 2), blocks=("loss_param",), loss=True, any_size=True)
def smooth_l1_loss_ohem(site: LayerSite, *bottoms: Value) -> Expansion:
    return smooth_l1(site, bottoms, sigma=1, normalization="VALID")


@host_layer("BoxAnnotatorOHEM", bottoms=4, tops=2, blocks=(_BLOCK,))
class BoxAnnotatorOHEM(HostLayer):
    """From regions, their losses, labels and box weights: the labels and weights of each image's hardest regions."""

    def setup(self, bottoms: Sequence[Shape]) -> list[Shape]:
        if self.layer.message.box_annotator_ohem_param.roi_per_img == 0:
            raise self.layer.problem("missing-field", "needs a positive roi_per_img", _BLOCK, "roi_per_img")
        return self.reshape(bottoms)

    def reshape(self, bottoms: Sequence[Shape]) -> list[Shape]:
        shapes = [shape + (1,) * (4 - len(shape)) for shape in bottoms]
        count, _, *plane = shapes[0]
        for index, channels in enumerate((5, 1, 1, shapes[3][1])):
            if shapes[index] != (count, channels, *plane):
                message = f"needs shape {shape_text((count, channels, *plane))}, but gets {shape_text(bottoms[index])}"
                advice = "its bottoms are the regions, and their losses, labels and box weights"
                raise self.layer.problem("shape-mismatch", message, "bottom", index, help=advice)
        return shapes[2:]

    def forward(self, bottoms: Sequence[Array]) -> list[Array]:
        param, (rois, losses, labels, weights) = self.layer.message.box_annotator_ohem_param, bottoms
        label_shape, weight_shape = self.reshape([bottom.shape for bottom in bottoms])
        images = np.trunc(rois.reshape(len(rois), 5, math.prod(label_shape[2:]))[:, 0].ravel())
        order = np.lexsort((-losses.ravel(), images))
        chosen = np.empty(len(order), bool)
        chosen[order] = np.arange(len(order)) - np.searchsorted(images[order], images[order]) < param.roi_per_img
        chosen = chosen.reshape(label_shape)
        return [
            np.where(chosen, labels.reshape(label_shape), param.ignore_label),
            np.where(chosen, weights.reshape(weight_shape), 0),
        ]
