"""Inputs copied to the GPU ahead of the run that needs them, while an earlier run computes."""

import contextlib
import ctypes
from collections.abc import Iterator, Sequence
from typing import Any

from caffec.backends.cuda.gpu import Gpu
from caffec.backends.cuda.source import VECTOR_BYTES
from caffec.ir.layout import round_up
from caffec.ir.types import Array


class _Slot:
    """A pinned buffer, and its twin on the GPU."""

    def __init__(self, gpu: Gpu) -> None:
        self.size = 0
        self.pinned: Any = None
        self.buffer: Any = None
        # Recorded after each copy into or out of the buffer.
        self.settled = gpu.event()


class Staging:
    """Two slots take turns: one is filled while the run before may still be reading the other."""

    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu
        self._slots = [_Slot(gpu), _Slot(gpu)]
        # By host address and size: the offset in the first slot, and the array, so that nothing takes its address.
        self._staged: dict[tuple[int, int], tuple[int, Array]] = {}

    def stage(self, arrays: Sequence[Array]) -> None:
        self._staged = {}
        arrays = [array for array in arrays if array.flags.c_contiguous and array.size]
        size = sum(round_up(array.nbytes, VECTOR_BYTES) for array in arrays)
        if not size:
            return
        self._slots.reverse()
        gpu, slot = self._gpu, self._slots[0]
        slot.settled.synchronize()
        if slot.size < size:
            slot.pinned, slot.buffer, slot.size = gpu.allocate_pinned(size), gpu.allocate(size), size
        staged, offset = {}, 0
        for array in arrays:
            ctypes.memmove(slot.pinned.ptr + offset, array.ctypes.data, array.nbytes)
            staged[array.ctypes.data, array.nbytes] = (offset, array)
            offset += round_up(array.nbytes, VECTOR_BYTES)
        gpu.upload(slot.buffer.ptr, slot.pinned.ptr, size, gpu.upload_stream)
        slot.settled.record(gpu.upload_stream)
        self._staged = staged

    def write(self, address: int, array: Array) -> None:
        """Copy a contiguous array to the GPU: from the slot if it was staged, and else from the host."""
        if not self._has(array):
            self._gpu.upload(address, array.ctypes.data, array.nbytes)
            return
        with self.reading([array]) as (source,):
            self._gpu.copy(address, source, array.nbytes)

    @contextlib.contextmanager
    def reading(self, arrays: Sequence[Array]) -> Iterator[list[int]]:
        """Their addresses on the GPU, for work that is put on its stream meanwhile. They are staged if need be."""
        if not all(map(self._has, arrays)):
            self.stage(arrays)
        gpu, slot = self._gpu, self._slots[0]
        gpu.stream.wait_event(slot.settled)
        yield [slot.buffer.ptr + self._staged[array.ctypes.data, array.nbytes][0] for array in arrays]
        slot.settled.record(gpu.stream)

    def _has(self, array: Array) -> bool:
        return (array.ctypes.data, array.nbytes) in self._staged
