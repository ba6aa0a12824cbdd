"""SSD's AnnotatedData. Like every data layer, it is implemented in `runtime.data`."""

from caffec.layers.base import LayerType, layer_types

_BLOCKS = ("data_param", "annotated_data_param", "transform_param")
layer_types.add("AnnotatedData", LayerType("AnnotatedData", 0, (1, 2), _BLOCKS, is_source=True), replaceable=True)
