"""The native engine's side of a CPU device."""

from collections.abc import Callable, Sequence

from caffec.backends.base import Locator
from caffec.backends.cpu.memory import HostMemory
from caffec.backends.cpu.native.engine import native
from caffec.backends.cpu.native.launch import Binder
from caffec.backends.cpu.native.target import host_target
from caffec.backends.cpu.native.threads import Batch, Scratch
from caffec.ir.graph import Node


class Runner:
    def __init__(self, instruction_set: str | None, threads: int, allocate: Callable[[int], HostMemory]) -> None:
        self.target = host_target(instruction_set)
        self._scratch = Scratch(threads, allocate)

    def step(self, nodes: Sequence[Node], locate: Locator) -> Callable[[], None]:
        """Runs the nodes in order, in one call into generated code."""
        binder = Binder(self.target, nodes[0].outputs[0].dtype, self._scratch.threads, locate)
        launches = [launch for node in nodes for launch in native.kernels.get(node.op.name).bind(node, binder)]
        return Batch(launches, binder, self._scratch)
