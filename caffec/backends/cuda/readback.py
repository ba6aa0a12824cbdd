"""Small results, copied to pinned memory behind the run that makes them, so that the host waits once for all."""

import ctypes
import itertools
from collections.abc import Sequence

from caffec.backends.base import Readback
from caffec.backends.cuda.gpu import Gpu
from caffec.ir.types import Array


class CudaReadback(Readback):
    def __init__(self, gpu: Gpu, spans: Sequence[tuple[int, int]]) -> None:
        """Each span is an address and a size."""
        self._gpu, self._spans = gpu, spans
        *self._offsets, size = itertools.accumulate((size for _, size in spans), initial=0)
        self._pinned, self._arrived = gpu.allocate_pinned(size), gpu.event()
        self._is_pending = False

    def run(self) -> None:
        with self._gpu:
            for (address, size), offset in zip(self._spans, self._offsets, strict=True):
                self._gpu.download(self._pinned.ptr + offset, address, size, wait=False)
            self._arrived.record(self._gpu.stream)
        self._is_pending = True

    def read(self, place: int, out: Array) -> None:
        if self._is_pending:
            with self._gpu:
                self._arrived.synchronize()
            self._is_pending = False
        ctypes.memmove(out.ctypes.data, self._pinned.ptr + self._offsets[place], self._spans[place][1])
