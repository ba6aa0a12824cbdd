"""Maps and reductions, for operands of any strides."""

import functools
import math
import operator
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from caffec.backends.cpu.native import loop_nest
from caffec.backends.cpu.native.codegen.conversions import convert
from caffec.backends.cpu.native.codegen.emitter import Emitter, Mask
from caffec.backends.cpu.native.codegen.formulas import render
from caffec.backends.cpu.native.codegen.values import HELD_AS, Val, maximum, minimum, select
from caffec.backends.cpu.native.engine import native
from caffec.backends.cpu.native.launch import Binder, Words, kernel_inputs
from caffec.backends.cpu.native.long_sums import RUN_TERMS, carry, carry_elements, place_in_run, widened
from caffec.backends.cpu.native.loop_nest import Loop, Tasks, load_along
from caffec.backends.cpu.native.schedule import Launch
from caffec.backends.cpu.native.transposing import Staging, staging_function
from caffec.ir.formula import IDENTITY, Formula
from caffec.ir.graph import Node, Value
from caffec.ir.kernels import Needs
from caffec.ir.layout import ANY, Access, Need, Order, prevailing_order, round_up
from caffec.ir.opset import CastingMap, Map, Reduce

_NEUTRAL = {"sum": 0.0, "max": -math.inf}
# A smaller result may still be in the last-level cache when it is read.
_MIN_STREAMED_BYTES = 12 << 20
_PAGE_BYTES = 4096


@native.kernel(Map, CastingMap)
def bind_map(node: Node[Map], binder: Binder) -> list[Launch]:
    formula, values = node.op.formula, [*node.inputs, *node.outputs]
    order = node.outputs[0].layout.order
    accesses = _accesses(node.inputs, order)
    loops = loop_nest.merge_axes(values[0].shape, order, [value.layout.strides for value in values])
    tasks = loop_nest.cut(loops, loop_nest.piece_counts(loops, Access.STRIDED in accesses), binder.lanes)
    dtypes = tuple(value.dtype for value in values)
    may_stream = binder.target.is_x86 and len(node.inputs) > 1 and node.outputs[0].rank == 4
    may_stream = may_stream and Access.STRIDED not in accesses and set(dtypes) == {binder.dtype}
    function = binder.function(_map_kernel, formula.code(), accesses, dtypes, may_stream)
    words = [staging_function(binder), int(may_stream and _is_streamed(node)), binder.constants(formula.constants)]
    scratch = (
        accesses.count(Access.STRIDED) * binder.lanes * (int(tasks.sizes[:, 0].max()) + binder.lanes)
        if Access.STRIDED in accesses
        else 0
    )
    return [loop_nest.launch(binder, function, words, list(map(binder.address, values)), loops, tasks, dtypes, scratch)]


def _is_streamed(node: Node[Map]) -> bool:
    """Whether its results are to bypass the cache, which saves reading the lines that they replace."""
    places = {(value.storage.variable, value.storage.offset) for value in node.inputs}
    return all(
        value.nbytes >= _MIN_STREAMED_BYTES and (value.storage.variable, value.storage.offset) not in places
        for value in node.outputs
    )


def load_copies(binder: Binder) -> None:
    """The kernels that fill, copy and transpose."""
    for access in Access:
        binder.function(_map_kernel, IDENTITY, (access,), (binder.dtype,) * 2, False)


def _reduce_needs(node: Node) -> Needs:
    return [ANY] * len(node.inputs), Need(dense=True)


@native.kernel(Reduce, needs=_reduce_needs)
def bind_reduce(node: Node[Reduce], binder: Binder) -> list[Launch]:
    """Tasks that share a result each fold into a partial one, and a second launch folds those."""
    op, shape, result = node.op, node.inputs[0].shape, node.outputs[0]
    kept = [axis for axis in range(len(shape)) if axis not in op.axes]
    order = _reduction_order(node, kept)
    spread = [result.layout.strides[kept.index(axis)] if axis in kept else 0 for axis in range(len(shape))]
    strides = [value.layout.strides for value in node.inputs] + [spread] * len(node.outputs)
    loops = loop_nest.merge_axes(shape, order, strides, op.axes)
    if loops[2].reduced and loops[2].size > RUN_TERMS and not loops[1].reduced:
        # A task carries one row of sums at a time, so the terms of a long one must follow each other.
        loops[1], loops[2] = loops[2], loops[1]
    accesses = _accesses(node.inputs, order)
    tasks = loop_nest.cut(loops, loop_nest.piece_counts(loops, Access.STRIDED in accesses), binder.lanes)
    function = binder.function(_reduce_kernel, op.formula.code(), accesses, op.fold, loops[0].reduced)
    # Compiled even if this shape does not need it, since the next may.
    combine = binder.function(_reduce_kernel, IDENTITY, (Access.UNIT,), op.fold, False)

    inputs, outputs = ([binder.address(value) for value in values] for values in (node.inputs, node.outputs))
    if tasks.part_count == 1:
        return [_launch(binder, function, op.formula, inputs + outputs, loops, tasks)]
    pitch = round_up(result.size, binder.lanes)
    partials = [binder.zeros(tasks.part_count * pitch) for _ in outputs]
    shifts = tasks.parts[:, None] * ([0] * len(inputs) + [pitch] * len(outputs))
    tasks = tasks._replace(offsets=tasks.offsets + shifts)
    launches = [_launch(binder, function, op.formula, inputs + partials, loops, tasks)]
    loops = [Loop(result.size, (1, 1)), Loop(tasks.part_count, (pitch, 0), reduced=True), Loop(1, (0, 0))]
    tasks = loop_nest.cut(loops, loop_nest.piece_counts(loops, False, may_cut_reductions=False), binder.lanes)
    pairs = zip(partials, outputs, strict=True)
    return launches + [_launch(binder, combine, IDENTITY, pair, loops, tasks) for pair in pairs]


def _reduction_order(node: Node[Reduce], kept: Sequence[int]) -> Order:
    """The order of a full operand, with the kept axes arranged as in the result."""
    order = prevailing_order([value.layout for value in node.inputs])
    arranged = iter(kept[axis] for axis in node.outputs[0].layout.order)
    return tuple(next(arranged) if axis in kept else axis for axis in order)


def _accesses(values: Sequence[Value], order: Order) -> tuple[Access, ...]:
    return tuple(value.layout.access(order[-1]) if order else Access.UNIT for value in values)


def _launch(
    binder: Binder, function: int, formula: Formula, addresses: Sequence[int], loops: Sequence[Loop], tasks: Tasks
) -> Launch:
    length, *counts = tasks.sizes.max(0).tolist()
    terms = math.prod(count for count, loop in zip(counts, loops[1:], strict=False) if loop.reduced)
    scratch = len(formula.results) * carry_elements(binder, 1 if loops[0].reduced else length, terms)
    return loop_nest.launch(
        binder, function, [binder.constants(formula.constants)], addresses, loops, tasks, scratch=scratch
    )


class _Row(NamedTuple):
    """One run of the innermost loop."""

    inputs: list[Val]
    outputs: list[Val]
    # How many earlier rows of this task have had the same outputs.
    term: Val


class _Nest:
    def __init__(
        self, k: Emitter, arguments: Words, formula: Formula, accesses: Sequence[Access], dtypes: Sequence[str] = ()
    ) -> None:
        _, task, self.scratch = kernel_inputs(k)
        count = len(accesses) + len(formula.results)
        constants = arguments.next()
        self.k, self.formula, self.accesses = k, formula, accesses
        self.constants = [k.splat(k.scalar(constants, index)) for index in range(len(formula.constants))]
        self.dtypes = dtypes or [k.dtype] * count
        self.loops = loop_nest.Nest(k, arguments, task, count, [HELD_AS[dtype] for dtype in self.dtypes])

    def rows(self) -> Iterator[_Row]:
        split = len(self.accesses)
        for addresses, term in self.loops.rows():
            yield _Row(addresses[:split], addresses[split:], term)

    def prefetch(self, row: _Row, index: Val) -> None:
        """A page ahead, where the CPU's own prefetcher stops. Reading is all that a reduction waits for."""
        for address, access, stride in zip(row.inputs, self.accesses, self.loops.row_strides, strict=False):
            if access is Access.UNIT:
                self.k.prefetch(self.k.advance(address, index) + select(stride.equals(0), 0, _PAGE_BYTES), level=2)

    def evaluate(self, row: _Row, index: Val, mask: Mask) -> list[Val]:
        k, operands = self.k, []
        for address, access, step, dtype in zip(row.inputs, self.accesses, self.loops.steps, self.dtypes, strict=False):
            operands.append(convert(load_along(k, address, index, access, step, mask, dtype), dtype, k.dtype))
        return render(k, self.formula, operands, self.constants)


def _map_kernel(
    k: Emitter, formula: Formula, accesses: Sequence[Access], dtypes: Sequence[str], may_stream: bool
) -> None:
    arguments = kernel_inputs(k)[0]
    stage, streams = arguments.take(2)
    staged = [place for place, access in enumerate(accesses) if access is Access.STRIDED and dtypes[place] == k.dtype]
    as_read = [Access.UNIT if place in staged else access for place, access in enumerate(accesses)]
    nest = _Nest(k, arguments, formula, as_read, dtypes)
    loops = nest.loops
    pitch = (loops.length + k.lanes - 1) & -k.lanes
    for row in nest.rows():
        for number, place in enumerate(staged):
            buffer, within = k.advance(nest.scratch, pitch * (number * k.lanes)), loops.row & (k.lanes - 1)
            with k.when(within.equals(0)):
                rows = minimum(loops.height - loops.row, k.lanes), loops.row_strides[place]
                k.call(stage, *Staging(row.inputs[place], *rows, loops.length, loops.steps[place], buffer, pitch))
            row.inputs[place] = k.advance(buffer, within * pitch)
        streamed = k.integer(0)
        if may_stream:
            is_aligned = (functools.reduce(operator.or_, row.outputs) & (k.target.vector_bytes - 1)).equals(0)
            streamed = select(streams.differs(0) & is_aligned, loops.length & -k.lanes, 0)
            for index in k.range(0, streamed, k.lanes):
                for address, result in zip(row.outputs, nest.evaluate(row, index, None), strict=True):
                    k.stream(address, index, result)
        for index, mask in k.vectors(loops.length, streamed):
            results = nest.evaluate(row, index, mask)
            for address, result, dtype in zip(row.outputs, results, dtypes[len(accesses) :], strict=True):
                k.store(address, index, convert(result, k.dtype, dtype), mask)


def _reduce_kernel(k: Emitter, formula: Formula, accesses: Sequence[Access], fold: str, along_rows: bool) -> None:
    nest = _Nest(k, kernel_inputs(k)[0], formula, accesses)
    count = k.integer(1) if along_rows else nest.loops.length
    for row in nest.rows():
        is_first = (place_in_run(row.term) if fold == "sum" else row.term).equals(0)
        if along_rows:
            for address, total in zip(row.outputs, _fold_row(k, nest, row, fold), strict=True):
                k.set_scalar(address, 0, select(is_first, total, _fold(fold, k.scalar(address), total)))
        else:
            for index, mask in k.vectors(count):
                nest.prefetch(row, index)
                for address, result in zip(row.outputs, nest.evaluate(row, index, mask), strict=True):
                    folded = _fold(fold, k.load(address, index, mask), result)
                    k.store(address, index, select(is_first, result, folded), mask)
        if fold == "sum":
            carry(k, row.outputs, nest.scratch, count, row.term, nest.loops.visits)


def _fold_row(k: Emitter, nest: _Nest, row: _Row, fold: str) -> list[Val]:
    def precise(value: Val) -> Val:
        return widened(value) if fold == "sum" else value

    totals = [k.variable(precise(k.filled(_NEUTRAL[fold]))) for _ in row.outputs]
    for index, mask in k.vectors(nest.loops.length):
        for total, result in zip(totals, nest.evaluate(row, index, mask), strict=True):
            total.value = _fold(fold, total.value, precise(k.masked(result, mask, _NEUTRAL[fold])))
    return [_fold_lanes(k, total.value, fold).cast("fptrunc", k.real) for total in totals]


def _fold_lanes(k: Emitter, vector: Val, fold: str) -> Val:
    distance = k.lanes // 2
    while distance:
        vector = _fold(fold, vector, k.shuffle(vector, vector, [lane ^ distance for lane in range(k.lanes)]))
        distance //= 2
    return k.first_lane(vector)


def _fold(fold: str, total: Val, value: Val) -> Val:
    return total + value if fold == "sum" else select(value.differs(value), value, maximum(total, value))
