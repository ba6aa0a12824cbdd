"""Matrix products by cuBLAS."""

from ctypes import byref, c_int, c_longlong, c_size_t, c_void_p
from typing import Any

import numpy as np

from caffec.backends.cuda.libraries.loader import Library, Prototypes
from caffec.backends.cuda.tensor import Tensor

CUBLAS_STATUS_ALLOC_FAILED = 3
CUBLAS_OP_N = 0
CUBLAS_OP_T = 1
CUBLAS_COMPUTE_32F = 68
CUBLAS_COMPUTE_64F = 70
CUBLAS_COMPUTE_32F_FAST_TF32 = 77
CUBLAS_GEMM_DEFAULT = -1
CUDA_R_32F = 0
CUDA_R_64F = 1
CUDA_R_16F = 2
CUDA_R_16BF = 14

_ELEMENTS = {"float32": CUDA_R_32F, "float64": CUDA_R_64F, "float16": CUDA_R_16F, "bfloat16": CUDA_R_16BF}

# What NVIDIA advises for Hopper, which needs the most.
WORKSPACE_BYTES = 32 << 20

# The address, the element type and the leading dimension; in a batch, also the distance between matrices.
_MATRIX = [c_void_p, c_int, c_int]
_MATRICES = [*_MATRIX, c_longlong]
# The handle, two transpositions, three sizes and alpha.
_PRODUCT = [c_void_p, c_int, c_int, c_int, c_int, c_int, c_void_p]

_PROTOTYPES: Prototypes = {
    "cublasCreate_v2": [c_void_p],
    "cublasSetStream_v2": [c_void_p, c_void_p],
    "cublasSetWorkspace_v2": [c_void_p, c_void_p, c_size_t],
    "cublasGemmEx": [*_PRODUCT, *_MATRIX, *_MATRIX, c_void_p, *_MATRIX, c_int, c_int],
    "cublasGemmStridedBatchedEx": [*_PRODUCT, *_MATRICES, *_MATRICES, c_void_p, *_MATRICES, c_int, c_int, c_int],
}


class Cublas(Library):
    title = "cuBLAS"
    prototypes = _PROTOTYPES
    explainer = "cublasGetStatusString"
    out_of_memory = (CUBLAS_STATUS_ALLOC_FAILED,)

    def __init__(self, stream: int, workspace: int, cuda_major: int) -> None:
        """Without a workspace of its own, cuBLAS would put allocations into a captured graph."""
        super().__init__(cuda_major)
        self._handle = self.create("cublasCreate_v2")
        self.call("cublasSetStream_v2", self._handle, stream)
        # Setting the stream discards the workspace, so this comes second.
        self.call("cublasSetWorkspace_v2", self._handle, workspace, WORKSPACE_BYTES)

    def multiply(self, a: Tensor, b: Tensor, out: Tensor, tf32: bool, accumulate: bool) -> None:
        """out = a @ b, or out += a @ b, for matrices or stacks of them. The rows of `out` are contiguous."""
        single = CUBLAS_COMPUTE_32F_FAST_TF32 if tf32 and a.dtype == "float32" else CUBLAS_COMPUTE_32F
        compute = single if out.dtype == "float32" else CUBLAS_COMPUTE_64F
        scalar = np.ctypeslib.as_ctypes_type(out.dtype)
        count = out.shape[0] if len(out.shape) == 3 else 1

        def matrix(tensor: Tensor) -> list[Any]:
            stack = [tensor.strides[0]] if count > 1 else []
            return [tensor.address, _ELEMENTS[tensor.dtype], _storage(tensor)[1], *stack]

        # cuBLAS is column-major, so it sees each matrix transposed, and computes out' = b' a'.
        sizes = (out.shape[-1], out.shape[-2], a.shape[-1])
        arguments = [self._handle, _storage(b)[0], _storage(a)[0], *sizes, byref(scalar(1))]
        arguments += [*matrix(b), *matrix(a), byref(scalar(int(accumulate))), *matrix(out)]
        if count > 1:
            self.call("cublasGemmStridedBatchedEx", *arguments, count, compute, CUBLAS_GEMM_DEFAULT)
        else:
            self.call("cublasGemmEx", *arguments, compute, CUBLAS_GEMM_DEFAULT)


def _storage(matrix: Tensor) -> tuple[int, int]:
    """Whether it is stored by rows or by columns, and the distance between them."""
    (_, columns), (row_stride, column_stride) = matrix.shape[-2:], matrix.strides[-2:]
    if column_stride == 1 and row_stride >= columns:
        return CUBLAS_OP_N, row_stride
    return CUBLAS_OP_T, column_stride
