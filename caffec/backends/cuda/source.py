"""Writing a kernel in CUDA C. One call declares a parameter and gives its argument, so the two cannot disagree."""

import hashlib
import math
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from caffec.backends.cuda.tensor import Tensor
from caffec.diagnostics import Diagnostic
from caffec.ir.net import MAX_ELEMENTS
from caffec.ir.types import Shape, computed_in

BLOCK = 256
# What one instruction can load or store.
VECTOR_BYTES = 16

# NVRTC has no standard headers, so kernels use only this and what is built in.
_PRELUDE = Path(__file__).with_name("prelude.cuh").read_text()

C_TYPES = {
    "float32": "float",
    "float64": "double",
    "bfloat16": "BFloat16",
    "float16": "Float16",
    "int8": "signed char",
    "uint8": "unsigned char",
    "int32": "int",
    "int64": "long long",
    "uint32": "unsigned",
}


class Launch(NamedTuple):
    # It ends in a digest of the text.
    name: str
    text: str
    grid: tuple[int, ...]
    block: int
    # NumPy scalars, which CuPy passes at their own width.
    arguments: tuple[Any, ...]
    # The parts of the text: each parameter's type and name, and the lines between the braces.
    parameters: tuple[tuple[str, str], ...]
    body: tuple[str, ...]
    # If they are known, it may change places with launches that use other memory.
    reads: tuple[Tensor, ...] = ()
    writes: tuple[Tensor, ...] = ()

    def accessing(self, reads: Iterable[Tensor], writes: Iterable[Tensor]) -> "Launch":
        return self._replace(reads=tuple(reads), writes=tuple(writes))


def module_text(kernels: Iterable[str]) -> str:
    return "\n".join([_PRELUDE, *kernels])


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


class Source:
    """The text of one kernel, which computes in the type `T`. Sizes, strides and constants are all arguments."""

    def __init__(self, label: str, dtype: str) -> None:
        self.label = label
        self.dtype = computed_in(dtype)
        self._parameters: dict[str, tuple[str, Any]] = {}
        self._lines = [f"  typedef {C_TYPES[self.dtype]} T;"]
        self._depth = 1
        self._threads = 0

    def integer(self, name: str, value: int) -> str:
        if value > MAX_ELEMENTS:
            message = f"an op of this net spans {value} elements, and a GPU kernel at most {MAX_ELEMENTS}"
            raise Diagnostic("blob-too-large", message, help="use a smaller batch")
        return self._parameter("int", name, np.int32(value))

    def unsigned(self, name: str, value: int) -> str:
        return self._parameter("unsigned", name, np.uint32(value))

    def real(self, name: str, value: float) -> str:
        with np.errstate(over="ignore"):
            return self._parameter(C_TYPES[self.dtype], name, np.dtype(self.dtype).type(value))

    def pointer(self, name: str, tensor: Tensor) -> str:
        return self._parameter(C_TYPES[tensor.dtype] + "*", name, np.uint64(tensor.address))

    def element(self, name: str, tensor: Tensor, coordinates: Sequence[str | None]) -> str:
        """The element of a tensor at some coordinates, of which None is 0."""
        terms = [
            f"{coordinate} * {self.integer(f'{name}_stride{axis}', stride)}"
            for axis, (coordinate, stride) in enumerate(zip(coordinates, tensor.strides, strict=True))
            if coordinate
        ]
        return f"{self.pointer(name, tensor)}[{' + '.join(terms) or 0}]"

    def quotient(self, dividend: str, name: str, divisor: int) -> str:
        """Division of a number that is not negative, by a multiplication and a shift. The divisor is `name`."""
        divisor = max(divisor, 1)
        self.integer(name, divisor)
        shift = (divisor - 1).bit_length()
        magic = 2**32 * (2**shift - divisor) // divisor + 1
        return f"divide({dividend}, {self.unsigned(name + '_magic', magic)}, {self.integer(name + '_shift', shift)})"

    def unravel(self, index: str, stem: str, shape: Shape) -> list[str]:
        """Declare the coordinates of a row-major index."""
        names = [f"{stem}{axis}" for axis in range(len(shape))]
        for name, size in zip(names[:0:-1], shape[:0:-1], strict=True):
            self.emit(f"const int {name}_rest = {self.quotient(index, name + '_size', size)};")
            self.emit(f"const int {name} = {index} - {name}_rest * {name}_size;")
            index = f"{name}_rest"
        if names:
            self.emit(f"const int {names[0]} = {index};")
        return names

    def thread_per_position(self, shape: Shape) -> list[str]:
        """Give each position of `shape` a thread, whose row-major place is `index`, and name its coordinates."""
        self._threads = math.prod(shape)
        self.emit("const unsigned index = blockIdx.x * blockDim.x + threadIdx.x;")
        self.emit(f"if (index >= (unsigned){self.integer('threads', self._threads)}) return;")
        return self.unravel("index", "i", shape)

    def thread_per_element(self, tensor: Tensor) -> list[str]:
        """`thread_per_position`, with neighbouring threads at neighbouring addresses whatever the order of the axes."""
        order = sorted(range(len(tensor.shape)), key=lambda axis: -tensor.strides[axis])
        names = self.thread_per_position(tensor.with_axes(order).shape)
        return [names[order.index(axis)] for axis in range(len(order))]

    def emit(self, *lines: str) -> None:
        for line in lines:
            self._depth -= line.startswith("}")
            self._lines.append("  " * self._depth + line)
            self._depth += line.endswith("{")

    def close(self, blocks: int = 1) -> None:
        self.emit(*["}"] * blocks)

    def launch(self, grid: tuple[int, ...] | None = None, block: int = BLOCK) -> Launch:
        """Without a grid, one that covers `thread_per_position`."""
        parameters = tuple((c_type, name) for name, (c_type, _) in self._parameters.items())
        definition = "\n".join([f"({', '.join(map(' '.join, parameters))}) {{", *self._lines, "}\n"])
        name = f"{self.label}_{hashlib.sha256(definition.encode()).hexdigest()[:16]}"
        # The bound keeps a long formula within the registers that a whole block may have.
        text = f'extern "C" __global__ void __launch_bounds__({BLOCK}) {name}{definition}'
        arguments = tuple(argument for _, argument in self._parameters.values())
        grid = grid or (ceil_div(self._threads, block),)
        return Launch(name, text, grid, block, arguments, parameters, tuple(self._lines))

    def _parameter(self, c_type: str, name: str, argument: Any) -> str:
        self._parameters[name] = (c_type, argument)
        return name
