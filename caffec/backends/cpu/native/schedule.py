"""A graph as launches of generated kernels. Its addresses are pairs of a buffer and an offset, never pointers.

Such a pair is one word, with the buffer's number above the offset. Sizes, strides and counts are all far smaller, so
binders do plain arithmetic on addresses, and linking needs no list of where they are.
"""

from collections.abc import Callable, Collection, Hashable, Sequence
from enum import StrEnum
from typing import NamedTuple

import numpy as np

from caffec.backends.cpu.native.codegen.jit import Code
from caffec.ir.graph import Storage
from caffec.ir.types import Array

OFFSET_BITS = 42


class Own(StrEnum):
    """The buffers that belong to a schedule."""

    # Words that may be addresses: those of `Schedule.words`, and after them a job's.
    WORDS = "words"
    TABLES = "tables"
    ZEROS = "zeros"


Buffer = Own | Storage | Code


class Launch(NamedTuple):
    function: int
    arguments: Sequence[int]
    # A row of words for each task.
    tasks: Array
    scratch_bytes: int
    # How many times all the tasks run. A round starts when the one before it has ended.
    rounds: int = 1


class Schedule(NamedTuple):
    launches: Sequence[Launch]
    # For each launch, how many of the first launches must have ended before it starts.
    prerequisites: Sequence[int]
    buffers: Sequence[Buffer]
    # Each with the byte at which it starts.
    tables: Sequence[tuple[int, Array]]
    table_bytes: int
    words: Sequence[int]
    zero_bytes: int
    # Functions that add to a binder the code that other sizes may need, with their further arguments.
    alternatives: Collection[tuple[Callable[..., None], tuple[Hashable, ...]]]

    def write_tables(self, buffer: memoryview) -> None:
        for start, table in self.tables:
            buffer[start : start + table.nbytes] = table.tobytes()


def address(buffer: int) -> int:
    """The start of the buffer with this number."""
    return (buffer + 1) << OFFSET_BITS


def references(words: Array, buffer: int) -> tuple[Array, Array]:
    """The places of the words that are addresses in this buffer, and the offsets that they hold."""
    places = np.flatnonzero(words >> OFFSET_BITS == buffer + 1)
    return places, words[places] - address(buffer)


def relocate(words: Array, starts: Sequence[int]) -> Array:
    """The words, with a pointer for each address, given where each buffer starts."""
    shifts = np.array([0, *starts]) - (np.arange(len(starts) + 1) << OFFSET_BITS)
    relocated: Array = words + shifts[np.maximum(words, 0) >> OFFSET_BITS]
    return relocated
