"""The Python layer: a user's class, called as pycaffe calls it."""

import importlib
from collections.abc import Mapping, Sequence
from enum import IntEnum
from typing import Any

from caffec.diagnostics import quoted, suggest
from caffec.ir.net import Layer
from caffec.ir.types import Array, Shape
from caffec.layers.base import all_blobs, host_layer
from caffec.layers.blob import Blob, BlobList, same_bits
from caffec.layers.host import HostLayer

_BLOCK = "python_param"


class Phase(IntEnum):
    """Some layers compare it with a number, and others with its name as text."""

    TRAIN = 0
    TEST = 1

    def __str__(self) -> str:
        return self.name


@host_layer("Python", bottoms=(0, None), tops=(0, None), blocks=(_BLOCK,), in_place=True, backward_reads=all_blobs)
class PythonLayer(HostLayer):
    """`instance` is the user's object. It sees the same blobs in every call, so what it leaves in them stays."""

    reopens = False

    def setup(self, bottoms: Sequence[Shape]) -> list[Shape]:
        layer, dtype = self.layer, self.context.dtype
        blobs = self._blobs = {name: Blob(dtype) for name in [*layer.bottoms, *layer.tops]}
        self._bottoms = [blobs[name] for name in layer.bottoms]
        self._tops = [blobs[name] for name in layer.tops]
        cls = _find_class(layer)
        # caffe.Layer is made from the layer's message. A class without a constructor needs none.
        self.instance = cls() if cls.__init__ is object.__init__ else cls(layer.message)
        self.instance.param_str = self.instance.param_str_ = layer.message.python_param.param_str
        self.instance.phase = Phase[layer.phase]
        self.instance.blobs = self._params = BlobList(dtype)
        self._shape_bottoms(bottoms)
        self._call("setup", self._bottoms, self._tops)
        shapes = self.reshape(bottoms)
        self.params, self.param_diffs = [blob.data for blob in self._params], [blob.diff for blob in self._params]
        for top, weight in zip(self._tops, layer.loss_weights, strict=True):
            if weight:
                top.diff[...] = weight
        return shapes

    def reshape(self, bottoms: Sequence[Shape]) -> list[Shape]:
        self._shape_bottoms(bottoms)
        self._call("reshape", self._bottoms, self._tops)
        return [top.shape for top in self._tops]

    def forward(self, bottoms: Sequence[Array]) -> list[Array]:
        for blob, array in zip(self._bottoms, bottoms, strict=True):
            blob.load(array)
        self._call("reshape", self._bottoms, self._tops)
        self._call("forward", self._bottoms, self._tops)
        self._note_edits(bottoms)
        return [top.data.copy() for top in self._tops]

    def backward(self, top_diffs: Sequence[Array], bottoms: Sequence[Array], wanted: Sequence[bool]) -> list[Array]:
        for top, diff in zip(self._tops, top_diffs, strict=True):
            top.reshape(*diff.shape)
            top.diff[...] = diff
        self._call("backward", self._tops, list(wanted), self._bottoms)
        self._note_edits(bottoms)
        return [blob.diff.copy() for blob in self._bottoms]

    def overwritten_bottoms(self) -> dict[str, Array]:
        return self._overwritten

    def replace_blobs(self, blobs: Mapping[str, Array]) -> None:
        for name, array in blobs.items():
            self._blobs[name].load(array)

    def _shape_bottoms(self, shapes: Sequence[Shape]) -> None:
        for blob, shape in zip(self._bottoms, shapes, strict=True):
            blob.reshape(*shape)

    def _note_edits(self, bottoms: Sequence[Array]) -> None:
        self._overwritten = {
            name: blob.data.copy()
            for name, blob, array in zip(self.layer.bottoms, self._bottoms, bottoms, strict=True)
            if name not in self.layer.tops and blob.count == array.size and not same_bits(blob.data, array)
        }
        if [blob.shape for blob in self._params] != [array.shape for array in self.params]:
            advice = "make and shape them in setup"
            raise self.layer.problem("weights-do-not-fit", "changed the shapes of its blobs", help=advice)

    def _call(self, name: str, *arguments: object) -> None:
        method = getattr(self.instance, name, None)
        if method is None:
            message = f"uses class {type(self.instance).__name__}, which has no method {name}"
            raise self.layer.problem("missing-method", message, _BLOCK, "layer")
        try:
            method(*arguments)
        except Exception as error:
            error.add_note(f"raised in {name} of the Python layer {quoted(self.layer.name)}")
            raise


def _find_class(layer: Layer) -> Any:
    param = layer.message.python_param
    if not param.layer or not all(param.module.split(".")):
        raise layer.problem("missing-field", "needs the names of a module and of a layer class in it", _BLOCK)
    try:
        module = importlib.import_module(param.module)
    except ModuleNotFoundError as error:
        # A module that the user's own module fails to import is theirs to see, with its traceback.
        if not f"{param.module}.".startswith(f"{error.name}."):
            raise
        message = f"needs the module {quoted(param.module)}, which Python cannot find"
        advice = "name it as in an import statement, and put its folder on PYTHONPATH"
        raise layer.problem("missing-module", message, _BLOCK, "module", help=advice) from error
    cls = getattr(module, param.layer, None)
    if not callable(cls):
        message = f"needs the class {quoted(param.layer)}, which module {quoted(param.module)} lacks"
        raise layer.problem("missing-class", message, _BLOCK, "layer", help=suggest(param.layer, dir(module)))
    return cls
