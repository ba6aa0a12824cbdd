"""How coarse kernels store their results: through the fused formula, if there is one.

A result is seen as rows (pixels, or rows of a matrix) of contiguous columns (channels). Each operand has a table
of where its rows start, so it may be a broadcast, a part of a Concat or the inside of a padded image.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from caffec.backends.cpu.native.codegen.conversions import convert
from caffec.backends.cpu.native.codegen.emitter import Emitter, Index, Mask
from caffec.backends.cpu.native.codegen.formulas import render
from caffec.backends.cpu.native.codegen.values import HELD_AS, Val, select
from caffec.backends.cpu.native.launch import Binder, Words, offsets
from caffec.ir.formula import IDENTITY, Formula
from caffec.ir.graph import Node, Value
from caffec.ir.opset import AccumulatingMap
from caffec.ir.target import LINE_BYTES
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
        constants = arguments.next()
        self._k, self._formula = k, code.formula
        self._operands = code.operands
        self._first_accumulator = len(code.operands) - code.accumulators
        self._constants = constants
        # Each operand's address, and its table; or for an accumulator, the stride between blocks.
        self._words = [arguments.take(2) for _ in self._operands]
        self._words[-1][0] += shift

    def row(self, row: Val, first_column: Index = 0) -> Store:
        """What stores the results of this row, with columns counted from `first_column`."""
        addresses, constants = self._addresses(row, first_column), self._load_constants()

        def store(column: Index, result: Val, mask: Mask) -> None:
            self._store(row, addresses, constants, {}, column, result, mask)

        return store

    def rows(
        self, first_column: Index, mask: Mask, vectors: int = 1, first_row: Val | None = None
    ) -> Callable[[Val, Sequence[Val]], None]:
        """What stores so many vectors of any row. The operands that all rows share are loaded now, and only once.

        If the rows are to come in order from `first_row`, so are the accumulators, which then stay in registers.
        """
        k, constants = self._k, self._load_constants()
        starts = self._addresses(k.integer(0), first_column)
        shared = [
            {
                place: self._load(operand, address, vector * k.lanes, mask)
                for place, (operand, address) in enumerate(zip(self._operands, starts, strict=True))
                if not operand.varies_by_row
            }
            for vector in range(vectors)
        ]

        accumulators = [] if first_row is None else self._addresses(first_row, first_column)[self._first_accumulator :]
        held = [[k.variable(k.load(x, vector * k.lanes, mask)) for x in accumulators] for vector in range(vectors)]

        def store(row: Val, results: Sequence[Val]) -> None:
            addresses = self._addresses(row, first_column)
            for vector, (loaded, result) in enumerate(zip(shared, results, strict=True)):
                before = dict(enumerate((each.value for each in held[vector]), self._first_accumulator))
                after = self._store(row, addresses, constants, loaded | before, vector * k.lanes, result, mask)
                for variable, value in zip(held[vector], after, strict=False):
                    variable.value = value

        return store

    def store_tile(self, first_row: Val, rows: Val, first_column: Val, columns: Val, source: Val, width: int) -> None:
        """Store results that lie at `source`, in rows of `width`. For so many columns, the loop is unrolled."""
        k = self._k

        def store_columns(start: Index, mask: Mask, vectors: int) -> None:
            store = self.rows(first_column + start, mask, vectors, first_row)
            for row in k.range(0, rows):
                line = k.advance(source, row * width + start)
                store(first_row + row, [k.load(line, vector * k.lanes) for vector in range(vectors)])

        with k.when(columns.equals(width)):
            store_columns(0, None, width // k.lanes)
        with k.when(columns.differs(width)):
            for start, mask in k.vectors(columns):
                store_columns(start, mask, 1)

    def prefetch_row(self, row: Val, first_column: Val, columns: int) -> None:
        """Start fetching what `store_tile` will read and write, to overlap with computing the results."""
        for address, operand in zip(
            self._addresses(row, first_column), self._operands[: self._first_accumulator], strict=False
        ):
            if operand.varies_by_row and operand.varies_by_column:
                for offset in range(0, columns * ITEMSIZES[operand.dtype], LINE_BYTES):
                    self._k.prefetch(address + offset, level=2)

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
        row: Val,
        addresses: list[Val],
        constants: list[Val],
        loaded: Mapping[int, Val],
        column: Index,
        x: Val,
        mask: Mask,
    ) -> list[Val]:
        """Gives the accumulators."""
        k, split = self._k, len(addresses) - len(self._formula.results)

        def read(place: int) -> Val:
            return (
                loaded[place] if place in loaded else self._load(self._operands[place], addresses[place], column, mask)
            )

        inputs = list(map(read, range(split)))
        if carried := range(self._first_accumulator, len(addresses)):
            earlier_rows = row % AccumulatingMap.BLOCK
            inputs += [select(earlier_rows.equals(0), 0, read(place)) for place in carried]
            inputs.append(k.splat((earlier_rows + 1).cast("sitofp", k.real)))
        results = render(k, self._formula, [x, *inputs], constants)
        for address, operand, value in zip(addresses[split:], self._operands[split:], results, strict=True):
            k.store(address, column, convert(value, k.dtype, operand.dtype), mask)
        return results[self._first_accumulator - split :]

    def _addresses(self, row: Val, column: Index) -> list[Val]:
        k, addresses = self._k, []
        for place, ((address, table), operand) in enumerate(zip(self._words, self._operands, strict=True)):
            offset = k.integer(column if operand.varies_by_column else 0)
            if place >= self._first_accumulator:
                offset += row // AccumulatingMap.BLOCK * table
            elif operand.varies_by_row:
                offset += k.offset(table, row)
            addresses.append(k.advance(address, offset, HELD_AS[operand.dtype]))
        return addresses
