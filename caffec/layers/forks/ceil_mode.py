"""Pooling's `ceil_mode`, which several forks added before BVLC's `round_mode`."""

from caffec import proto
from caffec.layers.site import LayerSite


def rounds_up(site: LayerSite) -> bool:
    param = site.message.pooling_param
    ceil = proto.enum_name(param, "round_mode") == "CEIL"
    if param.HasField("ceil_mode") and param.HasField("round_mode") and ceil != param.ceil_mode:
        message = "has a ceil_mode that contradicts its round_mode"
        advice = "make them agree, as the net was trained: `ceil_mode: false` is `round_mode: FLOOR`"
        raise site.error("conflicting-fields", message, "pooling_param", "ceil_mode", help=advice)
    return ceil and param.ceil_mode
