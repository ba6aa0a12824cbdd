"""Merges small launches of one kernel that do not depend on one another, such as all params' updates, into one.

The merged kernel reads each launch's arguments from a row of a table. Dependences are found from addresses, so they
include those that the arena's reuse of memory adds.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from caffec.backends.cuda.context import Call
from caffec.backends.cuda.gpu import Gpu
from caffec.backends.cuda.source import Launch, Source
from caffec.backends.cuda.tensor import Tensor

# A larger launch fills the GPU many times over, and would only pay for the table.
_MAX_BLOCKS = 16384
# Fewer are not worth compiling another kernel for.
_MIN_LAUNCHES = 4
# A row begins with its first block in the merged grid, and the columns and rows of its own grid.
_HEADER = 3


class Batcher:
    """Keep it for as long as the calls that it gives, since it owns their tables."""

    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu
        self._tables: list[Any] = []

    def merge(self, calls: Sequence[Call]) -> list[Call]:
        merged: list[Call] = []
        for are_movable, run in itertools.groupby(calls, key=_is_movable):
            stretch: list[Any] = list(run)
            if not are_movable or len(stretch) < _MIN_LAUNCHES:
                merged += stretch
                continue
            for batch in _batches(stretch):
                merged += batch if len(batch) < _MIN_LAUNCHES else [self._merged(batch)]
        return merged

    def _merged(self, launches: Sequence[Launch]) -> Launch:
        first, blocks, rows = launches[0], 0, []
        for launch in launches:
            words = [int.from_bytes(argument.tobytes(), "little") for argument in launch.arguments]
            rows.append([blocks, *(*launch.grid, 1)[:2], *words])
            blocks += math.prod(launch.grid)
        table = np.array(rows, np.uint64)
        self._tables.append(buffer := self._gpu.allocate(table.nbytes))
        self._gpu.upload(buffer.ptr, table.ctypes.data, table.nbytes)

        source, width = Source(f"many_{first.name.rpartition('_')[0]}", "float32"), table.shape[1]
        source.pointer("batch_table", Tensor.packed(buffer.ptr, table.shape, "int64"))
        source.emit(
            "int batch_row = 0;",
            f"for (int last = {source.integer('batch_rows', len(rows))} - 1; batch_row < last;) {{",
            "const int middle = (batch_row + last + 1) / 2;",
            f"if (batch_table[middle * {width}] <= blockIdx.x) batch_row = middle; else last = middle - 1;",
            "}",
            f"const long long* batch_words = batch_table + batch_row * {width};",
            "const unsigned batch_block = blockIdx.x - batch_words[0];",
            "{",
            # These hide CUDA's own, so that the kernel's text runs as it is.
            "const Grid gridDim = {(unsigned)batch_words[1], (unsigned)batch_words[2]};",
            "const Grid blockIdx = {batch_block % gridDim.x, batch_block / gridDim.x};",
        )
        for column, (c_type, name) in enumerate(first.parameters, _HEADER):
            source.emit(f"{c_type} const {name} = bit_cast<{c_type}>(batch_words[{column}]);")
        source.emit(*(line.strip() for line in first.body), "}")
        return source.launch((blocks,), first.block)


def _is_movable(call: Call) -> bool:
    return isinstance(call, Launch) and bool(call.writes) and math.prod(call.grid) <= _MAX_BLOCKS


def _batches(launches: Sequence[Launch]) -> Iterator[list[Launch]]:
    """Each launch joins the earliest batch of its kernel that comes after all that it conflicts with."""
    capacity = sum(len(launch.reads) + len(launch.writes) for launch in launches)
    starts, ends, levels = np.zeros((3, capacity), np.int64)
    are_writes, count = np.zeros(capacity, bool), 0
    by_kernel: dict[tuple[str, int], dict[int, list[Launch]]] = defaultdict(dict)
    for launch in launches:
        accesses = [(x.span, False) for x in launch.reads] + [(x.span, True) for x in launch.writes]
        earliest = 0
        for (start, end), writes in accesses:
            conflicts = (starts[:count] < end) & (start < ends[:count]) & (are_writes[:count] | writes)
            earliest = max(earliest, int(levels[:count][conflicts].max(initial=-1)) + 1)
        batches = by_kernel[launch.name, launch.block]
        level = min((each for each in batches if each >= earliest), default=earliest)
        batches.setdefault(level, []).append(launch)
        for (start, end), writes in accesses:
            starts[count], ends[count], levels[count], are_writes[count] = start, end, level, writes
            count += 1
    by_level = sorted((pair for batches in by_kernel.values() for pair in batches.items()), key=lambda pair: pair[0])
    return (batch for _, batch in by_level)
