"""Where everything lies in an object file, and in the one block of memory that each instance of its net gets.

Addresses are those of `schedule.address`. The buffers are the instance, the file's constant data, and each function.
"""

from collections.abc import Callable, Hashable, Mapping
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from caffec.backends.cpu.native import scheduler
from caffec.backends.cpu.native.codegen.jit import Code
from caffec.backends.cpu.native.schedule import Own, Schedule, address, references, relocate
from caffec.ir.graph import Storage
from caffec.ir.layout import ALIGNMENT, round_up
from caffec.ir.target import Target
from caffec.ir.types import Array

INSTANCE, DATA = address(0), address(1)
FIRST_FUNCTION = 2


class Copy(NamedTuple):
    destination: int
    source: int
    nbytes: int


class Relocation(NamedTuple):
    """Words for the instance. Tables of tasks repeat a few, so each is stored as its place among the distinct ones."""

    destination: int
    distinct: int
    places: int
    place_bytes: int
    length: int


class Image:
    def __init__(self, target: Target, max_threads: int) -> None:
        self.target = target
        self.max_threads = max_threads
        self.functions: dict[Code, int] = {}
        # Each array with the byte at which it starts.
        self.data: list[tuple[int, Array]] = []
        self.data_bytes = 0
        # The instance is zeros but for these.
        self.copies: list[Copy] = []
        self.relocations: list[Relocation] = []
        self.instance_bytes = 0
        # Each thread's scratch memory follows the instance. Jobs find it through two words here.
        self.scratch_bytes = 0
        self.scratch_record = self.reserve(16)
        self._tables: dict[bytes, int] = {}

    def store(self, array: Array) -> int:
        start, self.data_bytes = self.data_bytes, self.data_bytes + round_up(array.nbytes, ALIGNMENT)
        self.data.append((start, array))
        return DATA + start

    def reserve(self, nbytes: int) -> int:
        start, self.instance_bytes = self.instance_bytes, self.instance_bytes + round_up(nbytes, ALIGNMENT)
        return INSTANCE + start

    def variable(self, initial: Array) -> int:
        start = self.reserve(initial.nbytes)
        if initial.reshape(-1).view(np.uint8).any():
            self.copies.append(Copy(start, self.store(initial), initial.nbytes))
        return start

    def set_words(self, start: int, words: ArrayLike) -> None:
        distinct, places = np.unique(np.asarray(words, np.int64).ravel(), return_inverse=True)
        places = places.astype(
            np.uint8 if len(distinct) <= 2**8 else np.uint16 if len(distinct) <= 2**16 else np.uint32
        )
        self.relocations.append(
            Relocation(start, self.store(distinct), self.store(places), places.itemsize, len(places))
        )

    def words(self, words: ArrayLike) -> int:
        start = self.reserve(8 * np.size(words))
        self.set_words(start, words)
        return start

    def function(self, generator: Callable[..., None], *parameters: Hashable, arity: int = 3) -> int:
        return self._address_of(Code(generator, parameters, self.target, "float32", arity))

    def link(
        self, schedule: Schedule, locate: Callable[[Storage], int], threads: int, inputs: Mapping[int, Storage] = {}
    ) -> tuple[int, Array]:
        """The address of a job for at most so many threads, and its `Cut.references` to the inputs."""
        words, calls = scheduler.job_words(schedule)
        tables = bytearray(schedule.table_bytes)
        schedule.write_tables(memoryview(tables))
        # They seldom depend on the number of threads.
        if (key := bytes(tables)) not in self._tables:
            self._tables[key] = self.store(np.frombuffer(key, np.uint8))
        base = self.reserve(words.nbytes)
        own = {Own.WORDS: base, Own.TABLES: self._tables[key], Own.ZEROS: self.reserve(schedule.zero_bytes)}
        starts = [
            locate(x) if isinstance(x, Storage) else own[x] if isinstance(x, Own) else self._address_of(x)
            for x in schedule.buffers
        ]
        self.set_words(base, relocate(words, starts))
        needed = max(launch.scratch_bytes for launch in schedule.launches)
        self.scratch_bytes = max(self.scratch_bytes, round_up(needed, ALIGNMENT))
        count = len(schedule.launches)
        counters = self.reserve(scheduler.counter_bytes(count, threads))
        rows = [
            (base + 8 * place, number, offset)
            for number, storage in inputs.items()
            if storage in schedule.buffers
            for place, offset in zip(*references(words, schedule.buffers.index(storage)), strict=True)
        ]
        return self.words(scheduler.Job(base + calls, count, 0, counters, self.scratch_record)), np.array(rows)

    def _address_of(self, code: Code) -> int:
        return self.functions.setdefault(code, address(FIRST_FUNCTION + len(self.functions)))
