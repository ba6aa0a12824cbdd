"""Convolution by cuDNN, in its three directions."""

import ctypes
import functools
import weakref
from collections.abc import Sequence
from ctypes import byref, c_double, c_float, c_int, c_size_t, c_void_p
from enum import StrEnum
from typing import Any, NamedTuple

import numpy as np

from caffec.backends.cuda.libraries.loader import Library
from caffec.backends.cuda.tensor import Tensor
from caffec.ir.layout import channels_last
from caffec.ir.types import HALF_TYPES, Shape, computed_in
from caffec.ir.window import Window

CUDNN_STATUS_NOT_SUPPORTED = 3000
CUDNN_STATUS_INTERNAL_ERROR = 4000
CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED = 4004
CUDNN_DATA_FLOAT = 0
CUDNN_DATA_DOUBLE = 1
CUDNN_DATA_HALF = 2
CUDNN_DATA_BFLOAT16 = 9
CUDNN_TENSOR_NCHW = 0
CUDNN_TENSOR_NHWC = 1
CUDNN_ACTIVATION_RELU = 1
CUDNN_ACTIVATION_IDENTITY = 5
CUDNN_NOT_PROPAGATE_NAN = 0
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
_ELEMENTS = {
    "float32": CUDNN_DATA_FLOAT,
    "float64": CUDNN_DATA_DOUBLE,
    "float16": CUDNN_DATA_HALF,
    "bfloat16": CUDNN_DATA_BFLOAT16,
}


class Direction(StrEnum):
    """As it is spelt in the names of cuDNN's functions."""

    FORWARD = "Forward"  # (x, w) to y
    DATA = "BackwardData"  # (w, dy) to dx
    FILTER = "BackwardFilter"  # (x, dy) to dw


class Algorithm(NamedTuple):
    number: int
    math: int


# Algorithms that give the same bits on every run.
_REPEATABLE = {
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
        "cudnnSetActivationDescriptor": [pointer, c_int, c_int, c_double],
    }
    for kind in ("Tensor", "Filter", "Convolution", "Activation"):
        prototypes[f"cudnnCreate{kind}Descriptor"] = prototypes[f"cudnnDestroy{kind}Descriptor"] = [pointer]
    problem = [*described, *described, pointer]
    for direction in Direction:
        run = [pointer, pointer, *problem, c_int, *workspace, pointer, *described]
        find = [pointer, *problem, *described, c_int, pointer, pointer, *workspace]
        prototypes[f"cudnnConvolution{direction}"] = run
        prototypes[f"cudnnFindConvolution{direction}AlgorithmEx"] = find
        prototypes[f"cudnnGetConvolution{direction}WorkspaceSize"] = [*[pointer] * 5, c_int, pointer]
    # After the workspace: the residual's factor, the residual, the bias, the activation and the result.
    epilogue = [pointer, *described, *described, pointer, *described]
    prototypes["cudnnConvolutionBiasActivationForward"] = [pointer, pointer, *problem, c_int, *workspace, *epilogue]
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
    """One direction of one convolution. Its tensors are dense, and all row-major or all channels-last.

    They come in cuDNN's order: two operands, then the result. Each call names its own, of the same shapes and types.
    """

    def __init__(
        self,
        cudnn: Cudnn,
        direction: Direction,
        window: Window,
        groups: int,
        tensors: Sequence[Tensor],
        tf32: bool,
        winograd: bool = False,
        nhwc: bool = False,
    ) -> None:
        shapes, dtype = [tensor.shape for tensor in tensors], tensors[0].dtype
        if len(window.kernel) == 1:
            # cuDNN runs only two or three spatial axes.
            window = Window((1, *window.kernel), (1, *window.stride), (0, *window.pad), (1, *window.dilation))
            shapes = [(*shape[:2], 1, shape[2]) for shape in shapes]
        self._cudnn, self.direction, self._dtype, self._nhwc = cudnn, direction, dtype, nhwc
        self._scalar = np.ctypeslib.as_ctypes_type(computed_in(dtype))
        self._math = CUDNN_FMA_MATH if dtype == "float32" and not tf32 else CUDNN_DEFAULT_MATH
        self._math = CUDNN_TENSOR_OP_MATH if dtype in HALF_TYPES else self._math
        self._barred = [] if winograd else list(_TRANSFORMING[direction])
        if not winograd or max(window.kernel) > 3:
            self._barred.append(_NONFUSED_WINOGRAD[direction])
        self._settings = (direction.value, window, groups, dtype, nhwc, self._math, winograd)
        self.shapes = shapes
        self.descriptors = [
            self._describe_filter(shape) if position == _FILTER_POSITION[direction] else self._describe_tensor(shape)
            for position, shape in enumerate(shapes)
        ]
        self.geometry = self._describe_geometry(window, groups)

    @property
    def identity(self) -> str:
        """All that an algorithm's result depends on."""
        return repr((self._settings, self.shapes))

    @property
    def family(self) -> str:
        """The same for convolutions whose batches and images are within a factor of two, and rank algorithms alike."""
        filters = self.shapes[_FILTER_POSITION[self.direction]]
        batch, _, *size = self.shapes[2 if self.direction is Direction.DATA else 0]
        return repr((self._settings, filters, [(length - 1).bit_length() for length in (batch, *size)]))

    @property
    def repeatable(self) -> Algorithm:
        """It takes every type and layout. Going forward, it is also the only one that can add a bias with no ReLU."""
        return Algorithm(_REPEATABLE[self.direction], self._math)

    def workspace_size(self, algorithm: Algorithm) -> int | None:
        """None if the algorithm cannot run this convolution."""
        first, second, result = self.descriptors
        name, size = f"cudnnGetConvolution{self.direction}WorkspaceSize", c_size_t()
        self._use(algorithm.math)
        supported = self._cudnn.supports(name, first, second, self.geometry, result, algorithm.number, byref(size))
        return size.value if supported else None

    def rank_algorithms(self, tensors: Sequence[Tensor], workspace: int, workspace_size: int) -> list[Algorithm]:
        """Time them all, which overwrites the result. The fastest comes first."""
        trials, count = (AlgoPerf * _MAX_ALGORITHMS)(), c_int()
        name, result = f"cudnnFindConvolution{self.direction}AlgorithmEx", (self.descriptors[2], tensors[2].address)
        self._use(self._math)
        self._cudnn.supports(
            name, *self._operands(tensors), *result, len(trials), byref(count), trials, workspace, workspace_size
        )
        usable = [trial for trial in trials[: count.value] if not trial.status and trial.algo not in self._barred]
        if self._math == CUDNN_FMA_MATH:
            # A time on tensor cores says little about the time without them.
            usable.sort(key=lambda trial: trial.mathType in _TENSOR_CORE_MATH)
        return list(dict.fromkeys(Algorithm(trial.algo, self._permitted(trial.mathType)) for trial in usable))

    def run(self, algorithm: Algorithm, tensors: Sequence[Tensor], workspace: int, workspace_size: int) -> None:
        start = self._start_call(algorithm, tensors, workspace, workspace_size)
        result = (self.descriptors[2], tensors[2].address)
        self._cudnn.call(f"cudnnConvolution{self.direction}", *start, byref(self._scalar(0)), *result)

    def run_biased(
        self, relu: bool, algorithm: Algorithm, tensors: Sequence[Tensor], workspace: int, workspace_size: int
    ) -> None:
        """After the result come a bias and perhaps a residual."""
        result, bias, *residual = tensors[2:]
        self._cudnn.call(
            "cudnnConvolutionBiasActivationForward",
            *self._start_call(algorithm, tensors, workspace, workspace_size),
            # There must be a residual, so the result stands in for a missing one, with a factor of 0.
            *(byref(self._scalar(len(residual))), self.descriptors[2], (residual or [result])[0].address),
            *(self._bias, bias.address, self._activations[relu]),
            *(self.descriptors[2], result.address),
        )

    def _permitted(self, math: int) -> int:
        """The math type that a trial was timed with, unless it may round more than was asked for."""
        converts = math == CUDNN_TENSOR_OP_MATH_ALLOW_CONVERSION and self._dtype not in HALF_TYPES
        return self._math if converts or self._math == CUDNN_FMA_MATH else math

    def _use(self, math: int) -> None:
        self._cudnn.call("cudnnSetConvolutionMathType", self.geometry, math)

    def _operands(self, tensors: Sequence[Tensor]) -> tuple[Any, ...]:
        return self.descriptors[0], tensors[0].address, self.descriptors[1], tensors[1].address, self.geometry

    def _start_call(self, algorithm: Algorithm, tensors: Sequence[Tensor], *workspace: int) -> tuple[Any, ...]:
        self._use(algorithm.math)
        return self._cudnn.handle, byref(self._scalar(1)), *self._operands(tensors), algorithm.number, *workspace

    @functools.cached_property
    def _bias(self) -> c_void_p:
        _, channels, *size = self.shapes[2]
        return self._describe_tensor((1, channels, *[1] * len(size)))

    @functools.cached_property
    def _activations(self) -> list[c_void_p]:
        """The fused call takes no other rule for NaN."""
        modes = (CUDNN_ACTIVATION_IDENTITY, CUDNN_ACTIVATION_RELU)
        return [self._describe("Activation", mode, CUDNN_NOT_PROPAGATE_NAN, 0.0) for mode in modes]

    def _describe_tensor(self, shape: Shape) -> c_void_p:
        strides = Tensor.packed(0, shape, self._dtype, channels_last(len(shape)) if self._nhwc else None).strides
        return self._describe("Tensor", _ELEMENTS[self._dtype], len(shape), _ints(shape), _ints(strides))

    def _describe_filter(self, shape: Shape) -> c_void_p:
        layout = CUDNN_TENSOR_NHWC if self._nhwc else CUDNN_TENSOR_NCHW
        return self._describe("Filter", _ELEMENTS[self._dtype], layout, len(shape), _ints(shape))

    def _describe_geometry(self, window: Window, groups: int) -> c_void_p:
        per_axis = [_ints(window.pad), _ints(window.stride), _ints(window.dilation)]
        sums = _ELEMENTS[computed_in(self._dtype)]
        geometry = self._describe("Convolution", len(window.pad), *per_axis, CUDNN_CROSS_CORRELATION, sums)
        self._cudnn.call("cudnnSetConvolutionGroupCount", geometry, groups)
        return geometry

    def _describe(self, kind: str, *settings: Any) -> c_void_p:
        descriptor = self._cudnn.create(f"cudnnCreate{kind}Descriptor")
        weakref.finalize(self, self._cudnn.call, f"cudnnDestroy{kind}Descriptor", descriptor).atexit = False
        self._cudnn.call(f"cudnnSet{kind}{'' if kind == 'Activation' else 'Nd'}Descriptor", descriptor, *settings)
        return descriptor


def _ints(numbers: Sequence[int]) -> Any:
    return (c_int * len(numbers))(*numbers)
