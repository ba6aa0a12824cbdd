"""Takes the margins of a data gradient's operand back out of its sums, where a weight that is not finite shows them.

The gradient is computed as a convolution of dy with zeros around it. Caffe has no such zeros, so they must not turn an
infinite or NaN weight into a NaN at a pixel that the weight never touches. Only sums that came out NaN are redone.
"""

from collections.abc import Sequence
from typing import NamedTuple

from caffec.backends.cpu.native.codegen.emitter import Emitter
from caffec.backends.cpu.native.codegen.values import Val, select
from caffec.backends.cpu.native.launch import Binder, Word, Words
from caffec.ir.graph import Value


class Repair(NamedTuple):
    """The arguments of the function that redoes one tile. Those that a `TileCall` has too mean the same."""

    margins: Word
    a: Word
    rows: Word
    height: Word
    steps: Word
    count: Word
    b: Word
    width: Word
    sums: Word


class _Margins(NamedTuple):
    function: Word
    # The steps that belong to one tap, and so to one pixel.
    channels: Word
    # A table of `_Axis`, by falling stride.
    axes: Word
    axis_count: Word


class _Axis(NamedTuple):
    stride: Word
    # The indices that are not margin.
    first: Word
    stop: Word


def bind_margins(binder: Binder, padded: Value, widths: Sequence[tuple[int, int]], groups: int) -> int:
    """The address to pass to `repair`, or 0 if there are no margins."""
    if not any(map(any, widths)):
        return 0
    extents = zip(padded.layout.strides, padded.shape, [(0, 0), (0, 0), *widths], strict=True)
    axes = [_Axis(stride, before, size - after) for stride, size, (before, after) in extents if stride > 0 and size > 1]
    table = binder.words(sorted(axes, reverse=True))
    return binder.words(_Margins(repair_function(binder), max(padded.shape[1] // groups, 1), table, len(axes)))


def repair_function(binder: Binder) -> int:
    return binder.function(_repair_kernel, arity=len(Repair._fields))


def repair(k: Emitter, call: Repair) -> None:
    with k.when(call.margins.differs(0)):
        k.call(Words(k, call.margins).record(_Margins).function, *call)


def _repair_kernel(k: Emitter) -> None:
    call = Repair(*k.parameters)
    margins = Words(k, call.margins).record(_Margins)

    def redo(row: Val, column: Val) -> Val:
        start, total = k.offset(call.rows, row), k.variable(k.filled(0))
        for tap in k.range(0, call.count, margins.channels):
            with k.when(_is_inside(k, margins, start + k.offset(call.steps, tap))):
                for step in k.range(tap, tap + margins.channels):
                    left = k.splat(k.scalar(call.a, start + k.offset(call.steps, step)))
                    total.value = k.fma(left, k.load(call.b, step * call.width + column), total.value)
        return total.value

    for index in k.range(0, call.height * call.width, k.lanes):
        sums = k.load(call.sums, index)
        is_nan = sums.differs(sums)
        with k.when(k.mask_bits(is_nan).differs(0)):
            k.store(call.sums, index, select(is_nan, redo(index // call.width, index % call.width), sums))


def _is_inside(k: Emitter, margins: _Margins, offset: Val) -> Val:
    rest, outside = k.variable(offset), k.variable(0)
    for number in k.range(0, margins.axis_count):
        axis = Words(k, margins.axes + number * (8 * len(_Axis._fields))).record(_Axis)
        index = rest.value // axis.stride
        rest.value %= axis.stride
        outside.value += select((index < axis.first) | (index >= axis.stop), 1, 0)
    return outside.value.equals(0)
