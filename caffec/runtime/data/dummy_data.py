"""DummyData: tops drawn by fillers."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from caffec import proto
from caffec.diagnostics import quoted
from caffec.ir.net import Layer
from caffec.ir.types import Array, Shape
from caffec.layers.host import HostContext, HostLayer
from caffec.runtime.data.stream import saved_count
from caffec.runtime.fillers import check_filler, fill

_BLOCK = "dummy_data_param"
_LEGACY_AXES = ("num", "channels", "height", "width")


class DummyData(HostLayer):
    """A batch is a function of the seed, the rank and the number of batches drawn with that seed."""

    def __init__(self, layer: Layer, context: HostContext) -> None:
        super().__init__(layer, context)
        self._seed = self._initial_seed = context.seed
        self._batches = 0

    def setup(self, bottoms: Sequence[Shape]) -> list[Shape]:
        param = self.layer.message.dummy_data_param
        self.shapes = self._with_given(self._read_shapes())
        default = [proto.new("FillerParameter")] * len(self.shapes)
        self.fillers = self._per_top("data_filler") if param.data_filler else default
        for index, (filler, shape) in enumerate(zip(self.fillers, self.shapes, strict=True)):
            origin = self.layer.origin.at(_BLOCK, "data_filler", min(index, max(len(param.data_filler) - 1, 0)), "type")
            check_filler(filler, shape, f"layer {quoted(self.layer.name)}", origin)
        return self.shapes

    def forward(self, bottoms: Sequence[Array]) -> list[Array]:
        random = np.random.default_rng([self._seed, self.context.rank, self._batches])
        pairs = zip(self.fillers, self.shapes, strict=True)
        tops = [np.array(fill(filler, shape, random), self.context.dtype, order="C") for filler, shape in pairs]
        self._batches += 1
        return tops

    def constant_tops(self) -> dict[str, float]:
        pairs = zip(self.layer.tops, self.fillers, strict=True)
        return {name: filler.value for name, filler in pairs if filler.type == "constant"}

    def position(self) -> dict[str, Any]:
        if self._seed == self._initial_seed == self.context.seed:
            return {"batches": self._batches}
        return {"batches": self._batches, "seed": self._seed}

    def seek(self, position: dict[str, Any]) -> None:
        seed = position.get("seed", self.context.seed)
        if not isinstance(seed, int) or seed < 0:
            raise self.layer.problem("bad-position", f"cannot resume from the saved seed {seed!r}")
        self._batches, self._seed = saved_count(self.layer, position, "batches"), seed

    def reseed(self, context: HostContext) -> None:
        """As in Caffe, the same seed gives the same draws again."""
        self.context, self._seed, self._batches = context, context.seed, 0

    def _with_given(self, declared: list[Shape]) -> list[Shape]:
        """Tops that shared the first one's batch size, such as labels, follow it."""
        tops = self.layer.tops
        old, new = declared[0][:1], self.context.shapes.get(tops[0], declared[0])[:1]
        following = [new + shape[1:] if shape[:1] == old else shape for shape in declared]
        return [self.context.shapes.get(top, shape) for top, shape in zip(tops, following, strict=True)]

    def _read_shapes(self) -> list[Shape]:
        param = self.layer.message.dummy_data_param
        legacy = [axis for axis in _LEGACY_AXES if getattr(param, axis)]
        if legacy and param.shape:
            raise self.layer.problem("conflicting-fields", f"sets both shape and {legacy[0]}", _BLOCK, legacy[0])
        if legacy:
            return list(zip(*map(self._per_top, _LEGACY_AXES), strict=True))
        shapes = [tuple(shape.dim) for shape in self._per_top("shape")]
        if any(size < 0 for shape in shapes for size in shape):
            raise self.layer.problem("bad-shape", "has a negative dimension", _BLOCK, "shape")
        return shapes

    def _per_top(self, field: str) -> list[Any]:
        values, tops = list(getattr(self.layer.message.dummy_data_param, field)), len(self.layer.tops)
        if len(values) not in (1, tops):
            message = f"gives {field} {len(values)} times for {tops} tops"
            raise self.layer.problem("bad-count", message, _BLOCK, field, help="give it once, or once for each top")
        return values if len(values) == tops else values * tops
