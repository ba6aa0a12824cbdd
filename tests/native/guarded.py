"""A CPU backend that gives every buffer a place of its own, between a pattern and a page that faults.

That is each storage, and each node's tables, zeros and scratch.
"""

import ctypes
import mmap
from unittest import mock

import numpy as np

from caffec.backends import Backend, Executable, backends
from caffec.backends.cpu.device import CpuDevice
from caffec.backends.cpu.memory import HostMemory
from caffec.backends.cpu.native import loader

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
        """`nodes` may be any stretch of their graph, as between two host calls."""
        graph = nodes[0].outputs[0].graph
        start = graph.nodes.index(nodes[0])
        earlier = _storages(graph.nodes[:start], graph.inputs.values())
        later = _storages(graph.nodes[start + len(nodes) :], graph.outputs.values())
        shared = {storage: locate(storage) for storage in _storages(nodes)}
        own = {storage: GuardedMemory(storage.size) for storage in shared if storage.variable is None}
        places = shared | {storage: (memory, 0) for storage, memory in own.items()}
        self._guarded = [memory for memory, _ in places.values() if isinstance(memory, GuardedMemory)]

        def pairs(storages):
            found = [(own[storage].bytes, *shared[storage]) for storage in storages & own.keys()]
            return [(mine, arena.bytes[offset : offset + mine.size]) for mine, arena, offset in found]

        inner = super().load(nodes, places.__getitem__)
        return _GuardedExecutable(inner, own.values(), pairs(earlier), pairs(later), self._guarded)

    def _link(self, nodes, locate):
        def allocate(size):
            self._guarded.append(GuardedMemory(size))
            return self._guarded[-1]

        def link(node):
            schedule = loader.make_schedule([node], self._target, self.threads)
            scratch = loader.Scratch(self.threads, allocate)
            with mock.patch.object(loader, "HostMemory", allocate):
                return loader.Linked(schedule, locate, scratch)

        calls = list(map(link, nodes))
        return lambda: [call() for call in calls]


def _storages(nodes, more=()):
    return {value.storage for value in [*more, *(each for node in nodes for each in [*node.inputs, *node.outputs])]}


class _GuardedExecutable(Executable):
    def __init__(self, inner, own, incoming, outgoing, guarded):
        self.inner, self.own, self.incoming, self.outgoing, self.guarded = inner, own, incoming, outgoing, guarded

    def run(self):
        for memory in self.own:
            memory.bytes[:] = _GUARD
        for own, shared in self.incoming:
            own[:] = shared
        self.inner.run()
        for own, shared in self.outgoing:
            shared[:] = own
        assert all(memory.before.min() == _GUARD for memory in self.guarded), "a kernel wrote before its buffer"

    def run_timed(self):
        raise NotImplementedError


backends.add("guarded", Backend(backends.get("cpu").kernels, GuardedDevice))
