"""Links schedules into this process, and runs them."""

import functools
from collections.abc import Callable, Hashable, Sequence

import numpy as np

from caffec.backends.base import Locator
from caffec.backends.cpu.memory import HostMemory, place_of
from caffec.backends.cpu.native import scheduler
from caffec.backends.cpu.native.codegen import jit
from caffec.backends.cpu.native.codegen.dot_products import DotProduct
from caffec.backends.cpu.native.dependences import last_dependence
from caffec.backends.cpu.native.engine import native
from caffec.backends.cpu.native.launch import Binder
from caffec.backends.cpu.native.schedule import Launch, Own, Schedule, references, relocate
from caffec.backends.cpu.native.threads import run_job, useful_threads
from caffec.ir.graph import Node, Storage
from caffec.ir.layout import ALIGNMENT, round_up
from caffec.ir.target import Target
from caffec.ir.types import Array


def make_schedule(nodes: Sequence[Node], target: Target, threads: int, dot: DotProduct | None = None) -> Schedule:
    binder = Binder(target, nodes[0].outputs[0].graph.dtype, threads, dot)
    kernels = native.kernels.loaded()
    launches: list[Launch] = []
    prerequisites: list[int] = []
    # How many launches the first so many nodes have.
    counts = [0]
    for position, node in enumerate(nodes):
        launches += kernels[node.pattern].bind(node, binder)
        prerequisites += [counts[last_dependence(nodes, position) + 1], *range(counts[-1] + 1, len(launches))]
        counts.append(len(launches))
    return binder.schedule(launches, prerequisites)


def load_alternatives(schedule: Schedule, target: Target, dtype: str) -> None:
    for add_code, arguments in schedule.alternatives:
        _load_code(add_code, arguments, target, dtype)


@functools.cache
def _load_code(add_code: Callable[..., None], arguments: tuple[Hashable, ...], target: Target, dtype: str) -> None:
    binder = Binder(target, dtype, 1)
    add_code(binder, *arguments)
    for buffer in binder.schedule([], []).buffers:
        if isinstance(buffer, jit.Code):
            jit.address_of(buffer)


class Scratch:
    """Working memory for each thread of one device. Launches keep nothing in it between tasks."""

    def __init__(self, threads: int, allocate: Callable[[int], HostMemory]) -> None:
        self.threads = threads
        self._allocate = allocate
        self._memory = HostMemory(0)
        # Where it starts and each thread's bytes. Jobs point here, so that it can grow after they are linked.
        self._words = HostMemory(16)
        self.address = self._words.address
        self._bytes_each = 0

    def reserve(self, size: int) -> None:
        if size > self._bytes_each:
            size = round_up(size, ALIGNMENT)
            memory = self._allocate(size * self.threads)
            self._words.write(0, np.array([memory.address, size], np.int64))
            self._memory, self._bytes_each = memory, size


class Linked:
    """A schedule that runs in a single call."""

    def __init__(self, schedule: Schedule, locate: Locator, scratch: Scratch) -> None:
        launches, threads = schedule.launches, scratch.threads
        scratch.reserve(max(launch.scratch_bytes for launch in launches))
        words, calls = scheduler.job_words(schedule)
        sizes = {Own.WORDS: words.nbytes, Own.TABLES: schedule.table_bytes, Own.ZEROS: schedule.zero_bytes}
        own = {buffer: HostMemory(size) for buffer, size in sizes.items()}
        # Generated code holds only their addresses.
        self._kept: list[object] = [scratch, own]
        starts = []
        for buffer in schedule.buffers:
            if isinstance(buffer, Storage):
                memory, offset = place_of(buffer, locate)
                self._kept.append(memory)
                starts.append(memory.address + offset)
            else:
                starts.append(own[buffer].address if isinstance(buffer, Own) else jit.address_of(buffer))
        schedule.write_tables(own[Own.TABLES].bytes.data)
        self._words = own[Own.WORDS].bytes.view(np.int64)
        self._words[...] = relocate(words, starts)
        self._buffers, self._unrelocated = schedule.buffers, words
        # For each storage that has been moved, the words that point into it, with their offsets.
        self._moved: dict[Storage, tuple[Array, Array]] = {}
        self._counters = HostMemory(scheduler.counter_bytes(len(launches), threads))
        job = scheduler.Job(
            own[Own.WORDS].address + calls, len(launches), threads, self._counters.address, scratch.address
        )
        self._job = np.array(job, np.int64)
        self._address: int = self._job.ctypes.data
        self._threads = useful_threads(schedule, threads)
        self.nbytes: int = sum(sizes.values()) + words.nbytes + self._counters.size

    def move(self, storage: Storage, start: int) -> None:
        """Find a storage at this address from now on."""
        if storage not in self._moved:
            if storage not in self._buffers:
                return
            self._moved[storage] = references(self._unrelocated, self._buffers.index(storage))
        places, offsets = self._moved[storage]
        self._words[places] = offsets + start

    def __call__(self) -> None:
        run_job(self._address, self._threads)
