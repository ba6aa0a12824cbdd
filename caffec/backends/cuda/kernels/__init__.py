"""Every op on the GPU. A kernel is `bind(context, op, *inputs, *outputs)`, which yields the steps that run it."""

from caffec.backends.cuda.kernels import convolution, formulas, indexing, matmul, pooling, scan, sums, tuned
from caffec.backends.cuda.kernels.engines import TABLE

__all__ = ["TABLE", "convolution", "formulas", "indexing", "matmul", "pooling", "scan", "sums", "tuned"]
