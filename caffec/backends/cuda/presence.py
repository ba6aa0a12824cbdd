"""Tells a machine that has no NVIDIA GPU from one whose GPU cannot be used."""

import contextlib
import functools
import subprocess
from pathlib import Path

from caffec.backends.cuda.gpu import gpu_count
from caffec.diagnostics import Diagnostic

_NVIDIA = "0x10de"
_DISPLAY_CLASS = "0x03"
_MAX_QUERY_SECONDS = 10


def is_gpu_absent() -> bool:
    """A GPU that CUDA_VISIBLE_DEVICES hides from a working driver is absent too."""
    try:
        return not gpu_count()
    except Diagnostic as problem:
        return problem.code == "no-gpu" or not has_nvidia_hardware()


@functools.cache
def has_nvidia_hardware(root: Path = Path("/")) -> bool:
    """The bus shows a GPU that has no driver. A Jetson's is on no bus, and under WSL only nvidia-smi sees one."""
    for device in root.glob("sys/bus/pci/devices/*"):
        with contextlib.suppress(OSError):
            vendor, kind = ((device / name).read_text() for name in ("vendor", "class"))
            if vendor.startswith(_NVIDIA) and kind.startswith(_DISPLAY_CLASS):
                return True
    if any(root.glob("dev/nvidia[0-9]*")) or (root / "dev/nvhost-gpu").exists():
        return True
    with contextlib.suppress(OSError, subprocess.TimeoutExpired):
        return b"GPU 0" in subprocess.run(["nvidia-smi", "-L"], capture_output=True, timeout=_MAX_QUERY_SECONDS).stdout
    return False
