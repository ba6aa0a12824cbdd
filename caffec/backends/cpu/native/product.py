"""The blocked product that matmul and the direct convolutions all come down to."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from caffec.backends.cpu.native.epilogue import bind_epilogue, row_unit
from caffec.backends.cpu.native.launch import Binder, task_table
from caffec.backends.cpu.native.long_sums import carry_elements
from caffec.backends.cpu.native.prefetching import exceed_caches
from caffec.backends.cpu.native.product_kernel import Arguments, Task, product_function
from caffec.backends.cpu.native.product_tasks import ROWS_TO_PAY_FOR_WEIGHTS, Grain, Work, cut_product
from caffec.backends.cpu.native.schedule import Launch
from caffec.backends.cpu.native.sparse_tiles import (
    CHUNK_STEPS,
    DENSE_ONLY,
    MIN_ROWS,
    bind_sparse_tiles,
    survey_function,
)
from caffec.backends.cpu.native.strips import bind_strip
from caffec.backends.cpu.native.tiles import BLOCK_BYTES, Tiles, bind_tiles, panel_width
from caffec.ir.graph import Node, Value
from caffec.ir.layout import round_up
from caffec.ir.types import ITEMSIZES, Array

# The rows that are multiplied by a block of a panel stay in this part of the second-level cache.
_L2_SHARE_OF_ROWS = 4
_MAX_BLOCK_ROWS = 512
# The products of a block are added one by one, so a longer block would drift.
_MAX_BLOCK_STEPS = 384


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
    # Steps lie side by side in runs of so many.
    run: int = 1
    # If the value is never stored, what computes each block of its rows into scratch. They are dense, of `run` steps.
    # A task of it is a range of rows, and what to add to the address of its result, which is 0.
    producer: Launch | None = None


@dataclass(frozen=True)
class Right:
    """The result of a Pack. Or, with a table of `steps`, a matrix with contiguous rows that is packed on the fly."""

    value: Value
    steps: int | None = None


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
    is_integer, left_size = left.value.dtype == "uint8", ITEMSIZES[left.value.dtype]
    dot = binder.dot_product if is_integer else None
    tiles = bind_tiles(binder, width, dot)
    depth = max(1, *(part.steps for part in parts))
    is_in_runs = not is_integer and (left.run >= depth or left.run % CHUNK_STEPS == 0)
    sparse = bind_sparse_tiles(binder, width, columns, depth) if is_packed and is_in_runs else DENSE_ONLY
    max_steps = min(BLOCK_BYTES // (width * binder.itemsize), _MAX_BLOCK_STEPS)
    block_steps = _even_block(depth, max_steps // CHUNK_STEPS * CHUNK_STEPS, CHUNK_STEPS)
    block_rows = _block_rows(binder, tiles, depth, is_packed)
    producer = binder.words([left.producer.function, *left.producer.arguments]) if left.producer else 0
    panel_size = right.value.shape[2] * width if is_packed else 0

    tables = []
    a, b = binder.address(left.value), binder.address(right.value)
    group = np.arange(groups)[:, None, None]
    for part in parts:
        work = Work(part.rows, columns, part.steps, groups * len(parts), binder.itemsize, is_packed, bool(producer))
        grain = Grain(max(tiles.max_rows, row_unit(node)), width, sparse.panels if part.rows >= MIN_ROWS else 1)
        (first_row, rows), (first_column, count) = cut_product(work, grain, binder.threads)
        if is_packed:
            b_offset = (group * right.value.shape[1] + first_column // width) * panel_size
        else:
            b_offset = group * columns + first_column
        task = Task(
            a + group * left.group_stride * left_size,
            b + b_offset * binder.itemsize,
            part.first_row + first_row,
            rows,
            part.first_step,
            part.steps,
            group * columns + first_column,
            count,
        )
        tables.append(task_table(task))

    sums = block_rows * width * sparse.panels
    scratch = sums + (sums if is_packed else block_steps * width)
    scratch += carry_elements(binder, sums, math.ceil(depth / block_steps))
    scratch += math.ceil(depth / CHUNK_STEPS) * block_rows * 8 // binder.itemsize if sparse.max_density else 0
    scratch = round_up(scratch, binder.lanes)
    epilogue, epilogue_words = bind_epilogue(node, binder, row_order)
    # A matrix has a row for each item, so too few to be worth a strip's code.
    is_plain = is_packed and result.rank > 2 and not left.margins and depth <= block_steps
    arguments = Arguments(
        left.rows,
        left.steps,
        left.step_distance * binder.itemsize,
        left.margins,
        right.steps or 0,
        panel_size,
        block_rows,
        block_steps,
        survey_function(binder),
        producer,
        left.run * left_size,
        scratch * binder.itemsize,
        bind_strip(binder, depth, columns, width, dot, epilogue) if is_plain else 0,
        int(not (is_integer or producer) and left.run >= depth and exceed_caches(binder, left.value)),
    )
    scratch += block_rows * left.run if producer else 0
    function = product_function(binder, is_packed, width, epilogue)
    words = [*arguments, *sparse, tiles.functions, *epilogue_words]
    return binder.launch(function, words, np.concatenate(tables), scratch)


def repeat_product(launch: Launch, count: int, rows: int, b_bytes: int) -> Launch:
    """The same product `count` times, each so much further on in the table of rows and in the right operand."""
    stride = Task._make([0] * len(Task._fields))._replace(b=b_bytes, first_row=rows)
    tasks = launch.tasks + np.arange(count)[:, None, None] * np.array(stride)
    return launch._replace(tasks=tasks.reshape(-1, len(stride)))


def _even_block(total: int, limit: int, unit: int) -> int:
    return round_up(math.ceil(total / math.ceil(total / limit)), unit)


def _block_rows(binder: Binder, tiles: Tiles, depth: int, is_packed: bool) -> int:
    # Packing on the fly is done again for each block of rows, so then a block is as tall as can be.
    rows = binder.target.l2_bytes // _L2_SHARE_OF_ROWS // (depth * binder.itemsize) if is_packed else _MAX_BLOCK_ROWS
    return round_up(min(max(rows, ROWS_TO_PAY_FOR_WEIGHTS), _MAX_BLOCK_ROWS), tiles.max_rows)
