"""The CPU as a device."""

from __future__ import annotations

import functools
import itertools
import platform
import time
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from caffec.backends.base import Device, Executable, Locator, Memory, Peers
from caffec.backends.cpu.cores import usable_cores
from caffec.backends.cpu.exchange import Courier, mpi
from caffec.backends.cpu.memory import Slabs
from caffec.backends.cpu.reference import python_step, reference
from caffec.diagnostics import Diagnostic
from caffec.ir.graph import Graph, Node
from caffec.ir.kernels import needs_kernel
from caffec.ir.options import Options

if TYPE_CHECKING:
    from caffec.backends.cpu.native.runner import Runner

_MOST_THREADS = 1024

Step = Callable[[], None]


class CpuDevice(Device):
    def __init__(self, options: Options) -> None:
        self.threads = usable_cores() if options.threads is None else options.threads
        if not 1 <= self.threads <= _MOST_THREADS:
            raise Diagnostic("bad-threads", f"cannot run on {self.threads} threads", help=f"use 1 to {_MOST_THREADS}")
        self._instruction_set = options.instruction_set
        self._slabs = Slabs()

    def allocate(self, size: int) -> Memory:
        return self._slabs.allocate(size)

    def load(self, graph: Graph, locate: Locator) -> Executable:
        nodes = [node for node in graph.nodes if needs_kernel(node)]
        # Found now, so that the executable does not keep alive whoever `locate` belongs to.
        places = {value.storage: locate(value.storage) for node in nodes for value in [*node.inputs, *node.outputs]}
        return _CpuExecutable(nodes, functools.partial(self._steps, places.__getitem__))

    def connect(self, peers: Peers) -> None:
        self._courier = Courier(peers)

    def describe(self) -> dict[str, str]:
        target = self._native.target
        return {
            "Name": f"{platform.machine()} CPU",
            "Vector instructions": ", ".join(target.features) or "none known",
            "Vector width": f"{target.vector_bytes * 8} bits",
            "Threads": str(self.threads),
        }

    @functools.cached_property
    def _native(self) -> Runner:
        # Imported on first use, so that -O0 runs without LLVM.
        from caffec.backends.cpu.native.runner import Runner

        return Runner(self._instruction_set, self.threads, self._slabs.allocate)

    def _steps(self, locate: Locator, nodes: Sequence[Node]) -> list[Step]:
        """Each stretch of native nodes is one step."""
        steps: list[Step] = []
        for engine, stretch in itertools.groupby(nodes, key=lambda node: node.engine):
            if engine == reference.name:
                steps += [python_step(node, locate) for node in stretch]
            elif engine == mpi.name:
                steps += [mpi.kernels.get(node.op.name).bind(node, locate, self._courier) for node in stretch]
            else:
                steps.append(self._native.step(list(stretch), locate))
        return steps


class _CpuExecutable(Executable):
    def __init__(self, nodes: Sequence[Node], make_steps: Callable[[Sequence[Node]], list[Step]]) -> None:
        self._nodes = nodes
        self._make_steps = make_steps
        self._steps = make_steps(nodes)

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
    def _steps_by_node(self) -> dict[Node, list[Step]]:
        return {node: self._make_steps([node]) for node in self._nodes}
