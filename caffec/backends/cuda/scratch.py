"""GPU memory for what one node's calls pass to one another."""

from collections.abc import Callable
from typing import Any

from caffec.ir.layout import ALIGNMENT, round_up

_MIN_BYTES = 4 << 20


class Scratch:
    """A node may `take` once. Requests go round the buffer, so that neighbours seldom overlap and can run together."""

    def __init__(self, allocate: Callable[[int], Any]) -> None:
        self._allocate = allocate
        self._buffers: list[Any] = []
        self._used = 0

    def take(self, size: int) -> int:
        size = round_up(size or 1, ALIGNMENT)
        if not self._buffers or self._buffers[-1].size < size:
            # Captured graphs hold the old addresses, so old buffers stay. Doubling bounds their sum.
            self._buffers.append(self._allocate(max(_MIN_BYTES, 1 << (size - 1).bit_length())))
            self._used = 0
        buffer = self._buffers[-1]
        start = self._used if self._used + size <= buffer.size else 0
        self._used = start + size
        return int(buffer.ptr) + start
