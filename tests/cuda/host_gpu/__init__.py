"""A GPU pretended by the host. It replaces CuPy and NVIDIA's libraries, so all of the backend's own code runs."""

import atexit
import contextlib
import functools
import shutil
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

import pytest

from caffec.backends import cache
from caffec.backends.cuda import gpu
from caffec.backends.cuda.libraries import loader
from tests.cuda.host_gpu import fake_cupy
from tests.cuda.host_gpu.fake_cublas import FakeCublas
from tests.cuda.host_gpu.fake_cudnn import FakeCudnn
from tests.cuda.host_gpu.fake_nvrtc import FakeNvrtc

STAND_INS = {"cublas": FakeCublas(), "cudnn": FakeCudnn(), "nvrtc": FakeNvrtc()}

# Kept from test to test, with the kernels that they have loaded, and apart from any real GPU.
_shared_gpu = functools.cache(gpu._shared_gpu.__wrapped__)


class _Library:
    def __init__(self, name, cuda_major=None):
        self._stand_in = STAND_INS[name]

    def __getattr__(self, name):
        return self._stand_in.function(name)


@functools.cache
def _cache_folder():
    folder = tempfile.mkdtemp(prefix="caffec-host-gpu-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return Path(folder)


@contextlib.contextmanager
def installed():
    """Within this, the `cuda` backend runs on the host."""
    if sys.platform != "linux" or not shutil.which("g++"):
        pytest.skip("running CUDA kernels on the host needs Linux and g++")
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, "cupy", SimpleNamespace(cuda=fake_cupy.cuda))
        patch.setattr(loader, "open_library", _Library)
        patch.setattr(gpu, "_shared_gpu", _shared_gpu)
        patch.setattr(cache, "folder", _cache_folder)
        yield patch
