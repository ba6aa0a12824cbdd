"""cuBLAS's stand-in: column-major products, from the sizes, leading dimensions and flags that it is given."""

from types import SimpleNamespace

import numpy as np

from tests.cuda.host_gpu.machine import Work, array_at, machine
from tests.cuda.host_gpu.stand_in import StandIn, as_tf32, blend, scalar_at, widened

_DTYPES = {0: "float32", 1: "float64", 2: "float16", 14: "uint16"}
# By compute type, the documented pairs of the operands' type and the result's that are not half-width results.
_TYPES = {68: [(0, 0), (2, 0), (14, 0)], 77: [(0, 0)], 70: [(1, 1)]}
_TF32 = 77


class FakeCublas(StandIn):
    bad_parameter = 7

    def cublasCreate_v2(self, handle):
        self.create(handle, SimpleNamespace(stream=None, workspace=None))

    def cublasSetStream_v2(self, handle, streamId):
        self.objects[handle] = SimpleNamespace(stream=machine.streams[streamId], workspace=None)

    def cublasSetWorkspace_v2(self, handle, workspace, workspaceSizeInBytes):
        assert workspace % 256 == 0
        self.objects[handle].workspace = (workspace, workspaceSizeInBytes)

    # fmt: off
    def cublasGemmEx(
        self, handle, transa, transb, m, n, k, alpha, A, Atype, lda, B, Btype, ldb, beta, C, Ctype, ldc,
        computeType, algo,
    ):
        self.cublasGemmStridedBatchedEx(
            handle, transa, transb, m, n, k, alpha, A, Atype, lda, 0, B, Btype, ldb, 0, beta, C, Ctype, ldc, 0, 1,
            computeType, algo,
        )

    def cublasGemmStridedBatchedEx(
        self, handle, transa, transb, m, n, k, alpha, A, Atype, lda, strideA, B, Btype, ldb, strideB, beta,
        C, Ctype, ldc, strideC, batchCount, computeType, algo,
    ):
        # fmt: on
        state, dtype = self.objects[handle], _DTYPES[Ctype]
        assert Atype == Btype and (Atype, Ctype) in _TYPES[computeType] and (Atype != 14 or machine.major >= 8)
        assert algo == -1 and min(m, n, k, batchCount) > 0
        assert batchCount == 1 or strideC >= ldc * (n - 1) + m, "the results overlap"

        def matrices(address, element, operation, rows, columns, leading, stride):
            assert operation in (0, 1) and leading >= (columns if operation else rows)
            strides = (leading, 1) if operation else (1, leading)
            return array_at(address, (batchCount, rows, columns), (stride, *strides), _DTYPES[element])

        (a, b, c), spans = zip(
            matrices(A, Atype, transa, m, k, lda, strideA),
            matrices(B, Btype, transb, k, n, ldb, strideB),
            matrices(C, Ctype, 0, m, n, ldc, strideC),
            strict=True,
        )
        assert not np.may_share_memory(a, c) and not np.may_share_memory(b, c)
        factors = scalar_at(alpha, dtype), scalar_at(beta, dtype)

        def run():
            with np.errstate(all="ignore"):
                blend(c, as_tf32(a) @ as_tf32(b) if computeType == _TF32 else widened(a) @ widened(b), *factors)

        state.stream.submit(Work("cublas", run, (*spans, state.workspace)))
