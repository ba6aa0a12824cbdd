"""Writing nets in Python: `layers.ReLU(x)` describes a layer, and a `NetSpec` gives the tops their names."""

from __future__ import annotations

from collections import Counter, OrderedDict
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from caffe.proto import caffe_pb2
from caffec import proto
from caffec.diagnostics import quoted, suggest
from caffec.proto import Message


class Top:
    """Output number `n` of the layer `fn`."""

    def __init__(self, fn: Function, n: int) -> None:
        self.fn = fn
        self.n = n

    def to_proto(self) -> Message:
        return to_proto(self)


class Function:
    """A layer: its type, the tops that it reads, and its settings."""

    def __init__(self, type_name: str, inputs: Iterable[Top], params: Mapping[str, Any]) -> None:
        self.type_name = type_name
        self.inputs = tuple(inputs)
        for index, bottom in enumerate(self.inputs):
            if not isinstance(bottom, Top):
                raise TypeError(f"{type_name} input {index} is not a Top (type is {type(bottom)})")
        self.params = dict(params)
        self.ntop = self.params.pop("ntop", 1)
        self.in_place = self.params.pop("in_place", False)
        self.tops = tuple(Top(self, n) for n in range(self.ntop))


class NetSpec:
    """Assign tops to its attributes or items to name them. A layer takes the name of its first top."""

    tops: OrderedDict[str, Top | Function]

    def __init__(self) -> None:
        vars(self)["tops"] = OrderedDict()

    def __setitem__(self, name: str, top: Top | Function) -> None:
        self.tops[name] = top

    def __getitem__(self, name: str) -> Any:
        return self.tops[name]

    def __setattr__(self, name: str, top: Top | Function) -> None:
        self[name] = top

    def __getattr__(self, name: str) -> Any:
        if name in vars(self).get("tops", ()):
            return self[name]
        # The SSD fork's methods give way to tops, since a recurrent net may well have one called `update`.
        if name in ("keys", "vals", "update"):
            return getattr(self, f"_{name}")
        raise _UnknownTop(name)

    def __delitem__(self, name: str) -> None:
        del self.tops[name]

    def _keys(self) -> list[str]:
        return list(self.tops)

    def _vals(self) -> list[Top | Function]:
        return list(self.tops.values())

    def _update(self, name: str, params: Mapping[str, Any]) -> None:
        top = self.tops[name]
        (top.fn if isinstance(top, Top) else top).params.update(params)

    def to_proto(self) -> Message:
        return _Writer({top: name for name, top in self.tops.items()}).net(self.tops.values())


class _UnknownTop(KeyError, AttributeError):
    """pycaffe raises the first, and `hasattr` and `copy` expect the second."""


def to_proto(*tops: Top | Function) -> Message:
    """A NetParameter with the layers that these tops need, under generated names."""
    return _Writer({}).net(tops)


class _Writer:
    def __init__(self, names: dict[Top | Function, str]) -> None:
        self._names = names
        self._counts: Counter[str] = Counter()
        self._layers: dict[Function, Message] = {}
        self._blocks = param_name_dict()

    def net(self, tops: Iterable[Top | Function]) -> Message:
        # A stack of its own, since a deep net would exhaust Python's.
        stack = [top.fn if isinstance(top, Top) else top for top in tops][::-1]
        while stack:
            fn = stack[-1]
            unwritten = next((top.fn for top in fn.inputs if top.fn not in self._layers), None)
            if unwritten:
                stack.append(unwritten)
            elif stack.pop() not in self._layers:
                self._layers[fn] = self._layer(fn)
        return proto.new("NetParameter", layer=self._layers.values())

    def _name(self, item: Top | Function, type_name: str) -> str:
        if item not in self._names:
            self._counts[type_name] += 1
            self._names[item] = f"{type_name}{self._counts[type_name]}"
        return self._names[item]

    def _layer(self, fn: Function) -> Message:
        bottoms = [self._layers[top.fn].top[top.n] for top in fn.inputs]
        tops = bottoms if fn.in_place else [self._name(top, fn.type_name) for top in fn.tops]
        name = self._name(fn.tops[0] if fn.tops else fn, fn.type_name)
        layer = proto.new("LayerParameter", name=name, type=fn.type_name, bottom=bottoms, top=tops)
        block = getattr(layer, f"{self._blocks[fn.type_name]}_param") if fn.type_name in self._blocks else None
        for key, value in fn.params.items():
            in_block = block is not None and not key.endswith("param") and key in block.DESCRIPTOR.fields_by_name
            assign_proto(block if in_block else layer, key, value)
        return layer


def param_name_dict() -> dict[str, str]:
    """For each layer type that has a block of settings, the block's name less `_param`."""
    fields = proto.message_class("LayerParameter").DESCRIPTOR.fields
    return {
        field.message_type.name.removesuffix("Parameter"): field.name.removesuffix("_param")
        for field in fields
        if field.name.endswith("_param")
    }


def assign_proto(message: Message, name: str, value: Any) -> None:
    """Set a field from plain Python: a dict for a message, and a list, or one item, for a repeated field."""
    fields = message.DESCRIPTOR.fields_by_name
    if name not in fields:
        advice = suggest(name, fields)
        raise AttributeError(
            f"{message.DESCRIPTOR.name} has no field {quoted(name)}" + (f"; {advice}" if advice else "")
        )
    field = fields[name]
    if proto.is_repeated(field):
        items = getattr(message, name)
        for item in value if isinstance(value, list | tuple | np.ndarray) else [value]:
            if isinstance(item, Mapping):
                _assign_all(items.add(), item)
            else:
                items.append(_scalar(field, item))
    elif isinstance(value, Mapping):
        _assign_all(getattr(message, name), value)
    else:
        setattr(message, name, _scalar(field, value))


def _assign_all(message: Message, values: Mapping[str, Any]) -> None:
    for name, value in values.items():
        assign_proto(message, name, value)


def _scalar(field: Any, value: Any) -> Any:
    """Scripts were written for a protobuf that took 1 for true, and for a Python in which 4 / 2 was an integer."""
    value = value.item() if isinstance(value, np.generic) else value
    if field.cpp_type == field.CPPTYPE_BOOL and value in (0, 1):
        return bool(value)
    integers = (field.CPPTYPE_INT32, field.CPPTYPE_INT64, field.CPPTYPE_UINT32, field.CPPTYPE_UINT64)
    if field.cpp_type in integers and isinstance(value, bool | float) and float(value).is_integer():
        return int(value)
    return value


class Layers:
    """`layers.Convolution(x, kernel_size=3)` gives the layer's top: a tuple if `ntop` > 1, the layer if it is 0."""

    def __getattr__(self, type_name: str) -> Callable[..., Any]:
        if type_name.startswith("__"):
            raise AttributeError(type_name)

        def describe(*inputs: Top, **params: Any) -> Any:
            fn = Function(type_name, inputs, params)
            return fn.tops[0] if fn.ntop == 1 else fn.tops or fn

        return describe


class Parameters:
    """`params.Pooling.MAX` is the value of that name in PoolingParameter."""

    def __getattr__(self, type_name: str) -> Any:
        return getattr(caffe_pb2, f"{type_name}Parameter")


layers = Layers()
params = Parameters()
