"""The ways to run a net that every case is held to. Add an entry to have the whole table run on it."""

from collections.abc import Callable
from dataclasses import dataclass

from caffec.compiler.options import Options


@dataclass(frozen=True)
class Engine:
    name: str
    options: Options
    # Only the first case of each layer type in a module runs, because compiling kernels takes time.
    sampled: bool = False
    # Gives the reason why it cannot run on this machine, if there is one.
    missing: Callable[[], str | None] = lambda: None


# It stands in for Caffe where there is no recording: after a reshape, and for gradients beside an `Expected`.
REFERENCE = Engine("reference64", Options(dtype="float64", optimize=False, verify_passes=True))

ENGINES = [
    REFERENCE,
    Engine("reference32", Options(optimize=False, verify_passes=True)),
    Engine("native32", Options(verify_passes=True)),
    Engine("native64", Options(dtype="float64", verify_passes=True), sampled=True),
]
