"""SSD's Normalize: L2 normalisation with a learned scale."""

from caffec.ir import ops
from caffec.ir.graph import Value
from caffec.layers.base import Expansion, layer, reshape_vectors
from caffec.layers.site import LayerSite


@layer("Normalize", blocks=("norm_param",), in_place=True, adapt_weights=reshape_vectors, any_size=True)
def normalize(site: LayerSite, x: Value) -> Expansion:
    param = site.message.norm_param
    channels = x.shape[site.axis(1, x, "bottom")]
    scale_axes = [] if param.channel_shared else [1]
    filler = param.scale_filler if param.HasField("scale_filler") else 1.0
    scale = ops.broadcast(site.param((channels,) * len(scale_axes), filler), x.shape, scale_axes)
    kept = (0,) if param.across_spatial else ops.other_axes(x, [1])
    inverse = ops.broadcast(1 / ops.sqrt(ops.unbroadcast(x * x, kept) + param.eps), x.shape, kept)
    unit = x * inverse

    def backward(dy: Value) -> list[Value]:
        scaled = dy * scale
        along = ops.broadcast(ops.unbroadcast(scaled * unit, kept), x.shape, kept)
        return [(scaled - unit * along) * inverse, ops.unbroadcast(dy * unit, scale_axes)]

    return Expansion(unit * scale, backward)
