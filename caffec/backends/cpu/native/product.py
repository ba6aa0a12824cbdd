"""The blocked product that matmul and the direct convolutions all come down to."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from caffec.backends.cpu.native.codegen.dot_products import DotProduct
from caffec.backends.cpu.native.epilogue import EpilogueCode, bind_epilogue, row_unit
from caffec.backends.cpu.native.launch import Binder, task_table
from caffec.backends.cpu.native.long_sums import carry_elements
from caffec.backends.cpu.native.prefetching import exceed_caches
from caffec.backends.cpu.native.product_kernel import (
    Arguments,
    PackedArguments,
    Task,
    UnpackedArguments,
    product_function,
)
from caffec.backends.cpu.native.product_tasks import ROWS_TO_PAY_FOR_WEIGHTS, Grain, Packing, Work, cut_product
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
from caffec.ir.target import LINE_BYTES
from caffec.ir.types import ITEMSIZES, Array

# The rows that are multiplied by a block of a panel stay in this part of the second-level cache.
_L2_SHARE_OF_ROWS = 4
_MAX_BLOCK_ROWS = 512
# Where both operands are packed on the fly: the rows and the columns of a block, and the least for which that pays.
_PACKED_SIDE = 256
_MIN_PACKED_LINES = _MIN_PACKED_PANELS = 8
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
    # If all rows of each part lie side by side, how many those are.
    adjacent_rows: int = 0
    # What `bind_margins` gave, if the value has zeros around it that are no part of the product.
    margins: int = 0
    # Steps lie side by side in runs of so many.
    run: int = 1
    # If the value is never stored, what computes each block of its rows into scratch. They are dense, of `run` steps.
    # It takes a `depthwise.Task`, and the address of its result is 0.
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
    tiles = bind_tiles(binder, width, _dot_product(left, binder))
    epilogue, epilogue_words = bind_epilogue(node, binder, row_order)
    depth = max(1, *(part.steps for part in parts))
    max_steps = min(BLOCK_BYTES // (width * binder.itemsize), _MAX_BLOCK_STEPS)
    product = _Dimensions(
        columns, depth, tiles, _even_block(depth, max_steps // CHUNK_STEPS * CHUNK_STEPS, CHUNK_STEPS)
    )
    # A matrix has a row for each item, so too few to be worth a strip's code.
    has_strip = is_packed and result.rank > 2 and not left.margins and depth <= product.block_steps
    strip = bind_strip(binder, depth, columns, width, _dot_product(left, binder), epilogue) if has_strip else 0
    if is_packed:
        blocking = _block_packed(binder, left, right, product, strip)
    else:
        blocking = _block_unpacked(binder, left, right, product)

    tables = []
    a, b = binder.address(left.value), binder.address(right.value)
    group = np.arange(groups)[:, None, None]
    for part in parts:
        work = Work(part.rows, columns, part.steps, groups * len(parts), binder.itemsize, blocking.packing)
        grain = Grain(max(blocking.row_unit, row_unit(node)), width, blocking.span if part.rows >= MIN_ROWS else 1)
        (first_row, rows), (first_column, count) = cut_product(work, grain, binder.threads)
        if is_packed:
            b_offset = (group * right.value.shape[1] + first_column // width) * (right.value.shape[2] * width)
        else:
            b_offset = group * columns + first_column
        task = Task(
            a + group * left.group_stride * ITEMSIZES[left.value.dtype],
            b + b_offset * binder.itemsize,
            part.first_row + first_row,
            rows,
            part.first_step,
            part.steps,
            group * columns + first_column,
            count,
        )
        tables.append(task_table(task))

    sums = blocking.block_rows * width * blocking.span
    scratch = sums + blocking.scratch + carry_elements(binder, sums, math.ceil(depth / product.block_steps))
    scratch = round_up(scratch, LINE_BYTES // binder.itemsize)
    blocks = blocking.block_rows, product.block_steps, blocking.span, scratch * binder.itemsize
    fills_ring = int(binder.ring_lines(result) > 0)
    words = [*Arguments(left.rows, left.steps, *blocks, fills_ring), tiles.functions, *epilogue_words, *blocking.words]
    function = product_function(binder, is_packed, width, epilogue)
    return binder.launch(function, words, np.concatenate(tables), scratch + blocking.left_scratch)


def load_functions(binder: Binder, width: int, columns: int, depth: int, epilogue: EpilogueCode) -> None:
    """Those of a long product of floats with a packed right operand."""
    product_function(binder, True, width, epilogue)
    for idle in 0, _idle_vectors(binder, columns, width):
        bind_tiles(binder, width, idle=idle)
    survey_function(binder)
    bind_sparse_tiles(binder, width, columns, depth)


def _idle_vectors(binder: Binder, columns: int, width: int) -> int:
    """Those of the last panel that hold only padding."""
    return -columns % width // binder.lanes


class _Dimensions(NamedTuple):
    columns: int
    # The steps of the longest part.
    depth: int
    tiles: Tiles
    block_steps: int


class _Blocking(NamedTuple):
    """What differs between the two kernels."""

    packing: Packing
    words: Sequence[int]
    block_rows: int
    # Tasks begin at multiples of so many rows.
    row_unit: int
    span: int
    # In elements: beside the sums and what is carried, and for a block of the left operand.
    scratch: int
    left_scratch: int = 0


def _block_packed(binder: Binder, left: Left, right: Right, product: _Dimensions, strip: int) -> _Blocking:
    (columns, depth, tiles, _), is_real = product, left.value.dtype != "uint8"
    is_in_runs = is_real and (left.run >= depth or left.run % CHUNK_STEPS == 0)
    sparse = bind_sparse_tiles(binder, tiles.width, columns, depth) if is_in_runs else DENSE_ONLY
    rows = binder.target.l2_bytes // _L2_SHARE_OF_ROWS // (depth * binder.itemsize)
    rows = round_up(min(max(rows, ROWS_TO_PAY_FOR_WEIGHTS), _MAX_BLOCK_ROWS), tiles.max_rows)
    # A strip takes nearly all the rows, and the few that are left are not worth more code.
    idle = 0 if strip else _idle_vectors(binder, columns, tiles.width)
    arguments = PackedArguments(
        left.margins,
        right.value.shape[2] * tiles.width,
        survey_function(binder),
        binder.words([left.producer.function, *left.producer.arguments]) if left.producer else 0,
        left.run,
        left.run * ITEMSIZES[left.value.dtype],
        strip,
        int(is_real and left.run >= depth and exceed_caches(binder, left.value)),
        bind_tiles(binder, tiles.width, _dot_product(left, binder), idle).functions,
    )
    bitmap = math.ceil(depth / CHUNK_STEPS) * rows * 8 // binder.itemsize if sparse.max_density else 0
    packing, produced = (Packing.PRODUCED, rows * left.run) if left.producer else (Packing.AHEAD, 0)
    scratch = rows * tiles.width * sparse.panels + bitmap
    return _Blocking(packing, [*arguments, *sparse], rows, tiles.max_rows, sparse.panels, scratch, produced)


def _block_unpacked(binder: Binder, left: Left, right: Right, product: _Dimensions) -> _Blocking:
    """Steps that lie far apart fall in a few sets of the caches. If many panels are to read them, they are packed."""
    (columns, _, tiles, steps), line = product, LINE_BYTES // binder.itemsize
    arguments = UnpackedArguments(right.steps, left.step_distance * binder.itemsize, 0, 0)
    has_lines = left.adjacent_rows % line == 0 and left.adjacent_rows >= _MIN_PACKED_LINES * line
    if not (has_lines and tiles.width <= 2 * line and columns >= _MIN_PACKED_PANELS * tiles.width):
        # Packing the right operand is done again for each block of rows, so a block is as tall as can be.
        rows = round_up(_MAX_BLOCK_ROWS, tiles.max_rows)
        return _Blocking(Packing.RIGHT, arguments, rows, tiles.max_rows, 1, steps * tiles.width)
    rows, span = _PACKED_SIDE, math.ceil(min(columns, _PACKED_SIDE) / tiles.width)
    arguments = arguments._replace(
        packed_rows=binder.offset_table([rows // line, line], [(steps + 1) * line, 1]),
        packed_steps=binder.offset_table([steps], [line]),
    )
    return _Blocking(Packing.BOTH, arguments, rows, line, span, steps * tiles.width, rows * (steps + 1))


def _dot_product(left: Left, binder: Binder) -> DotProduct | None:
    return binder.dot_product if left.value.dtype == "uint8" else None


def on_rows(launch: Launch, first_rows: Array, rows: Array, columns: int) -> Launch:
    """A product of one part and one group, with a task for each of these ranges of rows, and all its columns."""
    task = Task._make(launch.tasks[0])._replace(first_row=first_rows, rows=rows, columns=columns)
    return launch._replace(tasks=task_table(task))


def repeat_product(launch: Launch, count: int, rows: int, b_bytes: int) -> Launch:
    """The same product `count` times, each so much further on in the table of rows and in the right operand."""
    stride = Task._make([0] * len(Task._fields))._replace(b=b_bytes, first_row=rows)
    tasks = launch.tasks + np.arange(count)[:, None, None] * np.array(stride)
    return launch._replace(tasks=tasks.reshape(-1, len(stride)))


def _even_block(total: int, limit: int, unit: int) -> int:
    return round_up(math.ceil(total / math.ceil(total / limit)), unit)
