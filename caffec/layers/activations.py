"""Layers that act on each element alone."""

from caffec.ir import ops
from caffec.ir.graph import Value
from caffec.layers.base import Expansion, layer
from caffec.layers.site import LayerSite


@layer("ReLU", blocks=("relu_param",), in_place=True)
def relu(site: LayerSite, x: Value) -> Expansion:
    slope = site.message.relu_param.negative_slope
    if slope == 0:
        y = ops.maximum(x, 0)
        # y > 0 exactly where x > 0, and reading y frees x for reuse.
        return Expansion(y, lambda dy: ops.where(y > 0, dy, 0))
    y = ops.where(x > 0, x, slope * x)
    witness = y if slope > 0 else x
    return Expansion(y, lambda dy: ops.where(witness > 0, dy, slope * dy))


@layer("Dropout", blocks=("dropout_param",), in_place=True)
def dropout(site: LayerSite, x: Value) -> Expansion:
    ratio = site.message.dropout_param.dropout_ratio
    if not 0 <= ratio < 1:
        message = f"has dropout_ratio {ratio:g}, which must be at least 0 and below 1"
        raise site.error("bad-ratio", message, "dropout_param", "dropout_ratio")
    if not site.training:
        return Expansion(x, lambda dy: dy)
    gain = ops.where(site.uniform(x.shape) >= ratio, 1 / (1 - ratio), 0)
    return Expansion(x * gain, lambda dy: dy * gain)
