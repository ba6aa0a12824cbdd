"""caffec: a graph compiler and runtime that replaces Caffe."""

import importlib
from typing import TYPE_CHECKING, Any

from caffec.garbage import collection_paused
from caffec.version import VERSION as __version__

if TYPE_CHECKING:
    from caffec import dnn
    from caffec.api.model import Model, load
    from caffec.api.planning import compile
    from caffec.diagnostics import Diagnostic
    from caffec.formats.plan import Plan

__all__ = ["Diagnostic", "Model", "Plan", "__version__", "compile", "dnn", "load"]

# Imported on first use, so that `import caffec` costs nothing.
_HOMES = {
    "Diagnostic": "caffec.diagnostics",
    "Model": "caffec.api.model",
    "Plan": "caffec.formats.plan",
    "compile": "caffec.api.planning",
    "load": "caffec.api.model",
}


def __getattr__(name: str) -> Any:
    if name == "dnn":
        return importlib.import_module("caffec.dnn")
    if name not in _HOMES:
        raise AttributeError(f"module 'caffec' has no attribute {name!r}")
    with collection_paused():
        return getattr(importlib.import_module(_HOMES[name]), name)
