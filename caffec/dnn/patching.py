"""Gives `cv2.dnn` Caffe readers, which OpenCV 5 has dropped."""

import functools
import os
from collections.abc import Callable
from typing import Any

from caffec.dnn import custom, models, net

# OpenCV's samples list it among their choices.
_HALIDE_BACKEND = 1


@functools.cache
def install() -> None:
    """From now on `cv2.dnn` reads Caffe's files through caffec. Other formats stay OpenCV's."""
    import cv2

    dnn: Any = cv2.dnn
    dnn.readNetFromCaffe = net.readNetFromCaffe
    dnn.readNet = _either(net.readNet, dnn.readNet)
    vars(dnn).setdefault("DNN_BACKEND_HALIDE", _HALIDE_BACKEND)
    for cls in (models.Model, models.ClassificationModel, models.DetectionModel):
        factory = _either(cls, getattr(dnn, cls.__name__))
        setattr(dnn, cls.__name__, factory)
        setattr(cv2, f"dnn_{cls.__name__}", factory)
    for function in (custom.registerLayer, custom.unregisterLayer):
        name = f"dnn_{function.__name__}"
        setattr(cv2, name, _both(function, getattr(cv2, name)))


def _is_caffes(argument: object) -> bool:
    if isinstance(argument, str | os.PathLike):
        name = os.fspath(argument).lower()
        return name == "caffe" or name.endswith((".caffemodel", ".prototxt"))
    return isinstance(argument, net.Net)


def _either(ours: Callable[..., Any], theirs: Callable[..., Any]) -> Callable[..., Any]:
    def call(*arguments: Any, **keywords: Any) -> Any:
        return (ours if any(map(_is_caffes, (*arguments, *keywords.values()))) else theirs)(*arguments, **keywords)

    return call


def _both(ours: Callable[..., None], theirs: Callable[..., None]) -> Callable[..., None]:
    def call(*arguments: Any) -> None:
        ours(*arguments)
        theirs(*arguments)

    return call
