"""Looks each layer's type up in the registry, holds the layer to it, and picks its engine."""

from caffec.diagnostics import Diagnostic, quoted, warn
from caffec.grammar.hints import way_around
from caffec.ir.kernels import KernelTable
from caffec.ir.net import Layer, LayerGraph
from caffec.layers import LayerType, layer_types
from caffec.layers.base import Count
from caffec.proto.origins import layer_advice


def select_engines(net: LayerGraph, table: KernelTable) -> None:
    for index, layer in enumerate(net.layers):
        layer_type = _look_up(layer)
        if layer_type.loss:
            layer.tops = layer.tops or [f"(automatic {index})"]
            layer.loss_weights = layer.loss_weights or [1.0]
        if len(layer.loss_weights) > len(layer.tops):
            message = "has a loss weight but no top"
            raise layer.problem("bad-loss-weights", message, "loss_weight", help="give one for each top")
        layer.loss_weights += [0.0] * (len(layer.tops) - len(layer.loss_weights))
        _check_count(layer, "bottom", len(layer.bottoms), layer_type.bottoms)
        _check_count(layer, "top", len(layer.tops), layer_type.tops)
        if len(layer.message.propagate_down) not in (0, len(layer.bottoms)):
            message = f"needs one propagate_down for each of its {len(layer.bottoms)} bottoms, or none"
            raise layer.problem("bad-propagate-down", message, "propagate_down")
        _warn_of_surprises(layer, layer_type)
        layer.engine = table.choose_engine(layer) if layer_type.expand else "host"


def _look_up(layer: Layer) -> LayerType:
    try:
        return layer_types.get(layer.type, layer.span("type"))
    except Diagnostic as problem:
        problem.help = layer_advice(layer.type) or problem.help
        problem.notes += (*way_around(layer.message),)
        raise


def _check_count(layer: Layer, field: str, actual: int, allowed: Count) -> None:
    minimum, maximum = (allowed, allowed) if isinstance(allowed, int) else allowed
    if minimum <= actual and (maximum is None or actual <= maximum):
        return
    wanted = f"at least {minimum}" if maximum is None else " to ".join(map(str, sorted({minimum, maximum})))
    message = f"has {actual} {field}{'s' * (actual != 1)}, but {layer.type} takes {wanted}"
    raise layer.problem(f"wrong-{field}-count", message, field, max(actual - 1, 0))


def _warn_of_surprises(layer: Layer, layer_type: LayerType) -> None:
    for field, _ in layer.message.ListFields():
        if field.name.endswith("_param") and field.name not in layer_type.blocks:
            warn(layer.problem("ignored-field", f"has {field.name}, which {layer.type} ignores", field.name))
    if layer.in_place_tops and not layer_type.in_place:
        message = (
            f"writes {quoted(layer.in_place_tops[0])} in place, which Caffe can get wrong for {layer.type}; "
            "caffec gives the result of a separate top"
        )
        warn(layer.problem("unsafe-in-place", message, "top"))
