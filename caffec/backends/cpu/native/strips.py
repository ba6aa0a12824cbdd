"""Short products: a strip of whole tiles down one panel, each stored through the epilogue straight from its registers.

With few steps, calling a tile and passing its sums through memory would take a fifth of the time. A strip gives the
same bits as tiles do.
"""

from typing import NamedTuple

from caffec.backends.cpu.native.codegen.dot_products import DotProduct
from caffec.backends.cpu.native.codegen.emitter import Emitter
from caffec.backends.cpu.native.codegen.values import Val, minimum
from caffec.backends.cpu.native.epilogue import Epilogue, EpilogueCode
from caffec.backends.cpu.native.launch import Binder, Word, Words
from caffec.backends.cpu.native.tiles import TileOperands, multiply_tile

_MAX_STEPS = 128
# The epilogue is compiled once for each sum of the tile, so it has to be small.
_MAX_PRIMITIVES = 8
_FUNCTIONS = {"exp", "log", "tanh", "pow"}


class StripCall(NamedTuple):
    """Those that a `TileCall` has too mean the same, but `rows` is the whole table."""

    a: Word
    rows: Word
    first_row: Word
    stop_row: Word
    steps: Word
    count: Word
    b: Word
    # Of the result. Fewer columns than a panel has are those of the last one.
    first_column: Word
    columns: Word
    # The address of the epilogue's arguments, and its shift.
    epilogue: Word
    shift: Word
    # The last row whose results may be prefetched.
    last_row: Word
    prefetch_from: Word
    bytes_per_step: Word


def bind_strip(
    binder: Binder, steps: int, columns: int, width: int, dot: DotProduct | None, epilogue: EpilogueCode
) -> int:
    """The function for a product of so many steps and columns, or 0 if it has no use for one."""
    primitives = epilogue.formula.primitives
    is_small = len(primitives) <= _MAX_PRIMITIVES and _FUNCTIONS.isdisjoint(primitives) and not epilogue.accumulators
    if not (is_small and 0 < steps <= _MAX_STEPS):
        return 0
    widths = tuple(sorted({min(columns, width), columns % width or width}))
    return binder.function(_strip, width // binder.lanes, widths, dot, epilogue, arity=len(StripCall._fields))


def _strip(k: Emitter, vectors: int, widths: tuple[int, ...], dot: DotProduct | None, code: EpilogueCode) -> None:
    """`widths` are the numbers of columns that a panel may have."""
    call, height = StripCall(*k.parameters), k.target.tile_rows(vectors)

    def store(first_row: Val, sums: list[Val], columns: int) -> None:
        # Read here, its arguments take no registers from the tile.
        epilogue = Epilogue(k, code, Words(k, call.epilogue), call.shift)
        for row in range(height):
            below = minimum(first_row + (row + height), call.last_row)
            epilogue.prefetch_row(below, call.first_column, columns)
            store_row = epilogue.row(first_row + row, call.first_column)
            for column, total in zip(range(0, columns, k.lanes), sums[row * vectors :], strict=False):
                store_row(column, total, k.some_lanes(columns - column))

    ahead = k.variable(call.prefetch_from)
    for row in k.range(call.first_row, call.stop_row, height):
        rows = call.rows + row * 4
        operands = TileOperands(call.a, rows, call.steps, call.count, call.b, ahead.value, call.bytes_per_step)
        sums = multiply_tile(k, operands, height, vectors, dot)
        ahead.value += call.count * call.bytes_per_step
        for columns in widths:
            with k.when(call.columns.equals(columns)):
                store(row, sums, columns)
