"""caffec: a graph compiler and runtime that replaces Caffe."""

import importlib
from typing import TYPE_CHECKING, Any

from caffec.version import VERSION as __version__

if TYPE_CHECKING:
    from caffec import dnn
    from caffec.diagnostics import Diagnostic
    from caffec.runtime.model import Model, load
    from caffec.runtime.plan import Plan
    from caffec.runtime.planning import compile

__all__ = ["Diagnostic", "Model", "Plan", "__version__", "compile", "dnn", "load"]

# Imported on first use, so that `import caffec` costs nothing.
_HOMES = {
    "Diagnostic": "caffec.diagnostics",
    "Model": "caffec.runtime.model",
    "Plan": "caffec.runtime.plan",
    "compile": "caffec.runtime.planning",
    "load": "caffec.runtime.model",
}


def __getattr__(name: str) -> Any:
    if name == "dnn":
        return importlib.import_module("caffec.dnn")
    if name not in _HOMES:
        raise AttributeError(f"module 'caffec' has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name]), name)
