"""How coarse kernels store their results: through the fused formula, if there is one.

A result is seen as rows (pixels, or rows of a matrix) of contiguous columns (channels). Each operand has a table
of where its rows start, so it may be a broadcast, a part of a Concat or the inside of a padded image.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from caffec.backends.cpu.native.codegen.emitter import Emitter, Index, Mask
from caffec.backends.cpu.native.codegen.formulas import render
from caffec.backends.cpu.native.codegen.values import Val
from caffec.backends.cpu.native.launch import Binder, Words, offsets
from caffec.ir.formula import IDENTITY, Formula
from caffec.ir.graph import Node, Value
from caffec.ir.target import LINE_BYTES
from caffec.ir.types import Array


class Operand(NamedTuple):
    varies_by_row: bool
    varies_by_column: bool


class EpilogueCode(NamedTuple):
    formula: Formula
    operands: tuple[Operand, ...]


def _row_strides(node: Node, value: Value) -> list[int]:
    return [value.layout.strides[axis] for axis in node.outputs[0].layout.order[:-1]]


def epilogue_code(node: Node) -> EpilogueCode:
    column_axis = node.outputs[0].layout.order[-1]
    operands = [
        Operand(any(_row_strides(node, value)), value.layout.strides[column_axis] != 0)
        for value in node.epilogue_inputs
    ]
    return EpilogueCode((node.epilogue or IDENTITY).code(), tuple(operands))


def bind_epilogue(node: Node, binder: Binder, row_order: Array | None = None) -> tuple[EpilogueCode, list[int]]:
    """The kernel's parameter, and its last arguments. `row_order` lists the rows as the kernel numbers them."""
    result = node.outputs[0]
    sizes = [result.shape[axis] for axis in result.layout.order[:-1]]
    words = [binder.constants((node.epilogue or IDENTITY).constants)]
    for value in [*node.epilogue_inputs, *node.outputs]:
        strides = _row_strides(node, value)
        if not any(strides):
            table = 0
        elif row_order is None:
            table = binder.offset_table(sizes, strides)
        else:
            table = binder.table(offsets(sizes, strides)[row_order])
        words += [binder.address(value), table]
    return epilogue_code(node), words


class Epilogue:
    def __init__(self, k: Emitter, code: EpilogueCode, arguments: Words) -> None:
        constants = arguments.next()
        self._k, self._formula = k, code.formula
        self._operands: Sequence[Operand] = [*code.operands, *[Operand(True, True)] * len(code.formula.results)]
        self._constants = constants
        self._words = [arguments.take(2) for _ in self._operands]

    def row(self, row: Val, first_column: Index = 0) -> Callable[[Index, Val, Mask], None]:
        """A function `store(column, result, mask)` for this row, with columns counted from `first_column`."""
        k, addresses = self._k, self._addresses(row, first_column)
        split = len(addresses) - len(self._formula.results)
        constants = [k.splat(k.scalar(self._constants, index)) for index in range(len(self._formula.constants))]

        def store(column: Index, result: Val, mask: Mask) -> None:
            inputs = [
                k.load(address, column, mask) if operand.varies_by_column else k.splat(k.scalar(address))
                for address, operand in zip(addresses[:split], self._operands, strict=False)
            ]
            results = render(k, self._formula, [result, *inputs], constants)
            for address, value in zip(addresses[split:], results, strict=True):
                k.store(address, column, value, mask)

        return store

    def store_row(self, row: Val, first_column: Val, source: Val, columns: Val, usual: int) -> None:
        """Store `columns` results that lie at `source`. For the `usual` number, the loop is unrolled."""
        k, store = self._k, self.row(row, first_column)
        with k.when(columns.equals(usual)):
            for start in range(0, usual, k.lanes):
                store(start, k.load(source, start), None)
        with k.when(columns.differs(usual)):
            for column, mask in k.vectors(columns):
                store(column, k.load(source, column), mask)

    def prefetch_row(self, row: Val, first_column: Val, columns: int) -> None:
        """Start fetching what `store_row` will read and write, to overlap with computing the results."""
        for address, operand in zip(self._addresses(row, first_column), self._operands, strict=True):
            if operand.varies_by_row and operand.varies_by_column:
                for offset in range(0, columns * self._k.itemsize, LINE_BYTES):
                    self._k.prefetch(address + offset, level=2)

    def _addresses(self, row: Val, column: Index) -> list[Val]:
        k = self._k
        return [
            k.advance(
                k.advance(address, k.offset(table, row)) if operand.varies_by_row else address,
                column if operand.varies_by_column else 0,
            )
            for (address, table), operand in zip(self._words, self._operands, strict=True)
        ]
