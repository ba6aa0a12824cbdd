"""The register tiles at the heart of every product.

A tile computes sums[i, j] = the sum over t of a[rows[i] + steps[t]] * b[t, j]. Since the left operand is reached
through two tables of offsets, one tile serves matrices in any layout, and convolutions of any dimension, stride,
dilation and direction, with no im2col. The right operand is packed in panels as wide as the tile.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

from caffec.backends.cpu.native.codegen.dot_products import DotProduct, add_products, prepare_left
from caffec.backends.cpu.native.codegen.emitter import Emitter, Index
from caffec.backends.cpu.native.codegen.values import I8, I32, Val, minimum, select
from caffec.backends.cpu.native.launch import Binder, Word, Words
from caffec.backends.cpu.native.prefetching import STEPS_PER_ENTRY, Entries, prefetch_bytes
from caffec.diagnostics import InternalError
from caffec.ir.target import LINE_BYTES, Target

# A block of a panel fits in any first-level cache. It decides the order of sums, so it is the same on all targets.
BLOCK_BYTES = 32 * 1024
# The time of a load, counted in products of two vectors.
_LOAD_TIME = 0.4


class TileCall(NamedTuple):
    a: Word
    rows: Word
    steps: Word
    count: Word
    b: Word
    sums: Word
    # Nonzero to add to the sums that are there.
    accumulate: Word
    # Memory that later tiles will read is prefetched from here on, so much further at each step.
    prefetch_from: Word
    bytes_per_step: Word
    # So is what these `Entries` point at.
    first_entry: Word
    stop_entry: Word


class TileOperands(NamedTuple):
    """Those of a `TileCall`."""

    a: Word
    rows: Word
    steps: Word
    count: Word
    b: Word
    prefetch_from: Word
    bytes_per_step: Word


class Tiles(NamedTuple):
    """The tiles of one width."""

    # A table of functions, indexed by their number of rows.
    functions: Word
    max_rows: Word
    width: Word

    @classmethod
    def read(cls, k: Emitter, words: Words, width: int) -> "Tiles":
        """In a kernel that is compiled for one width, and is passed only `functions`."""
        return cls(words.next(), k.integer(k.target.tile_rows(width // k.lanes)), k.integer(width))

    def cover(self, k: Emitter, rows: Val, start: Index = 0) -> Iterator[tuple[Val, Val]]:
        """The first row and the height of each tile. The last two share their rows, so that neither is thin."""
        done = k.variable(start)
        for _ in k.repeat(lambda: done.value < rows):
            left = rows - done.value
            height = select(left <= self.max_rows, left, (left + 1) >> 1)
            height = select(height < self.max_rows, height, self.max_rows)
            yield done.value, height
            done.value += height

    def run(self, k: Emitter, height: Val, call: TileCall) -> None:
        k.call(k.word(self.functions, height), *call)


class Prefetcher:
    """Shares out, among the tiles that use one block of a panel, the prefetching of the block that follows it.

    It is spread evenly, since memory is slower than a tile's steps.
    """

    def __init__(self, k: Emitter, tiles: Tiles, block: Val, count: Val, rows: Val) -> None:
        tile_count = (rows + tiles.max_rows - 1) // tiles.max_rows
        self._bytes_per_step = minimum((tiles.width * k.itemsize + tile_count - 1) // tile_count, LINE_BYTES)
        self._share = count * self._bytes_per_step
        self._next = k.variable(k.advance(block, count * tiles.width))

    def next(self, tiles: Index = 1) -> tuple[Val, Val]:
        start = self._next.value
        self._next.value = start + self._share * tiles
        return start, self._bytes_per_step


def panel_width(columns: int, target: Target, dtype: str) -> int:
    """The tile width that covers the columns soonest. Narrow tiles load more for each product."""
    lanes = target.lanes(dtype)

    def cost(vectors: int) -> float:
        loads_per_row = 1 + vectors / target.tile_rows(vectors)
        # The narrowest has more loads than products, and is bound by them.
        return math.ceil(columns / (vectors * lanes)) * (vectors + _LOAD_TIME * (loads_per_row + (vectors == 1)))

    return min(reversed(target.tile_widths), key=cost) * lanes


def bind_tiles(binder: Binder, width: int, dot: DotProduct | None = None, idle: int = 0) -> Tiles:
    """With `dot`, the left operand is bytes, and each step takes four of them and four of each column.

    The last `idle` vectors of a panel are not multiplied, and their sums are 0.
    """
    vectors, rest = divmod(width, binder.lanes)
    if rest or vectors not in binder.target.tile_widths:
        raise InternalError(f"no tile is {width} columns wide")
    max_rows = binder.target.tile_rows(vectors)

    def table() -> int:
        arity = len(TileCall._fields)
        functions = [binder.function(_tile, rows, vectors, dot, idle, arity=arity) for rows in range(1, max_rows + 1)]
        return binder.words([0, *functions])

    return Tiles(binder.shared(("tiles", width, dot, idle), table), max_rows, width)


def _tile(k: Emitter, height: int, vectors: int, dot: DotProduct | None, idle: int) -> None:
    call = TileCall(*k.parameters)
    operands = TileOperands(call.a, call.rows, call.steps, call.count, call.b, call.prefetch_from, call.bytes_per_step)
    totals = multiply_tile(k, operands, height, vectors, dot, Entries(call.first_entry, call.stop_entry), idle)
    sums = list(map(k.variable, totals))
    # Added last, so that a large earlier sum rounds this call's total and not each of its products.
    with k.when(call.accumulate.differs(0)):
        for index, total in enumerate(sums):
            total.value += k.load(call.sums, index * k.lanes)
    for index, total in enumerate(sums):
        k.store(call.sums, index * k.lanes, total.value)


def multiply_tile(
    k: Emitter,
    call: TileOperands,
    height: int,
    vectors: int,
    dot: DotProduct | None,
    entries: Entries | None = None,
    idle: int = 0,
) -> list[Val]:
    """Gives the sums, row by row."""
    width = vectors * k.lanes
    of_left, element = (I8, I32) if dot else (k.real, k.real)
    rows = [k.advance(call.a, k.offset(call.rows, row), of_left) for row in range(height)]
    sums = [k.variable(k.filled(0, element)) for _ in range(height * vectors)]
    ahead, entry = k.variable(call.prefetch_from), k.variable(entries.start if entries else 0)

    def multiply(step: Val, prefetches: bool = True) -> None:
        offset = k.offset(call.steps, step)
        right = [k.load(call.b, step * width + vector * k.lanes, None, element) for vector in range(vectors - idle)]
        if prefetches:
            k.prefetch(ahead.value, level=2)
        ahead.value += call.bytes_per_step
        for row, address in enumerate(rows):
            left = k.splat(k.wrap(k.builder.load(k.pointer(address, offset, of_left), typ=element, align=1)))
            left = prepare_left(dot, left) if dot else left
            for total, column in zip(sums[row * vectors :], right, strict=False):
                total.value = (
                    add_products(k, dot, total.value, left, column) if dot else k.fma(left, column, total.value)
                )

    # Thin tiles are rare or bound by memory, so they are not worth the time that unrolling takes to compile.
    unroll = STEPS_PER_ENTRY if height >= k.target.tile_rows(vectors) - 1 else 1
    unrolled = call.count & -unroll
    for step in k.range(0, unrolled, unroll):
        if entries:
            with k.when(entry.value < entries.stop):
                prefetch_bytes(k, k.word(entry.value), width * k.itemsize)
                entry.value += 8
        for extra in range(unroll):
            # The narrowest tile is bound by its loads.
            multiply(step + extra, vectors > 1 or extra == 0)
    if unroll > 1:
        for step in k.range(unrolled, call.count):
            multiply(step)
    # A call takes few enough steps that integer sums are far from overflowing.
    return [total.value.cast("sitofp", k.real) if dot else total.value for total in sums]
