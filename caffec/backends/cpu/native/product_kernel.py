"""The kernel of the blocked product: a task takes blocks of rows by blocks of panels, tile by tile."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import NamedTuple

from caffec.backends.cpu.native import depthwise
from caffec.backends.cpu.native.codegen.emitter import Emitter, Index
from caffec.backends.cpu.native.codegen.values import Val, maximum, minimum, select
from caffec.backends.cpu.native.epilogue import Epilogue, EpilogueCode
from caffec.backends.cpu.native.launch import Binder, Word, kernel_inputs
from caffec.backends.cpu.native.long_sums import CARRY_BYTES, RUN_TERMS, carry, place_in_run
from caffec.backends.cpu.native.margins import Repair, repair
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
    block_rows: Word
    block_steps: Word
    # So many panels have sums at a time.
    span: Word
    # Where in scratch a block of the left operand is produced or packed.
    a_offset: Word
    # 1 if the result is in a ring, and else 0.
    fills_ring: Word


class PackedArguments(NamedTuple):
    """Those that follow, if the right operand is packed."""

    a_margins: Word
    # The elements in one whole panel.
    panel_size: Word
    survey: Word
    # A table of a function and its arguments, or 0.
    producer: Word
    # The elements and the bytes of a row that it makes.
    a_row: Word
    a_row_bytes: Word
    # A function, or 0.
    strip: Word
    # 1 if the rows of the left operand are to be prefetched, and else 0.
    prefetches_rows: Word
    # The `Tiles.functions` for a last panel that is not full.
    last_tiles: Word


class UnpackedArguments(NamedTuple):
    """Those that follow, if it is not."""

    b_steps: Word
    a_bytes_per_step: Word
    # If the left operand is packed on the fly too, the tables of one block of it; and else 0.
    packed_rows: Word
    packed_steps: Word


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


def _product_kernel(k: Emitter, is_packed: bool, width: int, epilogue_code: EpilogueCode) -> None:
    (_PackedProduct if is_packed else _UnpackedProduct)(k, width, epilogue_code).run()


class _Block(NamedTuple):
    """Some rows, by the panels from `column` on, over one block of steps."""

    first_row: Val
    rows: Val
    column: Val
    panels: Val
    number: Val
    first_step: Val
    steps: Val
    # The first panel's place in its span.
    slot: Index = 0


class _Product(ABC):
    """Scratch holds the sums of a span, then as much again to spare, and then what is carried."""

    def __init__(self, k: Emitter, width: int, epilogue_code: EpilogueCode) -> None:
        words, task_words, self.sums = kernel_inputs(k)
        self.k, self.width, self.task = k, width, task_words.record(Task)
        self.arguments = arguments = words.record(Arguments)
        self.tiles, self.queue = Tiles.read(k, words, width), PrefetchQueue(k, width)
        self.epilogue_words, self.shift = words.address, self.sums * arguments.fills_ring
        self.epilogue = Epilogue(k, epilogue_code, words, self.shift)
        # What is left for a subclass to read.
        self.words = words
        # A product of no steps still has to store its zeros.
        self.blocks = maximum((self.task.steps + arguments.block_steps - 1) // arguments.block_steps, 1)
        self.sums_pitch = arguments.block_rows * (width * k.itemsize)
        self.spare = self.sums + self.sums_pitch * arguments.span

    @property
    @abstractmethod
    def carried(self) -> Val: ...

    @abstractmethod
    def multiply_rows(self, first_row: Val, rows: Val) -> None: ...

    def run(self) -> None:
        task, block_rows = self.task, self.arguments.block_rows
        for first in self.k.range(0, task.rows, block_rows):
            self.multiply_rows(task.first_row + first, minimum(task.rows - first, block_rows))

    def blocks_of(self, first_row: Val, rows: Val, span: Val) -> Iterator[_Block]:
        k, task, block_steps = self.k, self.task, self.arguments.block_steps
        for column in k.range(0, task.columns, span * self.width):
            panels = minimum(span, (task.columns - column + self.width - 1) // self.width)
            for number in k.range(0, self.blocks):
                steps = minimum(task.steps - number * block_steps, block_steps)
                yield _Block(first_row, rows, column, panels, number, task.first_step + number * block_steps, steps)

    def sums_of(self, block: _Block, row: Val, steps_at_once: Val) -> Val:
        """A product that is done in one go needs the sums of only one tile at a time."""
        place = self.sums_pitch * block.slot + row * (self.width * self.k.itemsize)
        return self.sums + select(self.task.steps > steps_at_once, place, 0)

    def prefetch_results(self, block: _Block, row: Val, height: Val) -> None:
        """Each block of steps takes a share of the rows."""
        task, first = self.task, block.first_row + row
        # A short tile ends before its own results could arrive, so it fetches the next one's.
        first = select(task.steps > _SHORT_STEPS, first, minimum(first + height, task.first_row + task.rows - height))
        for panel in self.k.range(0, block.panels):
            column = task.first_column + block.column + panel * self.width
            for each in self.k.range(first + (self.blocks - 1 - block.number), first + height, self.blocks):
                self.epilogue.prefetch_row(each, column, self.width, self.queue)

    def finish(self, block: _Block, row: Val, height: Val, first_sums: Val) -> None:
        """Call it when a tile has been through a block. After the last, it stores the results."""
        k, task, width = self.k, self.task, self.width
        for panel in k.range(0, block.panels):
            sums, column = first_sums + panel * self.sums_pitch, block.column + panel * width
            carried = self.carried + ((panel + block.slot) * self.arguments.block_rows + row) * (width * CARRY_BYTES)
            carry(k, [sums], carried, height * width, block.number, self.blocks)
            with k.when((block.number + 1).equals(self.blocks)):
                first, columns = block.first_row + row, minimum(task.columns - column, width)
                self.repair(first, height, column, sums)
                self.epilogue.store_tile(first, height, task.first_column + column, columns, sums, width)

    def repair(self, first_row: Val, height: Val, column: Val, sums: Val) -> None:  # noqa: B027 (most need none)
        """The last word on a tile's sums."""


class _PackedProduct(_Product):
    """The spare scratch holds the partial sums of sparse tiles, and their bitmap follows what is carried."""

    def __init__(self, k: Emitter, width: int, epilogue_code: EpilogueCode) -> None:
        super().__init__(k, width, epilogue_code)
        self.own, self.sparse = self.words.record(PackedArguments), self.words.record(SparseTiles)
        carried_bytes = self.arguments.block_rows * self.arguments.span * (width * CARRY_BYTES)
        self.bitmap = self.carried + select(self.blocks > RUN_TERMS, carried_bytes, 0)
        self.flag = k.stack(8)

    @property
    def carried(self) -> Val:
        return self.k.advance(self.spare, self.arguments.block_rows * self.arguments.span * self.width)

    def multiply_rows(self, first_row: Val, rows: Val) -> None:
        self.a = self._produce(first_row, rows)
        is_sparse = self._survey(first_row, rows)
        for block in self.blocks_of(first_row, rows, select(is_sparse, self.arguments.span, 1)):
            self._multiply(block, is_sparse)

    def repair(self, first_row: Val, height: Val, column: Val, sums: Val) -> None:
        task, arguments = self.task, self.arguments
        tables = arguments.a_rows + first_row * 4, height, arguments.a_steps + task.first_step * 4, task.steps
        b = self._panel(column, task.first_step)
        repair(self.k, Repair(self.own.a_margins, self.a, *tables, b, self.tiles.width, sums))

    def _produce(self, first_row: Val, rows: Val) -> Val:
        """Gives the address of the left operand."""
        k, producer = self.k, self.own.producer
        a = self.sums + self.arguments.a_offset - first_row * self.own.a_row_bytes
        words = depthwise.Task(first_row, first_row + rows, shift=a, first_channel=0, stop_channel=self.own.a_row)
        task = k.stack(8 * len(words))
        with k.when(producer.differs(0)):
            for place, word in enumerate(words):
                k.set_word(task, place, word)
            k.call(k.word(producer), producer + 8, task, self.sums)
        return select(producer.differs(0), a, self.task.a)

    def _survey(self, first_row: Val, rows: Val) -> Val:
        k, task, arguments = self.k, self.task, self.arguments
        k.set_word(self.flag, 0, 0)
        with k.when((self.sparse.max_density > 0) & (rows >= MIN_ROWS) & (task.steps > 0)):
            tables = arguments.a_rows + first_row * 4, rows, arguments.a_steps + task.first_step * 4, task.steps
            k.call(self.own.survey, *Survey(self.a, *tables, self.sparse.max_density, self.bitmap, self.flag))
        return k.word(self.flag).differs(0)

    def _panel(self, column: Val, step: Val) -> Val:
        return self.k.advance(self.task.b, column // self.width * self.own.panel_size + step * self.width)

    def _multiply(self, block: _Block, is_sparse: Val) -> None:
        """Dense tiles take a block in one chunk of steps."""
        k, arguments = self.k, self.arguments
        chunk_steps = select(is_sparse, CHUNK_STEPS, arguments.block_steps)
        is_full = block.column + self.width <= self.task.columns
        tiles = self.tiles._replace(functions=select(is_full, self.tiles.functions, self.own.last_tiles))
        for done in k.range(0, maximum(block.steps, 1), chunk_steps):
            step, count = block.first_step + done, minimum(block.steps - done, chunk_steps)
            b, ends_block = self._panel(block.column, step), done + count >= block.steps
            prefetcher = Prefetcher(k, self.tiles, b, count, block.rows)
            k.set_word(self.flag, 0, -1)
            for row, height in self.tiles.cover(k, block.rows, self._run_strip(block, b, prefetcher, is_sparse)):
                rows, steps = arguments.a_rows + (block.first_row + row) * 4, arguments.a_steps + step * 4
                self.queue.begin(select(is_sparse, 0, count))
                with k.when(ends_block):
                    self.prefetch_results(block, row, height)
                self._prefetch_left(block, row + height, height, steps, count)
                sums, ahead = self.sums_of(block, row, chunk_steps), (*prefetcher.next(), *self.queue.entries())
                call = TileCall(self.a, rows, steps, count, b, sums, place_in_run(block.number), *ahead)
                with k.when(is_sparse ^ 1):
                    tiles.run(k, height, call)
                with k.when(is_sparse):
                    self._run_sparse(block, call, row, height, done)
                with k.when(ends_block):
                    self.finish(block, row, height, sums)

    def _run_strip(self, block: _Block, b: Val, prefetcher: Prefetcher, is_sparse: Val) -> Val:
        """Gives the number of rows that it has done. It leaves a whole tile for a thin last one to share with."""
        k, task, arguments = self.k, self.task, self.arguments
        height: Val = self.tiles.max_rows
        rest = block.rows % height
        tiles = maximum(block.rows // height - select((rest > 0) & (rest * 2 <= height), 1, 0), 0)
        tiles = select(is_sparse | self.own.strip.equals(0), 0, tiles)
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
                self.shift,
                task.first_row + task.rows - 1,
                *prefetcher.next(tiles),
            )
            k.call(self.own.strip, *call)
        return tiles * height

    def _prefetch_left(self, block: _Block, row: Val, height: Val, steps: Val, count: Val) -> None:
        """A tile's rows, if they are read for the first time."""
        k, first = self.k, block.first_row + row
        with k.when(self.own.prefetches_rows.differs(0) & block.column.equals(0)):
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
            self.own.panel_size * k.itemsize,
            select(done > 0, partial, 0),
            select(ends_block & dense.accumulate.differs(0), dense.sums, 0),
            select(ends_block, dense.sums, partial),
            self.sums_pitch,
            dense.prefetch_from,
            (dense.count * dense.bytes_per_step + max_rows * LINE_BYTES - 1) // (max_rows * LINE_BYTES),
        )
        k.call(k.word(self.sparse.functions, block.panels), *call)


class _UnpackedProduct(_Product):
    """The spare scratch holds one block of a panel."""

    def __init__(self, k: Emitter, width: int, epilogue_code: EpilogueCode) -> None:
        super().__init__(k, width, epilogue_code)
        self.own = self.words.record(UnpackedArguments)

    @property
    def carried(self) -> Val:
        return self.k.advance(self.spare, self.arguments.block_steps * self.width)

    def multiply_rows(self, first_row: Val, rows: Val) -> None:
        k, arguments, own = self.k, self.arguments, self.own
        packs_left = own.packed_rows.differs(0)
        for block in self.blocks_of(first_row, rows, arguments.span):
            with k.when(packs_left):
                self._pack_left(block)
            left = (
                select(packs_left, self.sums + arguments.a_offset, self.task.a),
                select(packs_left, own.packed_rows, arguments.a_rows + first_row * 4),
                select(packs_left, own.packed_steps, arguments.a_steps + block.first_step * 4),
            )
            for slot in k.range(0, block.panels):
                self._multiply(block, slot, *left)

    def _pack_left(self, block: _Block) -> None:
        """The rows lie side by side. A line of them at each step makes a panel, and panels lie one more line apart."""
        k, arguments, line = self.k, self.arguments, LINE_BYTES // self.k.itemsize
        source = k.advance(self.task.a, k.offset(arguments.a_rows, block.first_row))
        for step in k.range(0, block.steps):
            start = k.advance(source, k.offset(arguments.a_steps, block.first_step + step))
            for row in k.range(0, block.rows, line):
                place = row * (arguments.block_steps + 1) + step * line
                for lane in range(0, line, k.lanes):
                    k.store(self.sums + arguments.a_offset, place + lane, k.load(start, row + lane))

    def _pack_right(self, block: _Block) -> None:
        """The tiles before have prefetched it."""
        k, columns = self.k, minimum(self.task.columns - block.column, self.width)
        source, steps = k.advance(self.task.b, block.column), self.own.b_steps + block.first_step * 4

        def copy(is_whole: bool) -> None:
            for step in k.range(0, block.steps):
                start = k.advance(source, k.offset(steps, step))
                for column in range(0, self.width, k.lanes):
                    mask = None if is_whole else k.first_lanes(columns - column)
                    k.store(self.spare, step * self.width + column, k.load(start, column, mask))

        with k.when(columns.equals(self.width)):
            copy(True)
        with k.when(columns.differs(self.width)):
            copy(False)

    def _multiply(self, span: _Block, slot: Val, a: Val, rows: Val, steps: Val) -> None:
        """By one panel of the span."""
        k, task, b = self.k, self.task, self.spare
        block = span._replace(column=span.column + slot * self.width, panels=k.integer(1), slot=slot)
        self._pack_right(block)
        is_last = (slot + 1).equals(span.panels)
        next_step = select(is_last, block.first_step + block.steps, block.first_step)
        next_column = select(is_last, span.column, block.column + self.width)
        for row, height in self.tiles.cover(k, block.rows):
            self.queue.begin(block.steps)
            self.prefetch_results(block, row, height)
            self._prefetch_right(block, row, height, next_step, next_column)
            # The last panel's tiles fetch their rows of the next block.
            following = k.offset(self.arguments.a_steps, minimum(next_step, task.first_step + task.steps - 1))
            left = k.advance(task.a, k.offset(self.arguments.a_rows, block.first_row + row) + following)
            ahead = left, select(is_last, self.own.a_bytes_per_step, 0), *self.queue.entries()
            sums = self.sums_of(block, row, self.arguments.block_steps)
            call = TileCall(a, rows + row * 4, steps, block.steps, b, sums, place_in_run(block.number), *ahead)
            self.tiles.run(k, height, call)
            self.finish(block, row, height, sums)

    def _prefetch_right(self, block: _Block, row: Val, height: Val, first_step: Val, column: Val) -> None:
        """This tile's share of what is packed next."""
        k, task = self.k, self.task
        first, stop = (first_step + each * block.steps // block.rows for each in (row, row + height))
        for step in k.range(first, minimum(stop, task.first_step + task.steps)):
            self.queue.push(k.advance(task.b, column + k.offset(self.own.b_steps, step)), self.width * k.itemsize)
