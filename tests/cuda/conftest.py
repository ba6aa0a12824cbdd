"""Where the tests run: on the pretended GPU, and on a real one if there is one."""

import functools

import pytest

from caffec.backends import cache
from caffec.backends.cuda import gpu
from caffec.backends.cuda.libraries.nvrtc import Nvrtc
from caffec.backends.cuda.source import module_text
from caffec.diagnostics import Diagnostic
from tests.conformance.engines import no_gpu
from tests.cuda import host_gpu as pretended
from tests.cuda.host_gpu import kernels

# Without --full-cuda, only the first two.
ARCHITECTURES = ("sm_90", "sm_75", "sm_80", "sm_120")
_KERNELS_PER_MODULE = 50
_compiled = set()


def real_nvrtc():
    try:
        return Nvrtc()
    except Diagnostic:
        return None


@pytest.fixture(scope="session")
def nvrtc():
    return real_nvrtc() or pytest.skip("compiling kernels with NVRTC needs the packages in tests/cuda/requirements.txt")


@pytest.fixture(scope="module")
def kernels_compile(pytestconfig):
    """After each test file, the kernels that it was the first to run on the host are compiled for real GPUs."""
    compiler = real_nvrtc()
    yield
    names = [name for name in kernels.loaded if name not in _compiled] if compiler else []
    _compiled.update(names)
    texts = [kernels.loaded[name] for name in names]
    for start in range(0, len(texts), _KERNELS_PER_MODULE):
        for architecture in ARCHITECTURES[: None if pytestconfig.getoption("full_cuda") else 2]:
            code = compiler.compile(module_text(texts[start : start + _KERNELS_PER_MODULE]), architecture)
            assert code.startswith(b"\x7fELF")


@pytest.fixture
def host_gpu(kernels_compile):
    """Gives a monkeypatch that lasts as long."""
    with pretended.installed() as patch:
        yield patch


@pytest.fixture(params=["host_gpu"] if no_gpu() else ["host_gpu", "real_gpu"])
def any_gpu(request):
    if request.param == "host_gpu":
        request.getfixturevalue("host_gpu")


@pytest.fixture
def unopened_gpu(host_gpu, tmp_path):
    """As in a new process with an empty cache. Gives a function that starts another with the same cache."""

    def restart():
        host_gpu.setattr(gpu, "_shared_gpu", functools.cache(gpu._shared_gpu.__wrapped__))

    host_gpu.setattr(cache, "folder", lambda: tmp_path / "cache")
    restart()
    return restart
