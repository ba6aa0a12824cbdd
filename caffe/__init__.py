"""pycaffe, Caffe's Python interface, on top of caffec."""

import importlib
from typing import Any

# The release of Caffe whose interface this is. Scripts compare it.
__version__ = "1.0.0"

TRAIN, TEST = 0, 1

# Imported on first use, so that `import caffe` costs nothing.
_NAMES = {
    "_context": (
        "init_log",
        "layer_type_list",
        "log",
        "set_device",
        "set_mode_cpu",
        "set_mode_gpu",
        "set_random_seed",
    ),
    "_layer": ("Layer",),
    "_net": ("Net",),
    "_parallel": (
        "NCCL",
        "has_nccl",
        "set_multiprocess",
        "set_solver_count",
        "set_solver_rank",
        "solver_count",
        "solver_rank",
    ),
    "_solver": (
        "AdaDeltaSolver",
        "AdaGradSolver",
        "AdamSolver",
        "NesterovSolver",
        "RMSPropSolver",
        "SGDSolver",
        "get_solver",
    ),
    "_timer": ("Timer",),
    "classifier": ("Classifier",),
    "detector": ("Detector",),
    "net_spec": ("NetSpec", "layers", "params", "to_proto"),
}
_HOMES = {name: module for module, names in _NAMES.items() for name in names}
_MODULES = ("_caffe", "classifier", "coord_map", "detector", "draw", "io", "model_libs", "net_spec", "proto", "pycaffe")

__all__ = ["TEST", "TRAIN", "io", "proto"]
__all__ += _HOMES


def __getattr__(name: str) -> Any:
    if name in _MODULES:
        return importlib.import_module(f"caffe.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module 'caffe' has no attribute {name!r}")
    return getattr(importlib.import_module(f"caffe.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *_HOMES, *_MODULES})
