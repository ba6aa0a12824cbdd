"""Fetching what does not fit in the caches ahead of its use, a few lines at a time between a tile's steps.

The CPU drops most of a long burst of prefetches, or stalls on it.
"""

from typing import NamedTuple

from caffec.backends.cpu.native.codegen.emitter import Emitter, Index
from caffec.backends.cpu.native.codegen.values import Val, minimum
from caffec.backends.cpu.native.launch import Binder, Word
from caffec.ir.graph import Value
from caffec.ir.target import LINE_BYTES

# A tile takes one entry of a queue in so many steps.
STEPS_PER_ENTRY = 4
_MAX_ENTRIES = 96


def exceed_caches(binder: Binder, *values: Value) -> bool:
    """Whether any is too large for the threads' second-level caches. One inside a region is never whole."""
    return any(x.has_storage and x.nbytes > binder.threads * binder.target.l2_bytes for x in values)


def prefetch_bytes(k: Emitter, address: Val, size: int, writes: bool = False) -> None:
    for offset in range(0, size, LINE_BYTES):
        k.prefetch(address + offset, 1 if writes else 2, writes)


class Entries(NamedTuple):
    """A table of addresses, each of as many bytes as a row of the tile has."""

    start: Word
    stop: Word


class PrefetchQueue:
    """Collects the `Entries` of one tile after another."""

    def __init__(self, k: Emitter, width: int) -> None:
        self._k, self._entry_bytes = k, width * k.itemsize
        self._start = k.stack(8 * _MAX_ENTRIES)
        self._stop, self._limit = k.variable(self._start), k.variable(self._start)

    def begin(self, steps: Val) -> None:
        """Empty it, for a tile of so many steps."""
        self._stop.value = self._start
        self._limit.value = self._start + minimum(steps // STEPS_PER_ENTRY, _MAX_ENTRIES) * 8

    def push(self, address: Val, size: Index) -> None:
        """What the tile has no time for is prefetched at once."""
        k = self._k
        is_one = isinstance(size, int) and size <= self._entry_bytes
        for start in [address] if is_one else k.range(address, address + size, self._entry_bytes):
            has_room = self._stop.value < self._limit.value
            with k.when(has_room):
                k.set_word(self._stop.value, 0, start)
                self._stop.value += 8
            with k.when(has_room ^ 1):
                prefetch_bytes(k, start, self._entry_bytes)

    def entries(self) -> Entries:
        return Entries(self._start, self._stop.value)
