"""The kernel of the blocked product: a task takes blocks of rows by blocks of panels, tile by tile."""

from typing import NamedTuple

from caffec.backends.cpu.native.codegen.emitter import Emitter
from caffec.backends.cpu.native.codegen.values import Val, maximum, minimum, select
from caffec.backends.cpu.native.epilogue import Epilogue, EpilogueCode
from caffec.backends.cpu.native.launch import Binder, Word, kernel_inputs
from caffec.backends.cpu.native.long_sums import CARRY_BYTES, RUN_TERMS, carry, place_in_run
from caffec.backends.cpu.native.margins import Repair, repair
from caffec.backends.cpu.native.packing import copy_rows
from caffec.backends.cpu.native.prefetching import PrefetchQueue
from caffec.backends.cpu.native.sparse_tiles import (
    CHUNK_STEPS,
    MIN_ROWS,
    SparseCall,
    SparseTiles,
    Survey,
)
from caffec.backends.cpu.native.strips import StripCall
from caffec.backends.cpu.native.tiles import Prefetcher, TileCall, Tiles
from caffec.ir.target import LINE_BYTES

_SHORT_STEPS = 64


class Arguments(NamedTuple):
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
    # A function, or 0.
    strip: Word
    # 1 if the rows of a packed product's left operand are to be prefetched, and else 0.
    prefetches_rows: Word


class Task(NamedTuple):
    a: Word
    b: Word
    first_row: Word
    rows: Word
    first_step: Word
    steps: Word
    first_column: Word
    columns: Word


def product_function(binder: Binder, is_packed: bool, width: int, epilogue: EpilogueCode) -> int:
    return binder.function(_product_kernel, is_packed, width, epilogue)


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
        self.arguments = arguments = words.record(Arguments)
        self.task = task_words.record(Task)
        self.sparse = words.record(SparseTiles)
        self.tiles = Tiles.read(k, words, width)
        self.epilogue_words = words.address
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
        self.queue = PrefetchQueue(k, width)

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
            for row, height in self.tiles.cover(k, block.rows, self._run_strip(block, b, prefetcher, is_sparse)):
                # A product of one chunk needs the sums of only one tile at a time.
                place = select(task.steps > chunk_steps, row * (self.width * k.itemsize), 0)
                self.queue.begin(select(is_sparse, 0, count))
                with k.when(ends_block):
                    self._prefetch_results(block, row, height)
                rows, steps = arguments.a_rows + (block.first_row + row) * 4, arguments.a_steps + step * 4
                ahead = prefetcher.next() if self.is_packed else self._next_of_left(rows, step + count)
                if self.is_packed:
                    self._prefetch_left(block, row, height, steps, count)
                else:
                    self._prefetch_right(block, row, height)
                call = TileCall(
                    self.a,
                    rows,
                    steps,
                    count,
                    b,
                    self.sums + place,
                    place_in_run(block.number),
                    *ahead,
                    *self.queue.entries(),
                )
                with k.when(is_sparse ^ 1):
                    self.tiles.run(k, height, call)
                if self.is_packed:
                    with k.when(is_sparse):
                        self._run_sparse(block, call, row, height, done)
                with k.when(ends_block):
                    self._finish(block, call, row, height, is_last)

    def _run_strip(self, block: _Block, b: Val, prefetcher: Prefetcher, is_sparse: Val) -> Val:
        """Gives the number of rows that it has done. It leaves a whole tile for a thin last one to share with."""
        k, task, arguments = self.k, self.task, self.arguments
        height: Val = self.tiles.max_rows
        if not self.is_packed:
            return k.integer(0)
        rest = block.rows % height
        tiles = maximum(block.rows // height - select((rest > 0) & (rest * 2 <= height), 1, 0), 0)
        tiles = select(is_sparse | arguments.strip.equals(0), 0, tiles)
        with k.when(tiles > 0):
            call = StripCall(
                self.a,
                arguments.a_rows,
                block.first_row,
                block.first_row + tiles * height,
                arguments.a_steps + block.first_step * 4,
                block.steps,
                b,
                task.first_column + block.column,
                minimum(task.columns - block.column, self.width),
                self.epilogue_words,
                task.first_row + task.rows - 1,
                *prefetcher.next(tiles),
            )
            k.call(arguments.strip, *call)
        return tiles * height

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
            self.queue.push(start, self.width * k.itemsize)

    def _prefetch_left(self, block: _Block, row: Val, height: Val, steps: Val, count: Val) -> None:
        """The next tile's rows, while they are read for the first time."""
        k, first = self.k, block.first_row + row + height
        with k.when(self.arguments.prefetches_rows.differs(0) & block.column.equals(0)):
            for each in k.range(first, minimum(first + height, self.task.first_row + self.task.rows)):
                start = k.advance(self.a, k.offset(self.arguments.a_rows, each) + k.offset(steps, 0))
                self.queue.push(start, count * k.itemsize)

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
        """Each block takes a share of the rows."""
        task, first = self.task, block.first_row + row
        # A short tile ends before its own results could arrive, so it fetches the next one's.
        first = select(task.steps > _SHORT_STEPS, first, minimum(first + height, task.first_row + task.rows - height))
        for panel in self.k.range(0, block.panels):
            for each in self.k.range(first + (self.blocks - 1 - block.number), first + height, self.blocks):
                self.epilogue.prefetch_row(
                    each, self.task.first_column + block.column + panel * self.width, self.width, self.queue
                )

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
