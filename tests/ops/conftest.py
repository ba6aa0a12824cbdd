"""Bare graphs of ops on every engine."""

import functools

import pytest

from caffec.backends.cpu.native.host import supported
from caffec.ir.options import Options
from tests.cuda.conftest import host_gpu, kernels_compile  # noqa: F401
from tests.cuda.harness import run_ops
from tests.native import guarded  # noqa: F401 (registers the backend)


@pytest.fixture(params=["reference", *supported(), "cuda"])
def run(request):
    """`run(build, arrays, dtypes, real)` gives the values that `build` makes. Native kernels' buffers are guarded."""
    if request.param == "cuda":
        request.getfixturevalue("host_gpu")
    options = {
        "reference": functools.partial(Options, "cpu", optimize=False),
        "cuda": functools.partial(Options, "cuda"),
    }.get(request.param, functools.partial(Options, "guarded", instruction_set=request.param, threads=2))

    def run_graph(build, arrays, dtypes=None, real="float32"):
        return run_ops(build, arrays, options(real), dtypes=dtypes or [array.dtype.name for array in arrays])

    return run_graph
