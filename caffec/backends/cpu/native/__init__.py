"""Kernels generated through LLVM: vectorised, multi-threaded, and taking all sizes at run time."""

from caffec.backends.cpu.native import convolution, elementwise, gather, lrn, matmul, pooling, scan, uniform
from caffec.backends.cpu.native.engine import engine_for, native
from caffec.backends.cpu.native.host import host_target

__all__ = [
    "convolution",
    "elementwise",
    "engine_for",
    "gather",
    "host_target",
    "lrn",
    "matmul",
    "native",
    "pooling",
    "scan",
    "uniform",
]
