"""The CPU as a device."""

import functools
import itertools
import platform
import time
from collections.abc import Callable, Sequence

from caffec.backends.base import Device, Executable, Locator, Memory, Peers
from caffec.backends.cpu.cores import usable_cores
from caffec.backends.cpu.exchange import Courier, mpi
from caffec.backends.cpu.memory import Slabs
from caffec.backends.cpu.native import host_target, native
from caffec.backends.cpu.native.launch import Binder, Launch
from caffec.backends.cpu.native.threads import Batch, Scratch
from caffec.backends.cpu.reference import python_step
from caffec.compiler.kernels import needs_kernel
from caffec.compiler.options import Options
from caffec.diagnostics import Diagnostic
from caffec.ir.graph import Graph, Node

_MOST_THREADS = 1024


class CpuDevice(Device):
    def __init__(self, options: Options) -> None:
        self.threads = usable_cores() if options.threads is None else options.threads
        if not 1 <= self.threads <= _MOST_THREADS:
            raise Diagnostic("bad-threads", f"cannot run on {self.threads} threads", help=f"use 1 to {_MOST_THREADS}")
        self.target = host_target(options.instruction_set)
        self._slabs = Slabs()
        self.scratch = Scratch(self.threads, self._slabs.allocate)

    def allocate(self, size: int) -> Memory:
        return self._slabs.allocate(size)

    def load(self, graph: Graph, locate: Locator) -> Executable:
        return _CpuExecutable(graph, locate, self)

    def connect(self, peers: Peers) -> None:
        self.courier = Courier(peers)

    def describe(self) -> dict[str, str]:
        return {
            "Name": f"{platform.machine()} CPU",
            "Vector instructions": ", ".join(self.target.features) or "none known",
            "Vector width": f"{self.target.vector_bytes * 8} bits",
            "Threads": str(self.threads),
        }


class _CpuExecutable(Executable):
    """Each stretch of native nodes is one call into generated code."""

    def __init__(self, graph: Graph, locate: Locator, device: CpuDevice) -> None:
        self._scratch = device.scratch
        self._binder = Binder(device.target, graph.dtype, device.threads, locate)
        self._nodes = [node for node in graph.nodes if needs_kernel(node)]
        self._launches: dict[Node, list[Launch]] = {}
        self._python_steps: dict[Node, Callable[[], None]] = {}
        for node in self._nodes:
            if node.engine == native.name:
                self._launches[node] = native.kernels.get(node.op.name).bind(node, self._binder)
            elif node.engine == mpi.name:
                self._python_steps[node] = mpi.kernels.get(node.op.name).bind(node, locate, device.courier)
            else:
                self._python_steps[node] = python_step(node, locate)
        self._steps = self._steps_of(self._nodes)

    def run(self) -> None:
        for step in self._steps:
            step()

    def run_timed(self) -> dict[Node, float]:
        seconds = {}
        for node, (step,) in self._steps_by_node.items():
            start = time.perf_counter()
            step()
            seconds[node] = time.perf_counter() - start
        return seconds

    @functools.cached_property
    def _steps_by_node(self) -> dict[Node, list[Callable[[], None]]]:
        return {node: self._steps_of([node]) for node in self._nodes}

    def _steps_of(self, nodes: Sequence[Node]) -> list[Callable[[], None]]:
        steps: list[Callable[[], None]] = []
        for is_native, stretch in itertools.groupby(nodes, key=lambda node: node in self._launches):
            if is_native:
                steps.append(Batch([launch for node in stretch for launch in self._launches[node]], self._scratch))
            else:
                steps += [self._python_steps[node] for node in stretch]
        return steps
