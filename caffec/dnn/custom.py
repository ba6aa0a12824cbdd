"""Layer types that a script implements itself, with OpenCV's `registerLayer`."""

import math
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np

from caffec import proto
from caffec.compiler.net.filter_layers import filter_layers
from caffec.diagnostics import Diagnostic, quoted
from caffec.dnn.layers import STATE, Layer, as_matrix
from caffec.grammar import editing
from caffec.grammar.reader import unknown_scalars
from caffec.ir.types import Shape, shape_text
from caffec.layers.blob import Blob
from caffec.proto import Document, Message

# By type. The class that was registered last counts.
_classes: dict[str, list[Any]] = {}
# A Python layer is told its object by text, so they meet here. Their net holds them.
_pending: "weakref.WeakValueDictionary[str, CustomLayer]" = weakref.WeakValueDictionary()


def registerLayer(type: str, cls: Any) -> None:
    """`cls(params, blobs)` has the methods `getMemoryShapes(shapes)` and `forward(inputs)`. It may replace a type."""
    if not callable(cls):
        raise Diagnostic("usage", f"registerLayer needs a class for the type {quoted(type)}")
    _classes.setdefault(type, []).append(cls)


def unregisterLayer(type: str) -> None:
    if is_registered(type):
        _classes[type].pop()


def is_registered(type: str) -> bool:
    return bool(_classes.get(type))


class CustomLayer:
    """One layer's class, and the script's object, which is made again if the layer's blobs are assigned."""

    def __init__(self, layer: Layer, document: Document) -> None:
        self.layer = layer
        span = filter_layers(document, STATE).layers[layer.position].origin.span
        self._params = (unknown_scalars(span, layer.message) if span else {}) | _parameters(layer.message)
        self.key = str(id(self))
        self._cls = _classes[layer.message.type][-1]
        _pending[self.key] = self
        self.renew()

    def renew(self) -> None:
        blobs = [as_matrix(np.array(array, np.float32)) for array in self.layer.arrays]
        self.instance = self._cls(dict(self._params), blobs)
        self.layer.edited = False


def _parameters(message: Message) -> dict[str, Any]:
    """The fields that are set in any block of settings, in one dict. As in OpenCV, a list of one is a scalar."""
    found: dict[str, Any] = {}
    for field, value in message.ListFields():
        values = list(value) if proto.is_repeated(field) else [value]
        if message.DESCRIPTOR.name == "LayerParameter" and not field.name.endswith("_param"):
            continue
        if field.message_type:
            found |= _parameters(values[0])
            continue
        if field.enum_type:
            values = [field.enum_type.values_by_number[each].name for each in values]
        values = [int(each) if isinstance(each, bool) else each for each in values]
        found[field.name] = values[0] if len(values) == 1 else tuple(values)
    return found


def with_custom_layers(document: Document, customs: Sequence[CustomLayer]) -> Document:
    """The net with a Python layer in the place of each."""
    document = editing.copy(document)
    layers = filter_layers(document, STATE).layers
    for custom in customs:
        layer = layers[custom.layer.position]
        entry = Document(layer.message, layer.origin)
        editing.remove(entry, *set(editing.present(entry)) - {"name", "type", "bottom", "top", "include", "exclude"})
        layer.message.type = "Python"
        settings = proto.new("PythonParameter", module=__name__, layer=Adapter.__name__, param_str=custom.key)
        layer.message.python_param.CopyFrom(settings)
    return document


class Adapter:
    """A Python layer of Caffe's kind that calls one of OpenCV's."""

    param_str: str

    def setup(self, bottom: Sequence[Blob], top: Sequence[Blob]) -> None:
        self._custom = _pending[self.param_str]
        self._asked: tuple[Any, list[Shape]] | None = None

    def reshape(self, bottom: Sequence[Blob], top: Sequence[Blob]) -> None:
        instance, shapes = self._custom.instance, [as_matrix(blob.data).shape for blob in bottom]
        if self._asked is None or self._asked[0] is not instance or self._asked[1] != shapes:
            answers = instance.getMemoryShapes([list(shape) for shape in shapes])
            for blob, shape in zip(top, self._for_each(top, answers, "getMemoryShapes"), strict=True):
                blob.reshape(*map(int, shape))
            self._asked = instance, shapes

    def forward(self, bottom: Sequence[Blob], top: Sequence[Blob]) -> None:
        answers = self._custom.instance.forward([as_matrix(blob.data).copy() for blob in bottom])
        for blob, array in zip(top, map(np.asarray, self._for_each(top, answers, "forward")), strict=True):
            if array.size != math.prod(blob.shape):
                shapes = f"{shape_text(array.shape)} from forward, but {shape_text(blob.shape)} from getMemoryShapes"
                raise self._problem(f"gave the shape {shapes}")
            blob.data[...] = array.reshape(blob.shape)

    def _for_each(self, top: Sequence[Blob], answers: Any, method: str) -> Sequence[Any]:
        if not isinstance(answers, list | tuple) or len(answers) < len(top):
            raise self._problem(f"must give a list from {method}, with an item for each of its {len(top)} tops")
        return answers[: len(top)]

    def _problem(self, message: str) -> Diagnostic:
        return Diagnostic("bad-custom-layer", f"layer {quoted(self._custom.layer.name)} {message}")
