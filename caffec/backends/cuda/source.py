"""Writing a kernel in CUDA C. One call declares a parameter and gives its argument, so the two cannot disagree."""

import hashlib
import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from caffec.backends.cuda.tensor import Tensor
from caffec.diagnostics import Diagnostic
from caffec.ir.net import MAX_ELEMENTS
from caffec.ir.types import Shape

BLOCK = 256
# What one instruction can load or store.
VECTOR_BYTES = 16

# NVRTC has no standard headers, so kernels use only this and what is built in.
_PRELUDE = """\
// n / d for n < 2^31, given the magic number and shift of d.
__device__ inline int divide(unsigned n, unsigned magic, int shift) { return (__umulhi(n, magic) + n) >> shift; }

template <class T> struct Sum { static __device__ T fold(T a, T b) { return a + b; } };
template <class T> struct Max { static __device__ T fold(T a, T b) { return a < b || b != b ? b : a; } };

// Gives member 0 of each team the fold of its members' totals. Every thread of the block must call it.
template <class Fold, class T> __device__ inline T fold_team(T* totals, T total, int member, int members, int shift) {
  for (int half = members / 2; half > 0; half /= 2) {
    // Those who write here are not those whose totals the last round may still be reading.
    if (member >= half && member < 2 * half) totals[threadIdx.x] = total;
    __syncthreads();
    if (member < half) total = Fold::fold(total, totals[threadIdx.x + (half << shift)]);
  }
  __syncthreads();
  return total;
}

// An element and its index. The fold keeps the larger, which a NaN is, or of equals the higher index.
template <class T> struct Ranked { T value; int index; };
struct Larger {
  template <class T> static __device__ Ranked<T> fold(Ranked<T> a, Ranked<T> b) {
    const bool equal = a.value == b.value || (a.value != a.value && b.value != b.value);
    return (equal ? b.index > a.index : b.value > a.value || b.value != b.value) ? b : a;
  }
};

template <class To, class From> __device__ inline To bit_cast(From x) {
  union { From from; To to; } both = {x};
  return both.to;
}

template <class T> __device__ inline void load(T (&to)[1], const T* from) { to[0] = *from; }
template <class T> __device__ inline void store(T* to, const T (&from)[1]) { *to = from[0]; }
__device__ inline void load(float (&to)[4], const float* from) {
  const float4 v = *(const float4*)from;
  to[0] = v.x, to[1] = v.y, to[2] = v.z, to[3] = v.w;
}
__device__ inline void store(float* to, const float (&from)[4]) {
  *(float4*)to = make_float4(from[0], from[1], from[2], from[3]);
}
__device__ inline void load(double (&to)[2], const double* from) {
  const double2 v = *(const double2*)from;
  to[0] = v.x, to[1] = v.y;
}
__device__ inline void store(double* to, const double (&from)[2]) { *(double2*)to = make_double2(from[0], from[1]); }
"""

# The 16-bit floats are held as their bits.
C_TYPES = {
    "float32": "float",
    "float64": "double",
    "bfloat16": "unsigned short",
    "float16": "unsigned short",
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


def module_text(kernels: Iterable[str]) -> str:
    return "\n".join([_PRELUDE, *kernels])


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


class Source:
    """The text of one kernel, in which `T` is the element type. Sizes, strides and constants are all arguments."""

    def __init__(self, label: str, dtype: str) -> None:
        self.label = label
        self.dtype = dtype
        self._parameters: dict[str, tuple[str, Any]] = {}
        self._lines = [f"  typedef {C_TYPES[dtype]} T;"]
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

    def emit(self, *lines: str) -> None:
        for line in lines:
            self._depth -= line.startswith("}")
            self._lines.append("  " * self._depth + line)
            self._depth += line.endswith("{")

    def close(self, blocks: int = 1) -> None:
        self.emit(*["}"] * blocks)

    def launch(self, grid: tuple[int, ...] | None = None, block: int = BLOCK) -> Launch:
        """Without a grid, one that covers `thread_per_position`."""
        parameters = ", ".join(f"{c_type} {name}" for name, (c_type, _) in self._parameters.items())
        definition = "\n".join([f"({parameters}) {{", *self._lines, "}\n"])
        name = f"{self.label}_{hashlib.sha256(definition.encode()).hexdigest()[:16]}"
        # The bound keeps a long formula within the registers that a whole block may have.
        text = f'extern "C" __global__ void __launch_bounds__({BLOCK}) {name}{definition}'
        arguments = tuple(argument for _, argument in self._parameters.values())
        return Launch(name, text, grid or (ceil_div(self._threads, block),), block, arguments)

    def _parameter(self, c_type: str, name: str, argument: Any) -> str:
        self._parameters[name] = (c_type, argument)
        return name
