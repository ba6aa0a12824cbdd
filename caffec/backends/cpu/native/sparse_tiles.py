"""Tiles that skip the zeros of the left operand, which after a ReLU are half of it or more.

One row is multiplied at a time, by several panels side by side, and only at the steps that its bitmap lists. The terms
that remain are added in the order of the dense tiles, so both give the same bits and a task may take whichever it
expects to be faster.
"""

import math
from typing import NamedTuple

from caffec.backends.cpu.native.codegen.emitter import Emitter
from caffec.backends.cpu.native.codegen.values import I64, Val, minimum, select
from caffec.backends.cpu.native.launch import Binder, Word
from caffec.ir.target import LINE_BYTES, Target

# The steps of one call, which must lie side by side, and are one word of a bitmap. So many rows of the panels stay in
# the first cache.
CHUNK_STEPS = 64
# The first row of each block is multiplied in full, and a few are surveyed.
MIN_ROWS = 16
_SURVEYED_ROWS = 6
_MIN_STEPS = 32
_MIN_VECTORS = 3
_MAX_VECTORS = 12
_L1_SHARE = 3 / 4
# What a step costs beyond its products, counted in the products of a dense tile.
_STEP_OVERHEAD = 3.2
# Likewise for each row of a call.
_ROW_OVERHEAD = 40


class SparseCall(NamedTuple):
    # Of the first step.
    a: Word
    rows: Word
    height: Word
    # A word for each row; and which of its bits count.
    bitmap: Word
    valid: Word
    # Points at bits that are set for every row. Zero times a weight that is not finite is NaN, and is not to be
    # skipped, so they stay set for as long as the rows that are multiplied in full give sums that are not finite.
    forced: Word
    b: Word
    b_pitch: Word
    # The sums start from those at `partial`, unless it is 0. They are added to those at `earlier`, unless it is 0.
    partial: Word
    earlier: Word
    sums: Word
    sums_pitch: Word
    prefetch_from: Word
    prefetch_lines: Word


class SparseTiles(NamedTuple):
    # A table of functions, indexed by their number of panels.
    functions: Word
    panels: Word
    # Up to how many steps in 256 may count, for these tiles to be the faster. 0 if they are not to be tried.
    max_density: Word


DENSE_ONLY = SparseTiles(0, 1, 0)


def max_panels(width: int, target: Target, dtype: str) -> int:
    vectors = min(_MAX_VECTORS, int(target.l1_bytes * _L1_SHARE) // CHUNK_STEPS // target.vector_bytes)
    return max(1, vectors * target.lanes(dtype) // width)


def bind_sparse_tiles(binder: Binder, width: int, columns: int, steps: int) -> SparseTiles:
    """They load a vector for each product, so they pay only up to a density that depends on the CPU."""
    panels = math.ceil(columns / width)
    panels = math.ceil(panels / math.ceil(panels / max_panels(width, binder.target, binder.dtype)))
    vectors = width // binder.lanes
    if panels * vectors < _MIN_VECTORS or steps < _MIN_STEPS or "fma" not in binder.target.features:
        return DENSE_ONLY

    def table() -> int:
        arity = len(SparseCall._fields)
        functions = [binder.function(_sparse_tile, count, vectors, arity=arity) for count in range(1, panels + 1)]
        return binder.words([0, *functions])

    saved = panels * vectors - _ROW_OVERHEAD / min(steps, CHUNK_STEPS)
    density = saved / (panels * vectors + _STEP_OVERHEAD) / binder.target.load_cost
    return SparseTiles(binder.shared(("sparse tiles", width, panels), table), panels, int(256 * density))


class Survey(NamedTuple):
    """The arguments of the function that decides whether a block of rows is sparse, and if so makes its bitmap.

    That has a word for each chunk and row, in this order.
    """

    a: Word
    rows: Word
    height: Word
    steps: Word
    count: Word
    max_density: Word
    bitmap: Word
    # Points at a word that is set to 1 or 0.
    verdict: Word


def survey_function(binder: Binder) -> int:
    return binder.function(_survey, arity=len(Survey._fields))


def _survey(k: Emitter) -> None:
    call, nonzero = Survey(*k.parameters), k.variable(0)

    def map_row(row: Val) -> None:
        def map_chunk(step: Val, count: Val | None) -> None:
            start, bits = k.advance(call.a, k.offset(call.rows, row) + k.offset(call.steps, step)), k.integer(0)
            for first in range(0, CHUNK_STEPS, k.lanes):
                mask = None if count is None else k.first_lanes(count - first)
                bits |= k.mask_bits(k.load(start, first, mask).differs(0)) << first
            k.set_word(call.bitmap, step // CHUNK_STEPS * call.height + row, bits)
            nonzero.value += k.intrinsic("llvm.ctpop.i64", I64, bits)

        whole = call.count & -CHUNK_STEPS
        for step in k.range(0, whole, CHUNK_STEPS):
            map_chunk(step, None)
        with k.when(whole < call.count):
            map_chunk(whole, call.count - whole)

    for sample in k.range(0, _SURVEYED_ROWS):
        map_row((2 * sample + 1) * call.height // (2 * _SURVEYED_ROWS))
    is_sparse = nonzero.value * 256 <= call.max_density * call.count * _SURVEYED_ROWS
    k.set_word(call.verdict, 0, select(is_sparse, 1, 0))
    for row in k.range(0, select(is_sparse, call.height, 0)):
        map_row(row)


def _sparse_tile(k: Emitter, panels: int, vectors: int) -> None:
    call, width = SparseCall(*k.parameters), vectors * k.lanes
    places = [(panel, vector * k.lanes) for panel in range(panels) for vector in range(vectors)]
    forced, ahead = k.variable(k.word(call.forced)), k.variable(call.prefetch_from)

    def sums_at(start: Val, row: Val) -> list[Val]:
        return [k.advance(start + call.sums_pitch * panel, row * width + column) for panel, column in places]

    for row in k.range(0, call.height):
        for _ in k.range(0, call.prefetch_lines):
            for panel in range(panels):
                k.prefetch(ahead.value + call.b_pitch * panel, level=2)
            ahead.value += LINE_BYTES
        a = k.advance(call.a, k.offset(call.rows, row))
        upcoming = k.advance(call.a, k.offset(call.rows, minimum(row + 1, call.height - 1)))
        for offset in range(0, CHUNK_STEPS * k.itemsize, LINE_BYTES):
            k.prefetch(upcoming + offset, level=1)
        totals = [k.variable(k.filled(0)) for _ in places]
        with k.when(call.partial.differs(0)):
            for total, address in zip(totals, sums_at(call.partial, row), strict=True):
                total.value = k.load(address)
        for step in k.set_bits((k.word(call.bitmap, row) | forced.value) & call.valid):
            left, right = k.splat(k.scalar(a, step)), k.advance(call.b, step * width)
            for total, (panel, column) in zip(totals, places, strict=True):
                total.value = k.fma(left, k.load(right + call.b_pitch * panel, column), total.value)
        with k.when(forced.value.differs(0)):
            zeros = sum((total.value * 0 for total in totals), k.filled(0))
            forced.value = select(k.mask_bits(zeros.differs(0)).differs(0), -1, 0)
        with k.when(call.earlier.differs(0)):
            for total, address in zip(totals, sums_at(call.earlier, row), strict=True):
                total.value += k.load(address)
        for total, address in zip(totals, sums_at(call.sums, row), strict=True):
            k.store(address, 0, total.value)
    k.set_word(call.forced, 0, forced.value)
