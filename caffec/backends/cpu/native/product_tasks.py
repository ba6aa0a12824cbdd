"""How a product is shared out among threads. No result depends on it."""

import functools
import math
from enum import Enum, auto
from typing import NamedTuple

from caffec.backends.cpu.native.launch import REMEMBERED_CUTS, pieces
from caffec.backends.cpu.native.tiles import BLOCK_BYTES
from caffec.ir.layout import round_up
from caffec.ir.types import Array

# So many rows take long enough to hide the reading of the weights that they are multiplied by.
ROWS_TO_PAY_FOR_WEIGHTS = 96
_TASKS_PER_THREAD = 6
# A few microseconds. Reading the weights counts as so many rows at least, and storing a result as so many steps.
_MIN_TASK_PRODUCTS = 150_000
_MIN_ROWS = _MIN_STEPS = 16
_MIN_SIDE = 64

# Their starts and their sizes.
Pieces = tuple[Array, Array]


class Packing(Enum):
    # The right operand is packed beforehand.
    AHEAD = auto()
    # And each task computes its own rows of the left one.
    PRODUCED = auto()
    # Each task packs its columns of the right operand.
    RIGHT = auto()
    # And its rows of the left one.
    BOTH = auto()


class Work(NamedTuple):
    rows: int
    columns: int
    steps: int
    # The launch has so many products like this one.
    siblings: int
    itemsize: int
    packing: Packing


class Grain(NamedTuple):
    """Tasks begin at multiples of so many rows and columns, and do best with so many panels at a time."""

    rows: int
    columns: int
    panels: int


def cuts_rows(rows: int, columns: int, threads: int) -> bool:
    """Whether threads share out the rows of a product with packed weights, rather than its columns."""
    return rows >= min(columns, ROWS_TO_PAY_FOR_WEIGHTS * threads)


@functools.lru_cache(REMEMBERED_CUTS)
def cut_product(work: Work, grain: Grain, threads: int) -> tuple[Pieces, Pieces]:
    """Pieces of the rows and of the columns, shaped to broadcast.

    Neighbouring tasks go to one thread. Cutting the rows first keeps each thread on the pixels that it wrote
    itself; with few rows, it matters more that each reads only its share of the weights.
    """
    rows, columns = work.rows, work.columns
    products = max(rows, _MIN_ROWS) * columns * max(work.steps, _MIN_STEPS) * work.siblings
    wanted = min(threads * _TASKS_PER_THREAD, max(1, products // _MIN_TASK_PRODUCTS))
    wanted = math.ceil((wanted if threads > 1 else 1) / work.siblings)
    width = grain.columns * grain.panels
    if work.packing is Packing.BOTH:
        return _cut_in_squares(work, grain, threads)
    if 2 * rows * columns < ROWS_TO_PAY_FOR_WEIGHTS * width * threads:
        width = grain.columns
    if work.packing is Packing.PRODUCED or (work.packing is Packing.AHEAD and cuts_rows(rows, columns, threads)):
        is_small = work.steps * columns * work.itemsize < 3 * BLOCK_BYTES
        row_cuts = min(wanted, max(1, rows // (4 * grain.rows if is_small else ROWS_TO_PAY_FOR_WEIGHTS)))
        first_row, counts = pieces(rows, round_up(row_cuts, min(wanted, threads)), grain.rows)
        column_cuts = 1 if work.packing is Packing.PRODUCED else wanted // len(counts)
        return (first_row[:, None], counts[:, None]), pieces(columns, column_cuts, width)
    column_cuts = min(wanted, math.ceil(columns / width))
    # Cutting the rows too makes each panel be read again, so it is done only as far as balance needs.
    row_cuts = 1 if wanted <= column_cuts else threads // math.gcd(column_cuts, threads)
    if work.packing is Packing.RIGHT:
        row_cuts = max(row_cuts, min(wanted // column_cuts, rows // 128))
    first_column, counts = pieces(columns, column_cuts, width)
    return pieces(rows, row_cuts, grain.rows), (first_column[:, None], counts[:, None])


def _cut_in_squares(work: Work, grain: Grain, threads: int) -> tuple[Pieces, Pieces]:
    """Every cut makes one operand be packed again, so tasks are a span square, unless that leaves too few."""
    side = grain.columns * grain.panels
    while True:
        row_cuts, column_cuts = math.ceil(work.rows / side), math.ceil(work.columns / side)
        if row_cuts * column_cuts * work.siblings >= 2 * threads or side <= _MIN_SIDE:
            first_column, counts = pieces(work.columns, column_cuts, grain.columns)
            return pieces(work.rows, row_cuts, grain.rows), (first_column[:, None], counts[:, None])
        side //= 2
