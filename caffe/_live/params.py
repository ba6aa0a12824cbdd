"""A param as a blob."""

import math
from typing import SupportsIndex

from caffe._live.net import LiveNet
from caffe._live.variables import live
from caffec.compiler.net.params import ParamUse
from caffec.ir.types import Array, shape_text
from caffec.layers.blob import Blob


class ParamBlob(Blob):
    def __init__(self, net: LiveNet, use: ParamUse) -> None:
        super().__init__()
        super().reshape(*use.shape)
        self._net = net
        self._param = use.param

    def reshape(self, *dims: SupportsIndex) -> None:
        shape = tuple(map(int, dims))
        if math.prod(shape) != self.count:
            message = f"has weights of shape {shape_text(self.shape)}, which cannot become {shape_text(shape)}"
            raise self._param.owner.problem("weights-do-not-fit", message, help="change the layer in the prototxt")
        super().reshape(*dims)

    def _view(self, name: str) -> Array:
        if name == "data":
            return live(self._net.weights.data(self._param)).view(self.shape)
        self._net.settle_gradients()
        self._net.interest_in_updates.note_use(missed=False)
        return live(self._net.weights.gradient(self._param)).view(self.shape)
