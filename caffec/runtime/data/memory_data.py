"""The MemoryData layer: batches from arrays that a script hands over."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from caffec.diagnostics import warn
from caffec.ir.net import TRAIN, Layer
from caffec.ir.types import Array, Shape, shape_text
from caffec.layers.host import HostContext, HostLayer
from caffec.runtime.data.stream import saved_count

_BLOCK = "memory_data_param"


class MemoryData(HostLayer):
    # It holds the caller's own arrays.
    reopens = False

    def __init__(self, layer: Layer, context: HostContext) -> None:
        super().__init__(layer, context)
        param = layer.message.memory_data_param
        self._batch_size = int(param.batch_size)
        self._shape = (param.channels, param.height, param.width)
        self._arrays: tuple[Array, Array] | None = None
        self._consumed = 0

    def setup(self, bottoms: Sequence[Shape]) -> list[Shape]:
        if not self._batch_size * math.prod(self._shape):
            text = f"needs batch_size, channels, height and width of at least 1 in {_BLOCK}"
            raise self.layer.problem("missing-field", text, _BLOCK)
        if self.layer.message.HasField("transform_param"):
            text = "does not transform the arrays that it is given, as in Caffe"
            warn(self.layer.problem("ignored-field", text, "transform_param"))
        return [(self._batch_size, *self._shape), (self._batch_size,)]

    def set_arrays(self, data: Array, labels: Array) -> None:
        """Start again from the first row of these. They are not copied, so later writes to them show."""
        data, labels = np.asarray(data), np.asarray(labels)
        if data.dtype.kind not in "biuf" or labels.dtype.kind not in "biuf":
            raise self.layer.problem("bad-arrays", "needs arrays of numbers")
        if data.shape[1:] != self._shape:
            text = f"needs data with rows of {shape_text(self._shape)}, not an array of {shape_text(data.shape)}"
            raise self.layer.problem("bad-arrays", text, _BLOCK)
        if labels.shape[:1] != data.shape[:1] or labels.size != len(data):
            text = f"needs one label for each of {len(data)} rows, not an array of {shape_text(labels.shape)}"
            raise self.layer.problem("bad-arrays", text)
        if not len(data) or len(data) % self._batch_size:
            text = f"needs a whole number of batches of {self._batch_size}, not {len(data)} rows"
            raise self.layer.problem("bad-arrays", text, _BLOCK, "batch_size")
        # A position restored before the first arrays arrive is meant for them.
        if self._arrays is not None:
            self._consumed = 0
        self._arrays = (data, labels)

    def forward(self, bottoms: Sequence[Array]) -> list[Array]:
        if self._arrays is None:
            raise self.layer.problem("no-arrays", "has no data yet", help="call net.set_input_arrays first")
        rank, ranks = (self.context.rank, self.context.ranks) if self.layer.phase == TRAIN else (0, 1)
        start, self._consumed = self._consumed, self._consumed + self._batch_size * ranks
        rows = np.arange(start + rank, self._consumed, ranks) % len(self._arrays[0])
        data, labels = (array[rows].astype(self.context.dtype, copy=False) for array in self._arrays)
        return [data, labels.reshape(-1, 1, 1, 1)]

    def position(self) -> dict[str, Any]:
        return {"records": self._consumed}

    def seek(self, position: dict[str, Any]) -> None:
        self._consumed = saved_count(self.layer, position, "records")
