"""Pooling's `ceil_mode`, which several forks added before BVLC's `round_mode`."""

from caffec import proto
from caffec.layers.site import LayerSite

proto.extend("""
    PoolingParameter
        ceil_mode: bool = true
""")


def rounds_up(site: LayerSite) -> bool:
    param = site.message.pooling_param
    ceil = proto.enum_name(param, "round_mode") == "CEIL"
    if param.HasField("ceil_mode") and param.HasField("round_mode") and ceil != param.ceil_mode:
        message = "has a ceil_mode that contradicts its round_mode"
        raise site.error("conflicting-fields", message, "pooling_param", "ceil_mode", help="remove one of them")
    return ceil and param.ceil_mode
