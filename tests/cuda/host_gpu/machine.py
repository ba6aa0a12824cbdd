"""The state of the pretended GPU: its memory, and streams that do nothing until somebody waits for them."""

import bisect
import ctypes
import itertools
from collections import deque
from typing import NamedTuple

import numpy as np

_GUARD = 256
# As a float of either width, a NaN.
_POISON = 0xFF
# Workspaces are large, and filling them would take most of the time.
_MAX_POISONED = 2 << 20

OUT_OF_MEMORY, INVALID_DEVICE, CAPTURE_UNSUPPORTED, CAPTURE_INVALIDATED = 2, 101, 900, 901


class CUDARuntimeError(RuntimeError):
    def __init__(self, status):
        super().__init__(f"CUDA status {status}")
        self.status = status


class Block:
    """Poisoned bytes between two guards."""

    def __init__(self, size):
        self.bytes = np.empty(size + 3 * _GUARD, np.uint8)
        self.bytes[:_MAX_POISONED] = self.bytes[-2 * _GUARD :] = _POISON
        self.size = size
        self.address = (self.bytes.ctypes.data + 2 * _GUARD) // _GUARD * _GUARD

    def check_guards(self):
        guards = ctypes.string_at(self.address - _GUARD, _GUARD) + ctypes.string_at(self.address + self.size, _GUARD)
        assert guards == bytes([_POISON]) * len(guards), "a kernel wrote outside its buffer"


class Work(NamedTuple):
    label: str
    run: object
    # The device memory that it uses, as (address, size).
    spans: tuple = ()


class Machine:
    def __init__(self):
        self.capacity = 1 << 30
        self.count = 1
        # Of its compute capability.
        self.major = 9
        # How often memory has been allocated, and how often the host has waited.
        self.allocations = self.waits = 0
        # The status with which counting the devices fails, if it does.
        self.failure = None
        self.streams = {}
        self.pinned = {}
        # The label of each piece of work, as it is put on a stream.
        self.history = deque(maxlen=10000)
        # Each copy between the host and the GPU, as "up" or "down" and its bytes.
        self.transfers = deque(maxlen=10000)
        self.used = 0
        self._blocks = {}
        self._starts = []
        self._stream_numbers = itertools.count(16)

    def allocate(self, size):
        if size > self.free_bytes:
            raise CUDARuntimeError(OUT_OF_MEMORY)
        block = Block(size)
        self.used += size
        self.allocations += 1
        self._blocks[block.address] = block
        bisect.insort(self._starts, block.address)
        return block

    @property
    def free_bytes(self):
        return max(self.capacity - self.used, 0)

    def free(self, block):
        for stream in self.streams.values():
            # Freeing waits for the GPU, which a capture does not survive.
            stream.invalidated |= stream.captured is not None
        self.used -= block.size
        self._starts.remove(block.address)
        del self._blocks[block.address]

    def block_at(self, address, size):
        place = bisect.bisect(self._starts, address)
        block = self._blocks[self._starts[place - 1]] if place else None
        assert block and address + size <= block.address + block.size, "an address outside the GPU's live memory"
        return block

    def new_stream(self):
        number = next(self._stream_numbers)
        self.streams[number] = Queue(self)
        return number


class Queue:
    """A stream."""

    def __init__(self, machine):
        self.machine = machine
        self.pending = deque()
        self.submitted = self.done = 0
        self.captured = None
        self.invalidated = False

    def submit(self, work):
        # The blocks stay with the work, so that freeing one in the meantime is as harmless as on a GPU.
        blocks = {self.machine.block_at(*span) for span in work.spans}
        if self.captured is not None:
            self.captured.append(work)
            return
        self.machine.history.append(work.label)
        self.pending.append((work, blocks))
        self.submitted += 1

    def refuse_if_capturing(self):
        if self.captured is not None:
            self.invalidated = True
            raise CUDARuntimeError(CAPTURE_UNSUPPORTED)

    def finish(self, count=None):
        """Do the first `count` pieces of work, or all."""
        while self.done < (self.submitted if count is None else count):
            work, blocks = self.pending.popleft()
            self.done += 1
            work.run()
            for block in blocks:
                block.check_guards()


def array_at(address, shape, strides, dtype):
    """A view of raw memory, and the span that it covers. Strides count elements."""
    itemsize = np.dtype(dtype).itemsize
    size = (1 + sum((length - 1) * stride for length, stride in zip(shape, strides, strict=True))) * itemsize
    raw = (ctypes.c_char * size).from_address(address)
    return np.ndarray(shape, dtype, raw, strides=[stride * itemsize for stride in strides]), (address, size)


machine = Machine()
