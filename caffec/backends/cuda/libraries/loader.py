"""Finding a library, and calling functions of it that return a status."""

import ctypes
import os
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from caffec.diagnostics import Diagnostic

MEMORY_ADVICE = "use a smaller batch_size (iter_size makes up for it), or a GPU that no other program is using"

_CUDA_MAJORS = (13, 12)
_JETSON_MARK = Path("/etc/nv_tegra_release")
# What libcudnn opens by name for convolutions, each after those that it needs.
_CUDNN_PARTS = ("graph", "ops", "cnn", "heuristic", "engines_precompiled", "engines_runtime_compiled")

Prototypes = Mapping[str, Sequence[Any]]


def install_advice() -> str:
    if _JETSON_MARK.exists():
        return (
            "on a Jetson, use neither of caffec's cuda extras: run `apt install nvidia-jetpack` (6.1 or later), "
            "and `pip install cupy-cuda12x`, or cupy-cuda13x if its CUDA is 13"
        )
    return "run `pip install 'caffec[cuda13]'`, or `pip install 'caffec[cuda12]'` if nvidia-smi shows CUDA Version 12"


def open_library(name: str, cuda_major: int | None = None) -> Any:
    """NVIDIA's wheel if it is installed, or else the system's copy. Without a version of CUDA, the newest."""
    majors = [9] if name == "cudnn" else [cuda_major] if cuda_major else _CUDA_MAJORS
    files = [f"lib{name}.so.{major}" for major in majors]
    in_wheels = (path for file in files for folder in sys.path for path in Path(folder).glob(f"nvidia/*/lib/{file}"))
    if path := next(in_wheels, None):
        # The library opens these by name, which finds those on LD_LIBRARY_PATH unless its own are loaded already.
        patterns = {"cudnn": [f"libcudnn_{part}.so.9" for part in _CUDNN_PARTS], "nvrtc": ["libnvrtc-builtins.so.*"]}
        for pattern in patterns.get(name, [f"libcublasLt{''.join(path.suffixes)}"]):
            for part in path.parent.glob(pattern):
                ctypes.CDLL(str(part))
        return ctypes.CDLL(str(path))
    toolkit = Path(os.environ.get("CUDA_PATH", "/usr/local/cuda"), "lib64")
    in_folders = (folder / file for file in files for folder in (Path(sys.prefix, "lib"), toolkit))
    return ctypes.CDLL(next((str(path) for path in in_folders if path.exists()), files[0]))


class Library:
    """Subclasses name the library and list its functions' parameter types."""

    title: str
    prototypes: Prototypes
    # The function that turns a status into text, and the statuses that mean a lack of memory.
    explainer: str
    out_of_memory: tuple[int, ...] = ()

    def __init__(self, cuda_major: int | None = None) -> None:
        try:
            library = open_library(self.title.lower(), cuda_major)
        except OSError as error:
            message = f"the cuda backend needs {self.title}, which cannot be loaded"
            reason = str(error).partition("\n")[0]
            raise Diagnostic(f"no-{self.title.lower()}", message, notes=[reason], help=install_advice()) from error
        self.functions = {name: getattr(library, name) for name in [*self.prototypes, self.explainer]}
        for name, parameters in self.prototypes.items():
            self.functions[name].argtypes, self.functions[name].restype = parameters, ctypes.c_int
        self.functions[self.explainer].argtypes = [ctypes.c_int]
        self.functions[self.explainer].restype = ctypes.c_char_p

    def status_of(self, name: str, *arguments: Any) -> int:
        return int(self.functions[name](*arguments))

    def call(self, name: str, *arguments: Any) -> None:
        self.check(name, self.status_of(name, *arguments))

    def check(self, name: str, status: int) -> None:
        if status in self.out_of_memory:
            raise Diagnostic("out-of-gpu-memory", f"{self.title} ran out of GPU memory", help=MEMORY_ADVICE)
        if status:
            message = f"{self.title} failed in {name}: {self.functions[self.explainer](status).decode()}"
            advice = f"check that the GPU has memory free, and that {self.title} suits it and its driver"
            raise Diagnostic("gpu-library-failed", message, help=advice)

    def create(self, name: str, *arguments: Any) -> ctypes.c_void_p:
        """Call a function that makes a handle through its first parameter."""
        handle = ctypes.c_void_p()
        self.call(name, ctypes.byref(handle), *arguments)
        return handle
