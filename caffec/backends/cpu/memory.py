"""Host memory, and values as NumPy views of it."""

import math

import numpy as np

from caffec.backends.base import Locator, Memory, Saved
from caffec.diagnostics import InternalError
from caffec.ir.graph import Storage, Value
from caffec.ir.layout import ALIGNMENT
from caffec.ir.types import ITEMSIZES, Array, Shape, numpy_type

_HUGE_PAGE = 2 << 20
_SLAB = 32 << 20


class Slabs:
    """Cuts a device's buffers from large blocks, which NumPy asks the kernel to back with huge pages.

    Weights are streamed once for each run, so with small pages every 4 KiB of them costs a walk of the page tables.
    """

    def __init__(self) -> None:
        self._rest: Array = np.zeros(0, np.uint8)

    def allocate(self, size: int) -> "HostMemory":
        needed = size + ALIGNMENT
        if needed > _SLAB // 4:
            return HostMemory(size, _on_huge_pages(needed))
        if needed > len(self._rest):
            self._rest = _on_huge_pages(_SLAB)
        block, self._rest = self._rest[:needed], self._rest[needed:]
        return HostMemory(size, block)


def _on_huge_pages(size: int) -> Array:
    block = np.zeros(size + _HUGE_PAGE, np.uint8)
    return block[-block.ctypes.data % _HUGE_PAGE :]


class HostMemory(Memory):
    def __init__(self, size: int, block: Array | None = None) -> None:
        """`block` is aligned, or has room for that."""
        if block is None:
            block = np.zeros(size + ALIGNMENT, np.uint8)
        start = -block.ctypes.data % ALIGNMENT
        self.size = size
        self.bytes = block[start : start + size]
        self.address: int = block.ctypes.data + start

    def host_view(self, offset: int, shape: Shape, dtype: str) -> Array:
        return np.ndarray(shape, dtype, self.bytes, offset if math.prod(shape) else 0)

    def write(self, offset: int, array: Array) -> None:
        self.host_view(offset, array.shape, array.dtype.str)[...] = array

    def read(self, offset: int, out: Array) -> None:
        out[...] = self.host_view(offset, out.shape, out.dtype.str)

    def save(self) -> Saved:
        return self.bytes.copy()

    def restore(self, saved: Saved) -> None:
        if isinstance(saved, Memory) or saved.size != self.size:
            super().restore(saved)
        else:
            self.bytes[...] = saved


def place_of(storage: Storage, locate: Locator) -> tuple[HostMemory, int]:
    """The memory that holds a storage, and its byte offset there."""
    memory, offset = locate(storage)
    if not isinstance(memory, HostMemory) or offset + storage.size > memory.size:
        raise InternalError("a CPU kernel was given another device's memory, or too little")
    return memory, offset


def array_of(value: Value, locate: Locator) -> Array:
    memory, offset = place_of(value.storage, locate)
    itemsize = ITEMSIZES[value.dtype]
    strides = [stride * itemsize for stride in value.layout.strides]
    return np.ndarray(
        value.shape, numpy_type(value.dtype), memory.bytes, offset + value.layout.offset * itemsize, strides
    )
