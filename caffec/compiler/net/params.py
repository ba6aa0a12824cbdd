"""Caffe's rules for sharing params."""

import math

from caffec import proto
from caffec.diagnostics import quoted
from caffec.ir.description import Param, ParamUse
from caffec.ir.net import Layer
from caffec.ir.types import Shape, shape_text
from caffec.layers import layer_types
from caffec.proto import Message

_MULTIPLIERS = ("lr_mult", "decay_mult")


class ParamTable:
    def __init__(self) -> None:
        # In Caffe's order, which a solver state follows.
        self.params: dict[str, Param] = {}
        self._shared: dict[str, Param] = {}

    def declare(self, layer: Layer, position: int, shape: Shape, filler: Message | float, learnable: bool) -> ParamUse:
        specs, layer_type = layer.message.param, layer_types.get(layer.type)
        spec = specs[position] if position < len(specs) else proto.new("ParamSpec")
        moves = spec.HasField("lr_mult") and spec.lr_mult
        if moves and not learnable and not layer_type.overrides_lr_mult:
            message = "keeps statistics in this blob, so its lr_mult must be 0"
            raise layer.problem("bad-multiplier", message, "param", position, "lr_mult")
        param = self._shared.get(spec.name)
        owned = param is None
        if param is None:
            key = f"{layer.name}/{position}"
            while key in self.params:
                key += f"#{len(self.params)}"
            param = self.params[key] = Param(key, shape, filler, layer, learnable)
            if spec.name:
                self._shared[spec.name] = param
        else:
            _check_sharing(layer, position, shape, param)
        param.always_differentiated |= layer_type.is_subnet or layer_type.expand is None
        param.multipliers.update({name: getattr(spec, name) for name in _MULTIPLIERS if spec.HasField(name)})
        return ParamUse(param, shape, owned)


def _check_sharing(layer: Layer, position: int, shape: Shape, param: Param) -> None:
    spec = layer.message.param[position]
    shares = f"shares {quoted(spec.name)} with layer {quoted(param.owner.name)}"
    permissive = proto.enum_name(spec, "share_mode") == "PERMISSIVE"
    if shape != param.shape and not (permissive and math.prod(shape) == math.prod(param.shape)):
        message = f"{shares}, but needs shape {shape_text(shape)} and not {shape_text(param.shape)}"
        raise layer.problem("bad-sharing", message, "param", position, "name")
    for name in _MULTIPLIERS:
        if spec.HasField(name) and param.multipliers.get(name, getattr(spec, name)) != getattr(spec, name):
            raise layer.problem("bad-sharing", f"{shares}, but gives another {name}", "param", position, name)
