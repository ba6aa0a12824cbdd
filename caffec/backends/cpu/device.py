"""The CPU as a device."""

import time

from caffec.backends.base import Device, Executable, Locator, Memory
from caffec.backends.cpu.memory import HostMemory
from caffec.backends.cpu.reference import python_step
from caffec.compiler.kernels import KernelTable, needs_kernel
from caffec.compiler.options import Options
from caffec.ir.graph import Graph, Node


class CpuDevice(Device):
    def __init__(self, table: KernelTable, options: Options) -> None:
        self.table = table

    def allocate(self, size: int) -> Memory:
        return HostMemory(size)

    def load(self, graph: Graph, locate: Locator) -> Executable:
        return _CpuExecutable(graph, locate)

    def describe(self) -> dict[str, str]:
        return {}


class _CpuExecutable(Executable):
    def __init__(self, graph: Graph, locate: Locator) -> None:
        self.steps = {node: python_step(node, locate) for node in graph.nodes if needs_kernel(node)}

    def run(self) -> None:
        for step in self.steps.values():
            step()

    def run_timed(self) -> dict[Node, float]:
        seconds = {}
        for node, step in self.steps.items():
            start = time.perf_counter()
            step()
            seconds[node] = time.perf_counter() - start
        return seconds
