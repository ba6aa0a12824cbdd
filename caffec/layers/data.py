"""Layers that bring data in or take it out. The runtime provides them; here is what the compiler must know."""

from collections.abc import Sequence

import numpy as np

from caffec.ir.types import Array, Shape
from caffec.layers.base import LayerType, host_layer, layer_types
from caffec.layers.host import HostLayer

for _source in [
    LayerType("Data", 0, (1, 2), ("data_param", "transform_param"), is_source=True),
    LayerType("ImageData", 0, 2, ("image_data_param", "transform_param"), is_source=True),
    LayerType("WindowData", 0, 2, ("window_data_param", "transform_param"), is_source=True),
    LayerType("MemoryData", 0, 2, ("memory_data_param", "transform_param"), is_source=True),
    LayerType("HDF5Data", 0, (1, None), ("hdf5_data_param", "transform_param"), is_source=True),
    LayerType("DummyData", 0, (1, None), ("dummy_data_param",), is_source=True, declares_shapes=True),
    LayerType("HDF5Output", 2, 0, ("hdf5_output_param",), writes_files=True),
]:
    layer_types.add(_source.name, _source)


@host_layer(
    "Input", bottoms=0, tops=(1, None), blocks=("input_param",), is_source=True, is_input=True, declares_shapes=True
)
class Input(HostLayer):
    """Zeros, for the tops that the caller does not feed."""

    def setup(self, bottoms: Sequence[Shape]) -> list[Shape]:
        shapes = [tuple(shape.dim) for shape in self.layer.message.input_param.shape]
        tops = len(self.layer.tops)
        if len(shapes) not in (0, 1, tops):
            message = f"gives {len(shapes)} shapes for {tops} tops"
            raise self.layer.problem("bad-shape", message, "input_param", help="give one, or one for each top")
        if any(size < 0 for shape in shapes for size in shape):
            raise self.layer.problem("bad-shape", "has a negative dimension", "input_param", "shape")
        declared = shapes if len(shapes) == tops else (shapes or [()]) * tops
        self.shapes = [self.context.shapes.get(*pair) for pair in zip(self.layer.tops, declared, strict=True)]
        return self.shapes

    def constant_tops(self) -> dict[str, float]:
        return dict.fromkeys(self.layer.tops, 0.0)

    def forward(self, bottoms: Sequence[Array]) -> list[Array]:
        return [np.zeros(shape, self.context.dtype) for shape in self.shapes]
