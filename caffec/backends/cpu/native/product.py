"""The blocked product that matmul and the direct convolutions all come down to."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from caffec.backends.cpu.native.codegen.emitter import Emitter
from caffec.backends.cpu.native.codegen.values import Val, maximum, minimum, select
from caffec.backends.cpu.native.epilogue import Epilogue, EpilogueCode, bind_epilogue
from caffec.backends.cpu.native.launch import Binder, Word, kernel_inputs, pieces, task_table
from caffec.backends.cpu.native.long_sums import CARRY_BYTES, carry, carry_elements, place_in_run
from caffec.backends.cpu.native.margins import Repair, repair
from caffec.backends.cpu.native.packing import copy_rows
from caffec.backends.cpu.native.schedule import Launch
from caffec.backends.cpu.native.tiles import Prefetcher, TileCall, Tiles, bind_tiles, panel_width
from caffec.ir.graph import Node, Value
from caffec.ir.layout import round_up
from caffec.ir.types import Array

# A block of a panel stays in the first-level cache, and the rows that are multiplied by it in this part of the second.
_L2_SHARE_OF_ROWS = 4
_MAX_BLOCK_ROWS = 512
# The products of a block are added one by one, so a longer block would drift.
_MAX_BLOCK_STEPS = 384
# So many rows take long enough to hide the reading of the weights that they are multiplied by.
_ROWS_TO_PAY_FOR_WEIGHTS = 96
_TASKS_PER_THREAD = 6
_MIN_TASK_PRODUCTS = 200_000


class Part(NamedTuple):
    """A product of its own within a launch: a range of the table of rows, by a range of the table of steps."""

    first_row: int
    rows: int
    first_step: int
    steps: int


@dataclass(frozen=True)
class Left:
    """Element (i, t) of group g is value[g * group_stride + rows[i] + steps[t]]. Tables are given by address."""

    value: Value
    rows: int
    steps: int
    group_stride: int = 0
    # The usual distance between steps, if it is too long for the CPU to prefetch along them by itself.
    step_distance: int = 0
    # What `bind_margins` gave, if the value has zeros around it that are no part of the product.
    margins: int = 0


@dataclass(frozen=True)
class Right:
    """The result of a Pack. Or, with a table of `steps`, a matrix with contiguous rows that is packed on the fly."""

    value: Value
    steps: int | None = None


class _Arguments(NamedTuple):
    a_rows: Word
    a_steps: Word
    a_bytes_per_step: Word
    a_margins: Word
    b_steps: Word
    # The elements in one whole panel of a packed right operand.
    panel_size: Word
    block_rows: Word
    block_steps: Word


class _Task(NamedTuple):
    a: Word
    b: Word
    first_row: Word
    rows: Word
    first_step: Word
    steps: Word
    first_column: Word
    columns: Word


def launch_product(
    node: Node,
    binder: Binder,
    left: Left,
    right: Right,
    parts: Sequence[Part],
    groups: int = 1,
    row_order: Array | None = None,
) -> Launch:
    """The node's result has the rows of all parts, and the columns of all groups."""
    result, is_packed = node.outputs[0], right.steps is None
    columns = result.shape[result.layout.order[-1]] // groups
    width = right.value.shape[3] if is_packed else panel_width(columns, binder.target, binder.dtype)
    tiles = bind_tiles(binder, width)
    depth = max(1, *(part.steps for part in parts))
    block_steps = _even_block(depth, min(binder.target.l1_bytes // (width * binder.itemsize), _MAX_BLOCK_STEPS), 4)
    block_rows = _block_rows(binder, tiles, depth, is_packed)
    panel_size = right.value.shape[2] * width if is_packed else 0

    tables = []
    a, b = binder.address(left.value), binder.address(right.value)
    group = np.arange(groups)[:, None, None]
    for part in parts:
        (first_row, rows), (first_column, count) = _cut(binder, tiles, part, columns, groups * len(parts), is_packed)
        if is_packed:
            b_offset = (group * right.value.shape[1] + first_column // width) * panel_size
        else:
            b_offset = group * columns + first_column
        task = _Task(
            a + group * left.group_stride * binder.itemsize,
            b + b_offset * binder.itemsize,
            part.first_row + first_row,
            rows,
            part.first_step,
            part.steps,
            group * columns + first_column,
            count,
        )
        tables.append(task_table(task))

    epilogue, epilogue_words = bind_epilogue(node, binder, row_order)
    arguments = _Arguments(
        left.rows,
        left.steps,
        left.step_distance * binder.itemsize,
        left.margins,
        right.steps or 0,
        panel_size,
        block_rows,
        block_steps,
    )
    scratch = (block_rows + (0 if is_packed else block_steps)) * width
    scratch += carry_elements(binder, block_rows * width, math.ceil(depth / block_steps))
    function = product_function(binder, is_packed, width, epilogue)
    return binder.launch(function, [*arguments, tiles.functions, *epilogue_words], np.concatenate(tables), scratch)


def repeat_product(launch: Launch, count: int, rows: int, b_bytes: int) -> Launch:
    """The same product `count` times, each so much further on in the table of rows and in the right operand."""
    stride = _Task._make([0] * len(_Task._fields))._replace(b=b_bytes, first_row=rows)
    tasks = launch.tasks + np.arange(count)[:, None, None] * np.array(stride)
    return launch._replace(tasks=tasks.reshape(-1, len(stride)))


def product_function(binder: Binder, is_packed: bool, width: int, epilogue: EpilogueCode) -> int:
    return binder.function(_product_kernel, is_packed, width, epilogue)


def _even_block(total: int, limit: int, unit: int) -> int:
    return round_up(math.ceil(total / math.ceil(total / limit)), unit)


def _block_rows(binder: Binder, tiles: Tiles, depth: int, is_packed: bool) -> int:
    # Packing on the fly is done again for each block of rows, so then a block is as tall as can be.
    rows = binder.target.l2_bytes // _L2_SHARE_OF_ROWS // (depth * binder.itemsize) if is_packed else _MAX_BLOCK_ROWS
    return round_up(min(max(rows, _ROWS_TO_PAY_FOR_WEIGHTS), _MAX_BLOCK_ROWS), tiles.max_rows)


def _cut(
    binder: Binder, tiles: Tiles, part: Part, columns: int, siblings: int, is_packed: bool
) -> tuple[tuple[Array, Array], tuple[Array, Array]]:
    """Pieces of the rows and of the columns, shaped to broadcast.

    Neighbouring tasks go to one thread. Cutting the rows first keeps each thread on the pixels that it wrote
    itself; with few rows, it matters more that each reads only its share of the weights.
    """
    products = part.rows * columns * max(part.steps, 16) * siblings
    wanted = min(binder.threads * _TASKS_PER_THREAD, max(1, products // _MIN_TASK_PRODUCTS))
    wanted = math.ceil((wanted if binder.threads > 1 else 1) / siblings)
    panels = math.ceil(columns / tiles.width)
    if is_packed and part.rows >= min(columns, _ROWS_TO_PAY_FOR_WEIGHTS * binder.threads):
        is_small = part.steps * columns * binder.itemsize < 3 * binder.target.l1_bytes
        row_cuts = min(wanted, max(1, part.rows // (4 * tiles.max_rows if is_small else _ROWS_TO_PAY_FOR_WEIGHTS)))
        first_row, rows = pieces(part.rows, round_up(row_cuts, min(wanted, binder.threads)), tiles.max_rows)
        return (first_row[:, None], rows[:, None]), pieces(columns, wanted // len(rows), tiles.width)
    column_cuts = min(wanted, panels)
    # Cutting the rows too makes each panel be read again, so it is done only as far as balance needs.
    row_cuts = 1 if column_cuts % binder.threads == 0 or wanted <= column_cuts else binder.threads
    if not is_packed:
        row_cuts = max(row_cuts, min(wanted // column_cuts, part.rows // 128))
    first_column, count = pieces(columns, column_cuts, tiles.width)
    return pieces(part.rows, row_cuts, tiles.max_rows), (first_column[:, None], count[:, None])


def _product_kernel(k: Emitter, is_packed: bool, width: int, epilogue_code: EpilogueCode) -> None:
    words, task_words, sums = kernel_inputs(k)
    arguments, task = words.record(_Arguments), task_words.record(_Task)
    tiles = Tiles.read(k, words, width)
    epilogue = Epilogue(k, epilogue_code, words)
    # A product of no steps still has to store its zeros.
    blocks = maximum((task.steps + arguments.block_steps - 1) // arguments.block_steps, 1)
    carried = k.advance(sums, (arguments.block_rows + (0 if is_packed else arguments.block_steps)) * width)

    def panel_block(column: Val, step: Val, count: Val) -> Val:
        if is_packed:
            return k.advance(task.b, column // width * arguments.panel_size + step * width)
        panel = k.advance(sums, arguments.block_rows * width)
        columns = minimum(task.columns - column, width)
        copy_rows(k, k.advance(task.b, column), arguments.b_steps + step * 4, count, columns, panel, tiles.width)
        return panel

    def multiply_block(first_row: Val, rows: Val, column: Val, block: Val) -> None:
        """Add one block of steps to the sums of these rows by one panel. The last block stores them."""
        done = block * arguments.block_steps
        step, count = task.first_step + done, minimum(task.steps - done, arguments.block_steps)
        b, a_steps = panel_block(column, step, count), arguments.a_steps + step * 4
        prefetcher = Prefetcher(k, tiles, b, count, rows) if is_packed else None
        following = k.offset(arguments.a_steps, minimum(step + count, task.first_step + task.steps - 1))
        is_last = done + count >= task.steps
        first_column, columns = task.first_column + column, minimum(task.columns - column, width)
        for row, height in tiles.cover(k, rows):
            top, tile_sums = first_row + row, k.advance(sums, select(blocks > 1, row * width, 0))
            a_rows = arguments.a_rows + top * 4
            with k.when(is_last):
                for each in k.range(0, height):
                    epilogue.prefetch_row(top + each, first_column, width)
            if prefetcher:
                ahead, distance = prefetcher.next()
            else:
                ahead, distance = k.advance(task.a, k.offset(a_rows, 0) + following), arguments.a_bytes_per_step
            call = TileCall(task.a, a_rows, a_steps, count, b, tile_sums, place_in_run(block), ahead, distance)
            tiles.run(k, height, call)
            carry(k, [tile_sums], carried + row * (width * CARRY_BYTES), height * width, block, blocks)
            with k.when(is_last):
                if is_packed:
                    whole = (
                        arguments.a_steps + task.first_step * 4,
                        task.steps,
                        panel_block(column, task.first_step, count),
                    )
                    repair(k, Repair(arguments.a_margins, task.a, a_rows, height, *whole, tiles.width, tile_sums))
                for each in k.range(0, height):
                    epilogue.store_row(top + each, first_column, k.advance(tile_sums, each * width), columns, width)

    for first in k.range(0, task.rows, arguments.block_rows):
        for column in k.range(0, task.columns, width):
            for block in k.range(0, blocks):
                multiply_block(task.first_row + first, minimum(task.rows - first, arguments.block_rows), column, block)
