"""Finding a library, and calling functions of it that return a status."""

import ctypes
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from caffec.diagnostics import Diagnostic

INSTALL_ADVICE = (
    "run `pip install 'caffec[cuda13]'`, or `pip install 'caffec[cuda12]'` if nvidia-smi shows CUDA Version 12"
)
MEMORY_ADVICE = "use a smaller batch_size (iter_size makes up for it), or a GPU that no other program is using"

_CUDNN = "libcudnn.so.9"

Prototypes = Mapping[str, Sequence[Any]]


def open_library(name: str) -> Any:
    """NVIDIA's wheel if it is installed, or else the system's copy."""
    if name == "cudnn":
        # Only recent releases of cuda.pathfinder know of cuDNN.
        in_wheels = (Path(folder, "nvidia", "cudnn", "lib", _CUDNN) for folder in sys.path)
        return ctypes.CDLL(next((str(path) for path in in_wheels if path.exists()), _CUDNN))
    from cuda.pathfinder import load_nvidia_dynamic_lib

    path = load_nvidia_dynamic_lib(name).abs_path
    if name == "nvrtc":
        # NVRTC opens this by name. cuda.pathfinder loads it too, but not if another package loaded NVRTC first.
        for builtins in Path(path).parent.glob("libnvrtc-builtins.so.*"):
            ctypes.CDLL(str(builtins))
    return ctypes.CDLL(path)


class Library:
    """Subclasses name the library and list its functions' parameter types."""

    title: str
    prototypes: Prototypes
    # The function that turns a status into text, and the statuses that mean a lack of memory.
    explainer: str
    out_of_memory: tuple[int, ...] = ()

    def __init__(self) -> None:
        try:
            library = open_library(self.title.lower())
        except (ImportError, OSError, RuntimeError) as error:
            message = f"the cuda backend needs {self.title}, which cannot be loaded"
            reason = str(error).partition("\n")[0]
            raise Diagnostic(f"no-{self.title.lower()}", message, notes=[reason], help=INSTALL_ADVICE) from error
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
