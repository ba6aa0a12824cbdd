"""The ways to run a net that every case is held to. Add an entry to have the whole table run on it."""

from collections.abc import Callable
from dataclasses import dataclass

from caffec.backends.cuda.gpu import gpu_count
from caffec.diagnostics import Diagnostic
from caffec.ir.options import Options


@dataclass(frozen=True)
class Engine:
    name: str
    options: Options
    # Only the first case of each layer type in a module runs, because compiling kernels takes time.
    sampled: bool = False
    # Gives the reason why it cannot run on this machine, if there is one.
    missing: Callable[[], str | None] = lambda: None


def no_gpu():
    try:
        gpu_count()
    except Diagnostic as problem:
        return f"not run on a real GPU: {problem.message}"
    return None


# It stands in for Caffe where there is no recording: after a reshape, and for gradients beside an `Expected`.
REFERENCE = Engine("reference64", Options(dtype="float64", optimize=False, verify_passes=True))
# Without a GPU, tests/cuda runs the CUDA entries on the host.
CUDA32 = Engine("cuda32", Options("cuda", verify_passes=True), missing=no_gpu)

ENGINES = [
    REFERENCE,
    Engine("reference32", Options(optimize=False, verify_passes=True)),
    Engine("native32", Options(verify_passes=True)),
    Engine("native64", Options(dtype="float64", verify_passes=True), sampled=True),
    CUDA32,
    Engine("cuda64", Options("cuda", "float64", verify_passes=True), sampled=True, missing=no_gpu),
]
