"""How a kernel is called, from both sides: binding a node to launches, and reading them in generated code.

Every kernel is `kernel(arguments, task, scratch)`. The first two point at 64-bit words: those of the launch,
and one row of its table of tasks. Tasks may run in any order on any thread, and no result depends on which.
A kernel that is launched for several rounds takes the number of the round as a fourth parameter.
"""

import functools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar, cast

import numpy as np
from numpy.typing import ArrayLike

from caffec.backends.cpu.native.codegen import jit
from caffec.backends.cpu.native.codegen.dot_products import DotProduct, dot_product_of
from caffec.backends.cpu.native.codegen.emitter import Emitter
from caffec.backends.cpu.native.codegen.values import Val
from caffec.backends.cpu.native.schedule import Buffer, Launch, Own, Schedule, address
from caffec.ir.graph import Value
from caffec.ir.layout import ALIGNMENT, round_up
from caffec.ir.target import LINE_BYTES, Target
from caffec.ir.types import ITEMSIZES, Array

# A field of a record of words: an int, or an array of them for a table of tasks, when binding; a Val in a kernel.
Word = Any
R = TypeVar("R", bound=tuple[Any, ...])
# A net is bound again for each new input size, and most of its loops are then cut as before.
REMEMBERED_CUTS = 512


class Binder:
    """Makes the launches of one schedule. The addresses that it gives are those of `schedule.address`."""

    def __init__(self, target: Target, dtype: str, threads: int, dot_product: DotProduct | None = None) -> None:
        self.target = target
        self.dtype = dtype
        self.threads = threads
        self.lanes = target.lanes(dtype)
        self.itemsize = ITEMSIZES[dtype]
        self.dot_product = dot_product or dot_product_of(target)
        self._buffers: dict[Buffer, int] = {buffer: number for number, buffer in enumerate(Own)}
        self._tables: list[tuple[int, Array]] = []
        self._table_bytes = 0
        self._words: list[int] = []
        self._zeros = 0
        self._alternatives: dict[tuple[Callable[..., None], tuple[Hashable, ...]], None] = {}
        self._shared: dict[Hashable, int] = {}
        self._rings: dict[Value, int] = {}

    def schedule(self, launches: Sequence[Launch], prerequisites: Sequence[int]) -> Schedule:
        tables = self._tables, self._table_bytes, self._words
        return Schedule(launches, prerequisites, list(self._buffers), *tables, self._zeros, self._alternatives)

    def address(self, value: Value) -> int:
        """The address of a value inside a region is 0, or for a ring, relative to a thread's scratch."""
        if not value.has_storage:
            return -self._ring_bytes(value)
        return self._start_of(value.storage) + value.layout.offset * ITEMSIZES[value.dtype]

    def buffer_lines(self, image: Value, lines: int) -> int:
        """Keep only so many lines of it, a power of two, in a ring before each thread's scratch. Gives their bytes."""
        self._rings[image] = lines
        return self._ring_bytes(image)

    def ring_lines(self, value: Value) -> int:
        """0 unless it is in a ring."""
        return self._rings.get(value, 0)

    def function(self, generator: Callable[..., None], *parameters: Hashable, arity: int = 3, dtype: str = "") -> int:
        return self._start_of(jit.Code(generator, parameters, self.target, dtype or self.dtype, arity))

    def foresee(self, add_code: Callable[..., None], *arguments: Hashable) -> None:
        """Another size may need the functions of `add_code(binder, *arguments)`, and is not to wait for LLVM."""
        self._alternatives[add_code, arguments] = None

    def table(self, numbers: ArrayLike, dtype: str = "int32") -> int:
        """Numbers that kernels only read."""
        array, start = np.asarray(numbers, dtype), self._table_bytes
        self._tables.append((start, array))
        self._table_bytes += round_up(array.nbytes, LINE_BYTES)
        return self._start_of(Own.TABLES) + start

    def words(self, words: ArrayLike) -> int:
        """A table that may hold addresses."""
        start = 8 * len(self._words)
        self._words += np.ravel(words).tolist()
        return self._start_of(Own.WORDS) + start

    def shared(self, key: Hashable, make: Callable[[], int]) -> int:
        if key not in self._shared:
            self._shared[key] = make()
        return self._shared[key]

    def offset_table(self, sizes: Sequence[int], strides: Sequence[int]) -> int:
        return self.shared((*sizes, *strides), lambda: self.table(offsets(sizes, strides)))

    def constants(self, numbers: Sequence[float]) -> int:
        def make() -> int:
            with np.errstate(over="ignore"):
                return self.table(numbers, self.dtype)

        return self.shared(repr(numbers), make)

    def zeros(self, elements: int) -> int:
        """A buffer of the launch's own."""
        start, self._zeros = self._zeros, self._zeros + round_up(elements * self.itemsize, ALIGNMENT)
        return self._start_of(Own.ZEROS) + start

    def shared_zeros(self, elements: int) -> int:
        """A buffer that nobody writes."""
        return self.shared(("zeros", elements), lambda: self.zeros(elements))

    def launch(self, function: int, arguments: Sequence[int], tasks: Array, scratch_elements: int = 0) -> Launch:
        return Launch(function, arguments, tasks, scratch_elements * self.itemsize)

    def _ring_bytes(self, value: Value) -> int:
        lines = self.ring_lines(value)
        return lines and round_up(lines * value.layout.strides[2] * ITEMSIZES[value.dtype], ALIGNMENT)

    def _start_of(self, buffer: Buffer) -> int:
        return address(self._buffers.setdefault(buffer, len(self._buffers)))


class Words:
    """Reads a launch's arguments or a task, in the order in which they were packed."""

    def __init__(self, k: Emitter, address: Val) -> None:
        self._k = k
        # Of the next word.
        self.address = address

    def next(self) -> Val:
        word = self._k.word(self.address)
        self.address += 8
        return word

    def take(self, count: int) -> list[Val]:
        return [self.next() for _ in range(count)]

    def record(self, record_type: type[R]) -> R:
        """A NamedTuple of words."""
        make: Any = record_type
        return cast(R, make._make(self.take(len(make._fields))))


def kernel_inputs(k: Emitter) -> tuple[Words, Words, Val]:
    arguments, task, scratch = k.parameters[:3]
    return Words(k, arguments), Words(k, task), scratch


def task_table(fields: Sequence[Word]) -> Array:
    """One row for each element of the fields, broadcast together, in row-major order."""
    table = np.empty((*np.broadcast(*fields).shape, len(fields)), np.int64)
    for column, field in enumerate(fields):
        table[..., column] = field
    return table.reshape(-1, len(fields))


def offsets(sizes: Sequence[int], strides: Sequence[int]) -> Array:
    """The offset of every index of a strided array, in row-major order."""
    # Axes that follow each other in memory are one.
    runs: list[tuple[int, int]] = []
    for size, stride in zip(sizes, strides, strict=True):
        if runs and runs[-1][1] == size * stride:
            runs[-1] = runs[-1][0] * size, stride
        elif size != 1:
            runs.append((size, stride))
    ramps = [np.arange(size, dtype=np.int32) * np.int32(stride) for size, stride in runs or [(1, 0)]]
    return functools.reduce(np.add.outer, ramps).ravel()


@functools.lru_cache(REMEMBERED_CUTS)
def pieces(total: int, count: int, unit: int = 1) -> tuple[Array, Array]:
    """The starts and sizes of at most `count` nearly equal pieces, which begin at multiples of `unit`."""
    units = math.ceil(total / unit)
    count = max(1, min(count, units))
    bounds = np.minimum(np.arange(count + 1) * units // count * unit, total)
    starts, sizes = bounds[:-1], bounds[1:] - bounds[:-1]
    starts.flags.writeable = sizes.flags.writeable = False
    return starts, sizes
