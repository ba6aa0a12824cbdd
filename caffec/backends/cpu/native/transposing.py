"""Copies a few rows of an operand that is read across its own rows, so that a map can then read it in order."""

from typing import NamedTuple

from caffec.backends.cpu.native.codegen.emitter import Emitter
from caffec.backends.cpu.native.codegen.values import Val, minimum, select
from caffec.backends.cpu.native.launch import Binder, Word

# Fewer rows are quicker to gather.
_MIN_ROWS = 3
# The rows that are staged next lie beside these, in too many streams for the CPU's prefetcher.
_BYTES_AHEAD = 64


class Staging(NamedTuple):
    """The arguments of the function. It takes at most as many rows as a vector has lanes, and writes whole vectors."""

    source: Word
    rows: Word
    row_stride: Word
    columns: Word
    column_stride: Word
    destination: Word
    pitch: Word


def staging_function(binder: Binder) -> int:
    return binder.function(_stage, arity=len(Staging._fields))


def _stage(k: Emitter) -> None:
    call = Staging(*k.parameters)
    is_transpose = call.row_stride.equals(1) & (call.rows >= _MIN_ROWS)
    for column in k.range(0, select(is_transpose, call.columns, 0), k.lanes):
        starts = [minimum(column + lane, call.columns - 1) * call.column_stride for lane in range(k.lanes)]
        for start in starts:
            k.prefetch(k.advance(call.source, start) + _BYTES_AHEAD, level=2)
        square = [k.load(call.source, start, k.first_lanes(call.rows)) for start in starts]
        for number, vector in enumerate(_transposed(k, square)):
            k.store(call.destination, call.pitch * number + column, vector)
    for row in k.range(0, select(is_transpose, 0, call.rows)):
        for column, mask in k.vectors(call.columns):
            start = row * call.row_stride + column * call.column_stride
            k.store(call.destination, row * call.pitch + column, k.gather(call.source, start, call.column_stride, mask))


def _transposed(k: Emitter, square: list[Val]) -> list[Val]:
    """Each round exchanges one bit of the row's number with that bit of the lane's."""
    bit = 1
    while bit < k.lanes:
        low = [k.lanes + lane - bit if lane & bit else lane for lane in range(k.lanes)]
        high = [lane + bit for lane in low]
        square = [
            k.shuffle(square[row & ~bit], square[row | bit], high if row & bit else low) for row in range(k.lanes)
        ]
        bit *= 2
    return square
