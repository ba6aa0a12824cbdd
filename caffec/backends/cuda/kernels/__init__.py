"""Every op on the GPU. A kernel is `bind(context, op, *inputs, *outputs)`, which yields the calls that run it."""

from caffec.backends.cuda.kernels import (
    cast,
    convolution,
    formulas,
    indexing,
    matmul,
    nms,
    pooling,
    regions,
    resize,
    scan,
    sums,
    tuned,
)
from caffec.backends.cuda.kernels.tables import TABLE, TENSOR_CORE_TABLE

__all__ = [
    "TABLE",
    "TENSOR_CORE_TABLE",
    "cast",
    "convolution",
    "formulas",
    "indexing",
    "matmul",
    "nms",
    "pooling",
    "regions",
    "resize",
    "scan",
    "sums",
    "tuned",
]
