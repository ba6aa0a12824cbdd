"""How coarse kernels store their results: through the fused formula, if there is one.

A result is seen as rows (pixels, or rows of a matrix) of contiguous columns (channels). Each operand has a table
of where its rows start, so it may be a broadcast, a part of a Concat or the inside of a padded image.
"""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np

from caffec.backends.cpu.native.codegen.conversions import convert
from caffec.backends.cpu.native.codegen.emitter import Emitter, Index, Mask, Variable
from caffec.backends.cpu.native.codegen.formulas import render
from caffec.backends.cpu.native.codegen.values import HELD_AS, Val
from caffec.backends.cpu.native.launch import Binder, Words, offsets
from caffec.backends.cpu.native.prefetching import PrefetchQueue, prefetch_bytes
from caffec.ir.formula import IDENTITY, Formula
from caffec.ir.graph import Node, Value
from caffec.ir.opset import AccumulatingMap
from caffec.ir.types import ITEMSIZES, Array

# Takes a column, a vector of results and its mask.
Store = Callable[[Index, Val, Mask], None]


class Operand(NamedTuple):
    varies_by_row: bool
    varies_by_column: bool
    dtype: str


class EpilogueCode(NamedTuple):
    formula: Formula
    # Those that it reads, and then the results.
    operands: tuple[Operand, ...]
    # So many of the results are those of an `AccumulatingMap`.
    accumulators: int


def _row_strides(node: Node, value: Value) -> list[int]:
    return [value.layout.strides[axis] for axis in node.outputs[0].layout.order[:-1]]


def epilogue_code(node: Node) -> EpilogueCode:
    column_axis = node.outputs[0].layout.order[-1]
    operands = [
        Operand(any(_row_strides(node, value)), value.layout.strides[column_axis] != 0, value.dtype)
        for value in node.epilogue_inputs
    ]
    operands += [Operand(True, True, value.dtype) for value in node.outputs]
    return EpilogueCode((node.epilogue or IDENTITY).code(), tuple(operands), _accumulators(node))


def _accumulators(node: Node) -> int:
    return node.tail[-1].op.accumulators if node.tail and isinstance(node.tail[-1].op, AccumulatingMap) else 0


def row_unit(node: Node) -> int:
    """A task must begin at a multiple of so many rows, and store the rows of each column in order."""
    return AccumulatingMap.BLOCK if _accumulators(node) else 1


def bind_epilogue(node: Node, binder: Binder, row_order: Array | None = None) -> tuple[EpilogueCode, list[int]]:
    """The kernel's parameter, and its last arguments. `row_order` lists the rows as the kernel numbers them."""
    result = node.outputs[0]
    sizes = [result.shape[axis] for axis in result.layout.order[:-1]]
    words = [binder.constants((node.epilogue or IDENTITY).constants)]
    stored = len(node.outputs) - _accumulators(node)
    for value in [*node.epilogue_inputs, *node.outputs[:stored]]:
        strides = _row_strides(node, value)
        if not any(strides):
            table = 0
        elif lines := binder.ring_lines(value):
            starts = np.arange(sizes[1], dtype=np.int32) % lines * strides[1]
            table = binder.table(np.tile(np.add.outer(starts, offsets(sizes[2:], strides[2:])), (sizes[0], 1)))
        elif row_order is None:
            table = binder.offset_table(sizes, strides)
        else:
            table = binder.table(offsets(sizes, strides)[row_order])
        words += [binder.address(value), table]
    words += [word for value in node.outputs[stored:] for word in (binder.address(value), value.layout.strides[0])]
    return epilogue_code(node), words


class Epilogue:
    def __init__(self, k: Emitter, code: EpilogueCode, arguments: Words, shift: Index = 0) -> None:
        """The last result lies `shift` bytes from where the arguments say."""
        self._k, self._formula, self._constants = k, code.formula, arguments.next()
        # Each operand's address, and its table; or for an accumulator, the stride between blocks.
        words = [arguments.take(2) for _ in code.operands]
        words[-1][0] += shift
        split = len(words) - code.accumulators
        self._operands, self._words, self._accumulators = code.operands[:split], words[:split], words[split:]
        self._inputs = len(words) - len(code.formula.results)

    def row(self, row: Val, first_column: Index = 0) -> Store:
        """What stores the results of this row, with columns counted from `first_column`. There are no accumulators."""
        addresses, constants = self._addresses(row, first_column), self._load_constants()

        def store(column: Index, result: Val, mask: Mask) -> None:
            self._store(addresses, constants, {}, column, [result], mask)

        return store

    @contextmanager
    def rows(
        self, first_row: Val, first_column: Index, mask: Mask, vectors: int = 1
    ) -> Iterator[Callable[[Val, Sequence[Val]], None]]:
        """What stores so many vectors of each row, in order. What rows share or carry stays in registers meanwhile."""
        k, constants = self._k, self._load_constants()
        columns = range(0, vectors * k.lanes, k.lanes)
        operands = list(enumerate(zip(self._operands, self._addresses(k.integer(0), first_column), strict=True)))
        shared = [
            {place: self._load(x, address, column, mask) for place, (x, address) in operands if not x.varies_by_row}
            for column in columns
        ]
        accumulators = _Accumulators(k, self._accumulators, first_row, first_column, columns, mask)

        def store(row: Val, results: Sequence[Val]) -> None:
            addresses = self._addresses(row, first_column)
            accumulators.advance(
                [
                    self._store(addresses, constants, loaded, column, [result, *carried], mask)
                    for column, loaded, result, carried in zip(
                        columns, shared, results, accumulators.read(), strict=True
                    )
                ]
            )

        yield store
        accumulators.suspend()

    def store_tile(self, first_row: Val, rows: Val, first_column: Val, columns: Val, source: Val, width: int) -> None:
        """Store results that lie at `source`, in rows of `width`. For so many columns, the loop is unrolled."""
        k = self._k

        def store_columns(start: Index, mask: Mask, vectors: int) -> None:
            with self.rows(first_row, first_column + start, mask, vectors) as store:
                for row in k.range(0, rows):
                    line = k.advance(source, row * width + start)
                    store(first_row + row, [k.load(line, vector * k.lanes) for vector in range(vectors)])

        with k.when(columns.equals(width)):
            store_columns(0, None, width // k.lanes)
        with k.when(columns.differs(width)):
            for start, mask in k.vectors(columns):
                store_columns(start, mask, 1)

    def prefetch_row(self, row: Val, first_column: Val, columns: int, queue: PrefetchQueue | None = None) -> None:
        """Fetch what storing these results will read and write: at once, or by way of a queue."""
        for place, (address, x) in enumerate(zip(self._addresses(row, first_column), self._operands, strict=True)):
            if x.varies_by_row and x.varies_by_column:
                if queue:
                    queue.push(address, columns * ITEMSIZES[x.dtype])
                else:
                    prefetch_bytes(self._k, address, columns * ITEMSIZES[x.dtype], writes=place >= self._inputs)

    def _load_constants(self) -> list[Val]:
        return [self._k.splat(self._k.scalar(self._constants, index)) for index in range(len(self._formula.constants))]

    def _load(self, operand: Operand, address: Val, column: Index, mask: Mask) -> Val:
        k, element = self._k, HELD_AS[operand.dtype]
        if operand.varies_by_column:
            held = k.load(address, column, mask, element)
        else:
            held = k.splat(k.scalar(address, 0, element))
        return convert(held, operand.dtype, k.dtype)

    def _store(
        self,
        addresses: list[Val],
        constants: list[Val],
        loaded: Mapping[int, Val],
        column: Index,
        given: Sequence[Val],
        mask: Mask,
    ) -> list[Val]:
        """`given` are the formula's first operand, and its last ones. Gives the accumulators."""
        k, split = self._k, self._inputs
        inputs = [
            loaded[place] if place in loaded else self._load(self._operands[place], addresses[place], column, mask)
            for place in range(split)
        ]
        results = render(k, self._formula, [given[0], *inputs, *given[1:]], constants)
        for address, operand, value in zip(addresses[split:], self._operands[split:], results, strict=False):
            k.store(address, column, convert(value, k.dtype, operand.dtype), mask)
        return results[len(addresses) - split :]

    def _addresses(self, row: Val, column: Index) -> list[Val]:
        k, addresses = self._k, []
        for (address, table), operand in zip(self._words, self._operands, strict=True):
            offset = k.integer(column if operand.varies_by_column else 0)
            if operand.varies_by_row:
                offset += k.offset(table, row)
            addresses.append(k.advance(address, offset, HELD_AS[operand.dtype]))
        return addresses


class _Accumulators:
    """An `AccumulatingMap`'s, for some vectors of columns. They are stored only where a block or a run ends."""

    def __init__(
        self, k: Emitter, words: Sequence[Sequence[Val]], row: Val, first_column: Index, columns: range, mask: Mask
    ) -> None:
        self._k, self._words, self._first_column, self._columns, self._mask = k, words, first_column, columns, mask
        self._block, self._earlier = k.variable(row // AccumulatingMap.BLOCK), k.variable(row % AccumulatingMap.BLOCK)
        self._held = [[k.variable(k.filled(0)) for _ in words] for _ in columns]
        with k.when(self._earlier.value > 0):
            for variable, address in self._places():
                variable.value = k.load(address, 0, mask)

    def read(self) -> list[list[Val]]:
        """For each vector, the formula's last operands."""
        k = self._k
        place = [k.splat((self._earlier.value + 1).cast("sitofp", k.real))] if self._words else []
        return [[*(each.value for each in held), *place] for held in self._held]

    def advance(self, values: Sequence[Sequence[Val]]) -> None:
        """Go on to the next row."""
        if not self._words:
            return
        for variable, value in zip(itertools.chain(*self._held), itertools.chain(*values), strict=True):
            variable.value = value
        self._earlier.value += 1
        with self._k.when(self._earlier.value.equals(AccumulatingMap.BLOCK)):
            self.suspend()
            self._block.value, self._earlier.value = self._block.value + 1, self._k.integer(0)
            for variable in itertools.chain(*self._held):
                variable.value = self._k.filled(0)

    def suspend(self) -> None:
        with self._k.when(self._earlier.value > 0):
            for variable, address in self._places():
                self._k.store(address, 0, variable.value, self._mask)

    def _places(self) -> Iterator[tuple[Variable, Val]]:
        for column, held in zip(self._columns, self._held, strict=True):
            for variable, (address, stride) in zip(held, self._words, strict=True):
                yield variable, self._k.advance(address, self._block.value * stride + self._first_column + column)
