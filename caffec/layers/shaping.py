"""Layers that move elements about without changing them."""

from caffec.ir import ops
from caffec.ir.graph import Value
from caffec.ir.types import shape_text
from caffec.layers.base import Expansion, layer
from caffec.layers.site import LayerSite


@layer("Split", tops=(1, None), shares_storage=lambda bottoms, tops: True)
def split(site: LayerSite, x: Value) -> Expansion:
    return Expansion([x] * site.top_count, lambda *dys: ops.add_all(dys))


@layer("Concat", bottoms=(1, None), blocks=("concat_param",), shares_storage=lambda bottoms, tops: bottoms == 1)
def concat(site: LayerSite, *bottoms: Value) -> Expansion:
    param, first = site.message.concat_param, bottoms[0]
    if param.HasField("axis") and param.HasField("concat_dim"):
        raise site.error("conflicting-fields", "sets both axis and concat_dim", "concat_param", "concat_dim")
    field = "concat_dim" if param.HasField("concat_dim") else "axis"
    axis = site.axis(getattr(param, field), first, "concat_param", field)
    for index, x in enumerate(bottoms):
        if x.rank != first.rank or any(x.shape[a] != first.shape[a] for a in ops.other_axes(x, [axis])):
            message = f"cannot join {shape_text(first.shape)} and {shape_text(x.shape)} along axis {axis}"
            raise site.error("shape-mismatch", message, "bottom", index)
    sizes = [x.shape[axis] for x in bottoms]
    return Expansion(ops.concat(bottoms, axis), lambda dy: ops.split(dy, axis, sizes))
