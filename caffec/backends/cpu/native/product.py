"""The blocked product that matmul and the direct convolutions all come down to."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from caffec.backends.cpu.native.codegen.emitter import Emitter
from caffec.backends.cpu.native.codegen.values import Val, maximum, minimum, select
from caffec.backends.cpu.native.epilogue import Epilogue, EpilogueCode, bind_epilogue, row_unit
from caffec.backends.cpu.native.launch import Binder, Word, kernel_inputs, task_table
from caffec.backends.cpu.native.long_sums import CARRY_BYTES, RUN_TERMS, carry, carry_elements, place_in_run
from caffec.backends.cpu.native.margins import Repair, repair
from caffec.backends.cpu.native.packing import copy_rows
from caffec.backends.cpu.native.product_tasks import ROWS_TO_PAY_FOR_WEIGHTS, Grain, Work, cut_product
from caffec.backends.cpu.native.schedule import Launch
from caffec.backends.cpu.native.sparse_tiles import (
    CHUNK_STEPS,
    DENSE_ONLY,
    MIN_ROWS,
    SparseCall,
    SparseTiles,
    Survey,
    bind_sparse_tiles,
    survey_function,
)
from caffec.backends.cpu.native.tiles import BLOCK_BYTES, Prefetcher, TileCall, Tiles, bind_tiles, panel_width
from caffec.ir.graph import Node, Value
from caffec.ir.layout import round_up
from caffec.ir.target import LINE_BYTES
from caffec.ir.types import ITEMSIZES, Array

# The rows that are multiplied by a block of a panel stay in this part of the second-level cache.
_L2_SHARE_OF_ROWS = 4
_MAX_BLOCK_ROWS = 512
_SHORT_STEPS = 64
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
    survey: Word
    # A table of a function and its arguments, or 0.
    producer: Word
    a_row_bytes: Word
    # Where in scratch the rows are produced.
    a_offset: Word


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
    is_integer, left_size = left.value.dtype == "uint8", ITEMSIZES[left.value.dtype]
    tiles = bind_tiles(binder, width, binder.dot_product if is_integer else None)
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
        task = _Task(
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
    arguments = _Arguments(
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
    )
    scratch += block_rows * left.run if producer else 0
    function = product_function(binder, is_packed, width, epilogue)
    words = [*arguments, *sparse, tiles.functions, *epilogue_words]
    return binder.launch(function, words, np.concatenate(tables), scratch)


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
    return round_up(min(max(rows, ROWS_TO_PAY_FOR_WEIGHTS), _MAX_BLOCK_ROWS), tiles.max_rows)


class _Block(NamedTuple):
    """Some rows, by the panels from `column` on, over one block of steps."""

    first_row: Val
    rows: Val
    column: Val
    panels: Val
    number: Val
    first_step: Val
    steps: Val


class _Product:
    """Scratch holds the sums, then partial sums or a panel, what is carried, and the bitmap of sparse rows."""

    def __init__(self, k: Emitter, is_packed: bool, width: int, epilogue_code: EpilogueCode) -> None:
        words, task_words, self.sums = kernel_inputs(k)
        self.k, self.is_packed, self.width = k, is_packed, width
        self.arguments = arguments = words.record(_Arguments)
        self.task = task_words.record(_Task)
        self.sparse = words.record(SparseTiles)
        self.tiles = Tiles.read(k, words, width)
        self.epilogue = Epilogue(k, epilogue_code, words)
        # A product of no steps still has to store its zeros.
        self.blocks = maximum((self.task.steps + arguments.block_steps - 1) // arguments.block_steps, 1)
        self.sums_pitch = arguments.block_rows * (width * k.itemsize)
        self.spare = self.sums + self.sums_pitch * self.sparse.panels
        spare_bytes = self.spare - self.sums if is_packed else arguments.block_steps * (width * k.itemsize)
        self.carried = self.spare + spare_bytes
        carried_bytes = arguments.block_rows * self.sparse.panels * (width * CARRY_BYTES)
        self.bitmap = self.carried + select(self.blocks > RUN_TERMS, carried_bytes, 0)
        self.flag = k.stack(8)

    def run(self) -> None:
        k, task, arguments = self.k, self.task, self.arguments
        for first in k.range(0, task.rows, arguments.block_rows):
            top, rows = task.first_row + first, minimum(task.rows - first, arguments.block_rows)
            self.a = self._produce(top, rows) if self.is_packed else task.a
            is_sparse = self._survey(top, rows)
            span = select(is_sparse, self.sparse.panels, 1)
            for column in k.range(0, task.columns, span * self.width):
                panels = minimum(span, (task.columns - column + self.width - 1) // self.width)
                for number in k.range(0, self.blocks):
                    done = number * arguments.block_steps
                    steps = minimum(task.steps - done, arguments.block_steps)
                    self._multiply(_Block(top, rows, column, panels, number, task.first_step + done, steps), is_sparse)

    def _produce(self, first_row: Val, rows: Val) -> Val:
        """Gives the address of the left operand."""
        k, arguments = self.k, self.arguments
        a, task = self.sums + arguments.a_offset - first_row * arguments.a_row_bytes, k.stack(24)
        with k.when(arguments.producer.differs(0)):
            for place, word in enumerate([first_row, first_row + rows, a]):
                k.set_word(task, place, word)
            k.call(k.word(arguments.producer), arguments.producer + 8, task, 0)
        return select(arguments.producer.differs(0), a, self.task.a)

    def _survey(self, first_row: Val, rows: Val) -> Val:
        k, task, arguments = self.k, self.task, self.arguments
        k.set_word(self.flag, 0, 0)
        if self.is_packed:
            with k.when((self.sparse.max_density > 0) & (rows >= MIN_ROWS) & (task.steps > 0)):
                tables = arguments.a_rows + first_row * 4, rows, arguments.a_steps + task.first_step * 4, task.steps
                k.call(arguments.survey, *Survey(self.a, *tables, self.sparse.max_density, self.bitmap, self.flag))
        return k.word(self.flag).differs(0)

    def _panel(self, column: Val, step: Val) -> Val:
        """Of a packed right operand."""
        return self.k.advance(self.task.b, column // self.width * self.arguments.panel_size + step * self.width)

    def _multiply(self, block: _Block, is_sparse: Val) -> None:
        """Dense tiles take a block in one chunk of steps. The last chunk of the last block stores the results."""
        k, task, arguments = self.k, self.task, self.arguments
        b, b_steps = self.spare, arguments.b_steps + block.first_step * 4
        if not self.is_packed:
            columns = minimum(task.columns - block.column, self.width)
            copy_rows(k, k.advance(task.b, block.column), b_steps, block.steps, columns, b, self.tiles.width)
        chunk_steps = select(is_sparse, CHUNK_STEPS, arguments.block_steps)
        for done in k.range(0, maximum(block.steps, 1), chunk_steps):
            step, count = block.first_step + done, minimum(block.steps - done, chunk_steps)
            ends_block = done + count >= block.steps
            is_last = ends_block & (block.number + 1).equals(self.blocks)
            b = self._panel(block.column, step) if self.is_packed else b
            prefetcher = Prefetcher(k, self.tiles, b, count, block.rows)
            k.set_word(self.flag, 0, -1)
            for row, height in self.tiles.cover(k, block.rows):
                # A product of one chunk needs the sums of only one tile at a time.
                place = select(task.steps > chunk_steps, row * (self.width * k.itemsize), 0)
                with k.when(ends_block):
                    self._prefetch_results(block, row, height)
                rows, steps = arguments.a_rows + (block.first_row + row) * 4, arguments.a_steps + step * 4
                ahead = prefetcher.next() if self.is_packed else self._next_of_left(rows, step + count)
                if not self.is_packed:
                    self._prefetch_right(block, row, height)
                call = TileCall(self.a, rows, steps, count, b, self.sums + place, place_in_run(block.number), *ahead)
                with k.when(is_sparse ^ 1):
                    self.tiles.run(k, height, call)
                if self.is_packed:
                    with k.when(is_sparse):
                        self._run_sparse(block, call, row, height, done)
                with k.when(ends_block):
                    self._finish(block, call, row, height, is_last)

    def _next_of_left(self, rows: Val, step: Val) -> tuple[Val, Val]:
        k, task = self.k, self.task
        following = k.offset(self.arguments.a_steps, minimum(step, task.first_step + task.steps - 1))
        return k.advance(task.a, k.offset(rows, 0) + following), self.arguments.a_bytes_per_step

    def _prefetch_right(self, block: _Block, row: Val, height: Val) -> None:
        """This tile's share of what the next block will pack."""
        k, task, following = self.k, self.task, block.first_step + block.steps
        first, stop = (following + each * block.steps // block.rows for each in (row, row + height))
        for step in k.range(first, minimum(stop, task.first_step + task.steps)):
            start = k.advance(task.b, block.column + k.offset(self.arguments.b_steps, step))
            for offset in range(0, self.width * k.itemsize, LINE_BYTES):
                k.prefetch(start + offset, level=2)

    def _run_sparse(self, block: _Block, dense: TileCall, row: Val, height: Val, done: Val) -> None:
        """`done` counts the steps of the block that earlier chunks have taken."""
        k, chunk = self.k, (block.first_step - self.task.first_step + done) // CHUNK_STEPS
        partial, ends_block = dense.sums + (self.spare - self.sums), done + dense.count >= block.steps
        max_rows = k.target.tile_rows(self.width // k.lanes)
        call = SparseCall(
            k.advance(dense.a, k.offset(dense.steps, 0)),
            dense.rows,
            height,
            self.bitmap + (chunk * block.rows + row) * 8,
            k.integer(-1).shift_in_zeros(CHUNK_STEPS - dense.count),
            self.flag,
            dense.b,
            self.arguments.panel_size * k.itemsize,
            select(done > 0, partial, 0),
            select(ends_block & dense.accumulate.differs(0), dense.sums, 0),
            select(ends_block, dense.sums, partial),
            self.sums_pitch,
            dense.prefetch_from,
            (dense.count * dense.bytes_per_step + max_rows * LINE_BYTES - 1) // (max_rows * LINE_BYTES),
        )
        k.call(k.word(self.sparse.functions, block.panels), *call)

    def _prefetch_results(self, block: _Block, row: Val, height: Val) -> None:
        """Each block takes a share of the rows, since a long burst would stall the tile."""
        task, first = self.task, block.first_row + row
        # A short tile ends before its own results could arrive, so it fetches the next one's.
        first = select(task.steps > _SHORT_STEPS, first, minimum(first + height, task.first_row + task.rows - height))
        for panel in self.k.range(0, block.panels):
            for each in self.k.range(first + (self.blocks - 1 - block.number), first + height, self.blocks):
                self.epilogue.prefetch_row(each, self.task.first_column + block.column + panel * self.width, self.width)

    def _finish(self, block: _Block, call: TileCall, row: Val, height: Val, is_last: Val) -> None:
        k, task, width = self.k, self.task, self.width
        for panel in k.range(0, block.panels):
            sums, column = call.sums + panel * self.sums_pitch, block.column + panel * width
            carried = self.carried + (panel * self.arguments.block_rows + row) * (width * CARRY_BYTES)
            carry(k, [sums], carried, height * width, block.number, self.blocks)
            with k.when(is_last):
                if self.is_packed:
                    steps, b = self.arguments.a_steps + task.first_step * 4, self._panel(column, task.first_step)
                    margins = self.arguments.a_margins
                    repair(k, Repair(margins, self.a, call.rows, height, steps, task.steps, b, self.tiles.width, sums))
                columns = minimum(task.columns - column, width)
                self.epilogue.store_tile(
                    block.first_row + row, height, task.first_column + column, columns, sums, width
                )


def _product_kernel(k: Emitter, is_packed: bool, width: int, epilogue_code: EpilogueCode) -> None:
    _Product(k, is_packed, width, epilogue_code).run()
