"""Kernels generated through LLVM: vectorised, multi-threaded, and taking all sizes at run time."""

from caffec.backends.cpu.native import (
    cast,
    channel_shuffle,
    convolution,
    elementwise,
    gather,
    integer,
    lrn,
    matmul,
    nms,
    pooling,
    ranking,
    regions,
    resize,
    scan,
    separable,
    softmax,
    uniform,
)
from caffec.backends.cpu.native.engine import engine_for, native
from caffec.backends.cpu.native.host import host_target, stand_in_for, target_for

__all__ = [
    "cast",
    "channel_shuffle",
    "convolution",
    "elementwise",
    "engine_for",
    "gather",
    "host_target",
    "integer",
    "lrn",
    "matmul",
    "native",
    "nms",
    "pooling",
    "ranking",
    "regions",
    "resize",
    "scan",
    "separable",
    "softmax",
    "stand_in_for",
    "target_for",
    "uniform",
]
