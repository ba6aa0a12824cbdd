"""The ONNX forms of host layers, which have no ops to export."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from caffec.export.onnx.steps import Step
from caffec.export.onnx.tensors import Tensor
from caffec.registry import Registry

# From the `HostLayer` and its bottoms to its tops.
Form = Callable[[Any, Step], Sequence[Tensor]]
F = TypeVar("F", bound=Form)

forms: Registry[Form] = Registry("ONNX form")


def onnx_form(layer_type: str) -> Callable[[F], F]:
    def register(form: F) -> F:
        forms.add(layer_type, form)
        return form

    return register
