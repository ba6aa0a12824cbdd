"""A CPU backend that gives every storage a buffer of its own, between a pattern and a page that faults."""

import ctypes
import mmap

import numpy as np

from caffec.backends import Backend, Executable, backends
from caffec.backends.cpu.device import CpuDevice
from caffec.backends.cpu.memory import HostMemory

_GUARD = 0xFF  # as floats these bytes are NaN, so reading them spoils the result too
_libc = ctypes.CDLL(None)


class GuardedMemory(HostMemory):
    def __init__(self, size):
        page = mmap.PAGESIZE
        usable = -(-size // page) * page + page
        block = np.frombuffer(mmap.mmap(-1, usable + page), np.uint8)
        assert _libc.mprotect(ctypes.c_void_p(block.ctypes.data + usable), ctypes.c_size_t(page), 0) == 0
        self.before, self.bytes = block[: usable - size], block[usable - size : usable]
        self.before[:], self.bytes[:] = _GUARD, 0
        self.size, self.address = size, block.ctypes.data + usable - size


class GuardedDevice(CpuDevice):
    def allocate(self, size):
        return GuardedMemory(size)

    def load(self, nodes, locate):
        graph = nodes[0].outputs[0].graph
        ports = {value.storage for value in [*graph.inputs.values(), *graph.outputs.values()]}
        storages = {value.storage for node in graph.nodes for value in [*node.inputs, *node.outputs]}
        own = {storage: GuardedMemory(storage.size) for storage in storages | ports if storage.variable is None}
        places = {storage: (own[storage], 0) if storage in own else locate(storage) for storage in storages | ports}
        return _GuardedExecutable(super().load(nodes, places.__getitem__), graph, own, places, locate)


class _GuardedExecutable(Executable):
    def __init__(self, inner, graph, own, places, locate):
        self.inner, self.graph, self.own, self.places, self.locate = inner, graph, own, places, locate

    def run(self):
        for memory in self.own.values():
            memory.bytes[:] = _GUARD
        for own, shared in self._pairs(self.graph.inputs):
            own[:] = shared
        self.inner.run()
        for own, shared in self._pairs(self.graph.outputs):
            shared[:] = own
        assert all((memory.before == _GUARD).all() for memory, _ in self.places.values())

    def run_timed(self):
        raise NotImplementedError

    def _pairs(self, ports):
        for storage in {value.storage for value in ports.values()} & self.own.keys():
            arena, offset = self.locate(storage)
            yield self.own[storage].bytes, arena.bytes[offset : offset + storage.size]


backends.add("guarded", Backend(backends.get("cpu").kernels, GuardedDevice))
