"""The ONNX forms of host layers, which have no ops to export."""

from collections.abc import Callable, Sequence
from typing import Any

from caffec.export.onnx.steps import Step
from caffec.export.onnx.tensors import Tensor
from caffec.registry import Registry

# From the `HostLayer` and its bottoms to its tops.
Form = Callable[[Any, Step], Sequence[Tensor]]

forms: Registry[Form] = Registry("ONNX form")
onnx_form = forms.register
