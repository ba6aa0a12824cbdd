"""Convolution by cuDNN, in its three directions."""

import ctypes
import weakref
from collections.abc import Sequence
from ctypes import byref, c_float, c_int, c_size_t, c_void_p
from enum import StrEnum
from typing import Any

import numpy as np

from caffec.backends.cuda.libraries.loader import Library
from caffec.backends.cuda.tensor import Tensor
from caffec.ir.window import Window

CUDNN_STATUS_NOT_SUPPORTED = 3000
CUDNN_STATUS_INTERNAL_ERROR = 4000
CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED = 4004
CUDNN_DATA_FLOAT = 0
CUDNN_DATA_DOUBLE = 1
CUDNN_TENSOR_NCHW = 0
CUDNN_CROSS_CORRELATION = 1
# The default allows TF32; FMA forbids it.
CUDNN_DEFAULT_MATH = 0
CUDNN_TENSOR_OP_MATH = 1
CUDNN_TENSOR_OP_MATH_ALLOW_CONVERSION = 2
CUDNN_FMA_MATH = 3
CUDNN_CONVOLUTION_FWD_ALGO_IMPLICIT_PRECOMP_GEMM = 1
CUDNN_CONVOLUTION_BWD_DATA_ALGO_1 = 1
CUDNN_CONVOLUTION_BWD_FILTER_ALGO_1 = 1
CUDNN_CONVOLUTION_FWD_ALGO_FFT = 4
CUDNN_CONVOLUTION_FWD_ALGO_FFT_TILING = 5
CUDNN_CONVOLUTION_FWD_ALGO_WINOGRAD = 6
CUDNN_CONVOLUTION_FWD_ALGO_WINOGRAD_NONFUSED = 7
CUDNN_CONVOLUTION_BWD_DATA_ALGO_FFT = 2
CUDNN_CONVOLUTION_BWD_DATA_ALGO_FFT_TILING = 3
CUDNN_CONVOLUTION_BWD_DATA_ALGO_WINOGRAD = 4
CUDNN_CONVOLUTION_BWD_DATA_ALGO_WINOGRAD_NONFUSED = 5
CUDNN_CONVOLUTION_BWD_FILTER_ALGO_FFT = 2
CUDNN_CONVOLUTION_BWD_FILTER_ALGO_WINOGRAD = 4
CUDNN_CONVOLUTION_BWD_FILTER_ALGO_WINOGRAD_NONFUSED = 5
CUDNN_CONVOLUTION_BWD_FILTER_ALGO_FFT_TILING = 6
MAJOR_VERSION = 0
MINOR_VERSION = 1
PATCH_LEVEL = 2

# More than any direction has.
_MAX_ALGORITHMS = 16


class Direction(StrEnum):
    """As it is spelt in the names of cuDNN's functions."""

    FORWARD = "Forward"  # (x, w) to y
    DATA = "BackwardData"  # (w, dy) to dx
    FILTER = "BackwardFilter"  # (x, dy) to dw


# Algorithms that give the same bits on every run.
REPEATABLE = {
    Direction.FORWARD: CUDNN_CONVOLUTION_FWD_ALGO_IMPLICIT_PRECOMP_GEMM,
    Direction.DATA: CUDNN_CONVOLUTION_BWD_DATA_ALGO_1,
    Direction.FILTER: CUDNN_CONVOLUTION_BWD_FILTER_ALGO_1,
}
# On filters larger than 3x3 these take tiles of 13x13, whose transforms magnify rounding errors too much.
_NONFUSED_WINOGRAD = {
    Direction.FORWARD: CUDNN_CONVOLUTION_FWD_ALGO_WINOGRAD_NONFUSED,
    Direction.DATA: CUDNN_CONVOLUTION_BWD_DATA_ALGO_WINOGRAD_NONFUSED,
    Direction.FILTER: CUDNN_CONVOLUTION_BWD_FILTER_ALGO_WINOGRAD_NONFUSED,
}
# The other algorithms that transform whole tiles or images, and so mix their pixels' rounding errors and NaNs.
_TRANSFORMING = {
    Direction.FORWARD: (
        CUDNN_CONVOLUTION_FWD_ALGO_FFT,
        CUDNN_CONVOLUTION_FWD_ALGO_FFT_TILING,
        CUDNN_CONVOLUTION_FWD_ALGO_WINOGRAD,
    ),
    Direction.DATA: (
        CUDNN_CONVOLUTION_BWD_DATA_ALGO_FFT,
        CUDNN_CONVOLUTION_BWD_DATA_ALGO_FFT_TILING,
        CUDNN_CONVOLUTION_BWD_DATA_ALGO_WINOGRAD,
    ),
    Direction.FILTER: (
        CUDNN_CONVOLUTION_BWD_FILTER_ALGO_FFT,
        CUDNN_CONVOLUTION_BWD_FILTER_ALGO_FFT_TILING,
        CUDNN_CONVOLUTION_BWD_FILTER_ALGO_WINOGRAD,
    ),
}
_TENSOR_CORE_MATH = (CUDNN_TENSOR_OP_MATH, CUDNN_TENSOR_OP_MATH_ALLOW_CONVERSION)
_FILTER_POSITION = {Direction.FORWARD: 1, Direction.DATA: 0, Direction.FILTER: 2}


class AlgoPerf(ctypes.Structure):
    """The three directions each have a struct of this layout."""

    _fields_ = (
        ("algo", c_int),
        ("status", c_int),
        ("time", c_float),
        ("memory", c_size_t),
        ("determinism", c_int),
        ("mathType", c_int),
        ("reserved", c_int * 3),
    )


def _prototypes() -> dict[str, list[Any]]:
    pointer = c_void_p
    described, workspace = [pointer, pointer], [pointer, c_size_t]
    prototypes: dict[str, list[Any]] = {
        "cudnnGetProperty": [c_int, pointer],
        "cudnnCreate": [pointer],
        "cudnnSetStream": [pointer, pointer],
        "cudnnSetTensorNdDescriptor": [pointer, c_int, c_int, pointer, pointer],
        "cudnnSetFilterNdDescriptor": [pointer, c_int, c_int, c_int, pointer],
        "cudnnSetConvolutionNdDescriptor": [pointer, c_int, pointer, pointer, pointer, c_int, c_int],
        "cudnnSetConvolutionGroupCount": [pointer, c_int],
        "cudnnSetConvolutionMathType": [pointer, c_int],
    }
    for kind in ("Tensor", "Filter", "Convolution"):
        prototypes[f"cudnnCreate{kind}Descriptor"] = prototypes[f"cudnnDestroy{kind}Descriptor"] = [pointer]
    problem = [*described, *described, pointer]
    for direction in Direction:
        run = [pointer, pointer, *problem, c_int, *workspace, pointer, *described]
        find = [pointer, *problem, *described, c_int, pointer, pointer, *workspace]
        prototypes[f"cudnnConvolution{direction}"] = run
        prototypes[f"cudnnFindConvolution{direction}AlgorithmEx"] = find
        prototypes[f"cudnnGetConvolution{direction}WorkspaceSize"] = [*[pointer] * 5, c_int, pointer]
    return prototypes


class Cudnn(Library):
    title = "cuDNN"
    prototypes = _prototypes()
    explainer = "cudnnGetErrorString"
    out_of_memory = (CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED,)
    handle: c_void_p

    def attach(self, stream: int) -> None:
        """Descriptors can be made before this, and without a GPU."""
        self.handle = self.create("cudnnCreate")
        self.call("cudnnSetStream", self.handle, stream)

    @property
    def version(self) -> str:
        parts = {part: c_int() for part in (MAJOR_VERSION, MINOR_VERSION, PATCH_LEVEL)}
        for part, number in parts.items():
            self.call("cudnnGetProperty", part, byref(number))
        return ".".join(str(number.value) for number in parts.values())

    def supports(self, name: str, *arguments: Any) -> bool:
        """Make a call that cuDNN may decline."""
        status = self.status_of(name, self.handle, *arguments)
        if CUDNN_STATUS_NOT_SUPPORTED <= status < CUDNN_STATUS_INTERNAL_ERROR:
            return False
        self.check(name, status)
        return True


class Convolution:
    """One direction of one convolution, on packed tensors: two operands in cuDNN's order, then the result."""

    def __init__(
        self,
        cudnn: Cudnn,
        direction: Direction,
        window: Window,
        groups: int,
        tensors: Sequence[Tensor],
        tf32: bool,
        winograd: bool = False,
    ) -> None:
        if len(window.kernel) == 1:
            # cuDNN runs only two or three spatial axes.
            window = Window((1, *window.kernel), (1, *window.stride), (0, *window.pad), (1, *window.dilation))
            tensors = [tensor.reshaped(*tensor.shape[:2], 1, tensor.shape[2]) for tensor in tensors]
        self._cudnn, self._direction = cudnn, direction
        self.result = tensors[2]
        single = self.result.dtype == "float32"
        self._element = CUDNN_DATA_FLOAT if single else CUDNN_DATA_DOUBLE
        self._math = CUDNN_FMA_MATH if single and not tf32 else CUDNN_DEFAULT_MATH
        self._barred = [] if winograd else list(_TRANSFORMING[direction])
        if not winograd or max(window.kernel) > 3:
            self._barred.append(_NONFUSED_WINOGRAD[direction])
        # All that the choice of an algorithm depends on.
        shapes = [each.shape for each in tensors]
        self.identity = repr((direction.value, window, groups, shapes, single, self._math, winograd))
        self.descriptors = [
            self._describe_filter(tensor) if position == _FILTER_POSITION[direction] else self._describe_tensor(tensor)
            for position, tensor in enumerate(tensors)
        ]
        self.geometry = self._describe_geometry(window, groups)
        first, second, _ = self.descriptors
        self._problem = (first, tensors[0].address, second, tensors[1].address, self.geometry)

    def workspace_size(self, algorithm: int) -> int | None:
        """None if the algorithm cannot run this convolution."""
        first, second, result = self.descriptors
        name, size = f"cudnnGetConvolution{self._direction}WorkspaceSize", c_size_t()
        supported = self._cudnn.supports(name, first, second, self.geometry, result, algorithm, byref(size))
        return size.value if supported else None

    def fastest_algorithm(self, spare_result: int, workspace: int, workspace_size: int) -> int | None:
        """Time them all. They write to `spare_result`, since the real result may be a variable."""
        trials, count = (AlgoPerf * _MAX_ALGORITHMS)(), c_int()
        name = f"cudnnFindConvolution{self._direction}AlgorithmEx"
        result = (self.descriptors[2], spare_result)
        self._cudnn.supports(
            name, *self._problem, *result, len(trials), byref(count), trials, workspace, workspace_size
        )
        # Each trial names a math type too. Ours stays, or TF32 could come back.
        self._cudnn.call("cudnnSetConvolutionMathType", self.geometry, self._math)
        usable = [trial for trial in trials[: count.value] if not trial.status and trial.algo not in self._barred]
        if self._math == CUDNN_FMA_MATH:
            # A time on tensor cores says little about the time without them.
            usable.sort(key=lambda trial: trial.mathType in _TENSOR_CORE_MATH)
        for trial in usable:
            # With our math type, it may need more room than in its trial, or not run at all.
            size = self.workspace_size(trial.algo)
            if size is not None and size <= workspace_size:
                return int(trial.algo)
        return None

    def run(self, algorithm: int, workspace: int, workspace_size: int) -> None:
        scalar = np.ctypeslib.as_ctypes_type(self.result.dtype)
        self._cudnn.call(
            f"cudnnConvolution{self._direction}",
            self._cudnn.handle,
            byref(scalar(1)),
            *self._problem,
            algorithm,
            workspace,
            workspace_size,
            byref(scalar(0)),
            self.descriptors[2],
            self.result.address,
        )

    def _describe_tensor(self, tensor: Tensor) -> c_void_p:
        return self._describe("Tensor", self._element, len(tensor.shape), _ints(tensor.shape), _ints(tensor.strides))

    def _describe_filter(self, tensor: Tensor) -> c_void_p:
        return self._describe("Filter", self._element, CUDNN_TENSOR_NCHW, len(tensor.shape), _ints(tensor.shape))

    def _describe_geometry(self, window: Window, groups: int) -> c_void_p:
        per_axis = [_ints(window.pad), _ints(window.stride), _ints(window.dilation)]
        geometry = self._describe("Convolution", len(window.pad), *per_axis, CUDNN_CROSS_CORRELATION, self._element)
        self._cudnn.call("cudnnSetConvolutionGroupCount", geometry, groups)
        self._cudnn.call("cudnnSetConvolutionMathType", geometry, self._math)
        return geometry

    def _describe(self, kind: str, *settings: Any) -> c_void_p:
        descriptor = self._cudnn.create(f"cudnnCreate{kind}Descriptor")
        weakref.finalize(self, self._cudnn.call, f"cudnnDestroy{kind}Descriptor", descriptor).atexit = False
        self._cudnn.call(f"cudnnSet{kind}NdDescriptor", descriptor, *settings)
        return descriptor


def _ints(numbers: Sequence[int]) -> Any:
    return (c_int * len(numbers))(*numbers)
