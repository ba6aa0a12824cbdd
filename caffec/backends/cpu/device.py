"""The CPU as a device."""

from __future__ import annotations

import functools
import itertools
import platform
import time
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, cast

from caffec.backends.base import Device, Executable, Locator, Memory, Peers
from caffec.backends.cpu.cores import check_threads, default_threads
from caffec.backends.cpu.exchange import Courier, mpi
from caffec.backends.cpu.memory import HostMemory, Slabs
from caffec.backends.cpu.reference import python_call, reference
from caffec.ir.graph import Node, Storage
from caffec.ir.kernels import kernel_nodes
from caffec.ir.layout import ALIGNMENT
from caffec.ir.options import Options
from caffec.ir.target import Target
from caffec.ir.types import Array

if TYPE_CHECKING:
    from caffec.backends.cpu.native.loader import Linked, Scratch

# Up to so many bytes, copying costs less than making an array for each copy.
_MAX_JOINED = 256 << 10
# And below so many, less than pointing the kernels elsewhere.
_MIN_REDIRECTED = 64 << 10

Call = Callable[[], None]


class CpuDevice(Device):
    def __init__(self, options: Options) -> None:
        self.threads = default_threads() if options.threads is None else options.threads
        check_threads(self.threads)
        self.options = options
        self._slabs = Slabs()

    def allocate(self, size: int) -> Memory:
        return self._slabs.allocate(size)

    def borrow(self, array: Array) -> Memory | None:
        is_aligned = array.ctypes.data % ALIGNMENT == 0
        return HostMemory(array.nbytes, array.reshape(-1).view("uint8")) if is_aligned else None

    def joiner(self, memories: Sequence[Memory]) -> Callable[[], bytes] | None:
        blocks = [memory.bytes.data for memory in memories if isinstance(memory, HostMemory)]
        is_small = len(blocks) == len(memories) and sum(map(len, blocks)) <= _MAX_JOINED
        return functools.partial(b"".join, blocks) if is_small else None

    def load(self, nodes: Sequence[Node], locate: Locator) -> Executable:
        nodes = kernel_nodes(nodes)
        # Found now, so that the executable does not keep alive whoever `locate` belongs to.
        places = {value.storage: locate(value.storage) for node in nodes for value in [*node.inputs, *node.outputs]}
        return _CpuExecutable(nodes, functools.partial(self._calls, places.__getitem__))

    def connect(self, peers: Peers) -> None:
        self._courier = Courier(peers)

    @property
    def sums_started(self) -> int:
        return self._courier.started

    def finish_sums(self, vectors: Iterable[Array]) -> None:
        self._courier.finish(vectors)

    def describe(self) -> dict[str, str]:
        from caffec.backends.cpu.native import host_target

        target = host_target(self.options.instruction_set)
        return {
            "Name": f"{platform.machine()} CPU",
            "Target": target.name,
            "Vector instructions": ", ".join(target.features) or "none known",
            "Vector width": f"{target.vector_bytes * 8} bits",
            "Threads": str(self.threads),
        }

    # The native engine is imported on first use, so that -O0 runs without LLVM.

    @functools.cached_property
    def _target(self) -> Target:
        from caffec.backends.cpu.native import stand_in_for, target_for

        return stand_in_for(target_for(self.options))

    @functools.cached_property
    def _scratch(self) -> Scratch:
        from caffec.backends.cpu.native.loader import Scratch

        return Scratch(self.threads, self._slabs.allocate)

    def _link(self, nodes: Sequence[Node], locate: Locator) -> Call:
        from caffec.backends.cpu.native import target_for
        from caffec.backends.cpu.native.loader import Linked, load_alternatives, make_schedule
        from caffec.backends.cpu.native.self_check import checked_dot_product

        dot_product = checked_dot_product(target_for(self.options)) if self.options.precision == "int8" else None
        schedule = make_schedule(nodes, self._target, self.threads, dot_product)
        load_alternatives(schedule, self._target, self.options.dtype)
        return Linked(schedule, locate, self._scratch)

    def _calls(self, locate: Locator, nodes: Sequence[Node]) -> list[Call]:
        """Each stretch of native nodes is one call."""
        calls: list[Call] = []
        for engine, stretch in itertools.groupby(nodes, key=lambda node: node.engine):
            if engine == reference.name:
                calls += [python_call(node, locate) for node in stretch]
            elif engine == mpi.name:
                calls += [mpi.kernels.get(node.op.name).bind(node, locate, self._courier) for node in stretch]
            else:
                calls.append(self._link(list(stretch), locate))
        return calls


class _CpuExecutable(Executable):
    def __init__(self, nodes: Sequence[Node], make_calls: Callable[[Sequence[Node]], list[Call]]) -> None:
        self._nodes = nodes
        self._make_calls = make_calls
        self._calls = make_calls(nodes)
        self.nbytes = sum(getattr(call, "nbytes", 0) for call in self._calls)
        # The reference engine's calls hold arrays, which cannot be pointed elsewhere.
        self._linked = [call for call in self._calls if hasattr(call, "move")]
        self._redirected: dict[Storage, int] = {}

    def can_redirect(self, storage: Storage) -> bool:
        return storage.size >= _MIN_REDIRECTED and len(self._linked) == len(self._calls)

    def redirect(self, storage: Storage, array: Array) -> None:
        start = array.ctypes.data
        if self._redirected.get(storage) != start:
            # Forgotten first, in case a signal comes between two of the moves.
            self._redirected.pop(storage, None)
            for call in self._linked:
                call.move(storage, start)
            self._redirected[storage] = start

    def run(self) -> None:
        for call in self._calls:
            call()

    def run_timed(self) -> dict[Node, float]:
        seconds = {}
        for node, (call,) in self._calls_by_node.items():
            for storage, address in self._redirected.items():
                cast("Linked", call).move(storage, address)
            start = time.perf_counter()
            call()
            seconds[node] = time.perf_counter() - start
        return seconds

    @functools.cached_property
    def _calls_by_node(self) -> dict[Node, list[Call]]:
        return {node: self._make_calls([node]) for node in self._nodes}
