"""One row times a large matrix. Memory sets its speed, so it skips the matrix rows that a zero multiplies.

After a ReLU that is most of them. A row with a NaN or an infinity is never skipped, since zero times it is NaN.
"""

import math

import numpy as np

from caffec.backends.cpu.native.codegen.conversions import convert
from caffec.backends.cpu.native.codegen.emitter import Emitter
from caffec.backends.cpu.native.codegen.values import HELD_AS, maximum, minimum, select
from caffec.backends.cpu.native.epilogue import Epilogue, EpilogueCode, bind_epilogue
from caffec.backends.cpu.native.launch import Binder, kernel_inputs, pieces, task_table
from caffec.backends.cpu.native.long_sums import carry, carry_elements, place_in_run
from caffec.backends.cpu.native.packing import require_vectors
from caffec.backends.cpu.native.schedule import Launch
from caffec.ir.graph import Node
from caffec.ir.layout import round_up
from caffec.ir.target import LINE_BYTES, Target
from caffec.ir.types import ITEMSIZES

# A smaller matrix stays in cache.
MIN_ELEMENTS = 2**19
# Rows read side by side: the CPU prefetches several streams faster than one.
_STREAMS = 8
# A panel's rows are about a page long, so that the prefetcher does not run on into those that are skipped.
_PANEL_COLUMNS = 1024


def panel_width(columns: int, target: Target, dtype: str) -> int:
    panels = max(2, round(columns / _PANEL_COLUMNS))
    return round_up(math.ceil(columns / panels), target.lanes(dtype))


def vecmat_function(binder: Binder, dtype: str, epilogue: EpilogueCode) -> int:
    """`dtype` is the matrix's."""
    return binder.function(_vecmat_kernel, dtype, epilogue)


def bind(node: Node, binder: Binder) -> list[Launch]:
    row, packed, zero_products = node.operands
    _, panels, depth, width = packed.shape
    require_vectors(width, binder)
    panel = np.arange(panels)[:, None] * width
    start, count = pieces(width, math.ceil(binder.threads / panels), binder.lanes)
    addresses = binder.address(packed) + (panel * depth + start) * ITEMSIZES[packed.dtype]
    tasks = task_table([addresses, panel + start, np.clip(node.outputs[0].shape[1] - panel - start, 0, count)])
    epilogue, epilogue_words = bind_epilogue(node, binder)
    words = [binder.address(row), row.layout.strides[1], binder.address(zero_products), binder.shared_zeros(width)]
    scratch = width + 3 * (depth + _STREAMS) + carry_elements(binder, width, math.ceil(depth / _STREAMS))
    function = vecmat_function(binder, packed.dtype, epilogue)
    return [binder.launch(function, [*words, depth, width, *epilogue_words], tasks, scratch)]


def _vecmat_kernel(k: Emitter, dtype: str, epilogue_code: EpilogueCode) -> None:
    words, task, sums = kernel_inputs(k)
    row, stride, zero_products, zeros, depth, width = words.take(6)
    epilogue = Epilogue(k, epilogue_code, words)
    panel, first_column, columns = task.take(3)
    # The addresses of the rows that count, and their factors, filled up to whole groups with zeros.
    addresses = k.advance(sums, width)
    factors = addresses + 8 * (depth + _STREAMS)
    carried = k.advance(factors, depth + _STREAMS)
    count = k.variable(0)
    for index in k.range(0, depth):
        factor = k.scalar(row, index * stride)
        k.set_word(addresses, count.value, k.advance(panel, index * width, HELD_AS[dtype]))
        k.set_scalar(factors, count.value, factor)
        count.value += select((factor + k.scalar(zero_products, index)).differs(0), 1, 0)
    for extra in range(_STREAMS):
        k.set_word(addresses, count.value + extra, zeros)
        k.set_scalar(factors, count.value + extra, k.first_lane(k.filled(0)))

    groups = maximum((count.value + _STREAMS - 1) // _STREAMS, 1)
    for group in k.range(0, groups):
        places = [group * _STREAMS + each for each in range(_STREAMS)]
        streams = [(k.word(addresses, place), k.splat(k.scalar(factors, place))) for place in places]
        earlier = select(place_in_run(group).equals(0), zeros, sums)
        upcoming = [k.word(addresses, minimum(place + _STREAMS, count.value)) for place in places]
        for column in k.range(0, columns, k.lanes):
            # Rows of bytes are too short for the CPU's own prefetcher.
            with k.when((column & (LINE_BYTES - 1)).equals(0)):
                for address in upcoming if dtype == "int8" else ():
                    k.prefetch(address + column, level=2)
            total = k.filled(0)
            for address, factor in streams:
                total = k.fma(factor, convert(k.load(address, column, None, HELD_AS[dtype]), dtype, k.dtype), total)
            k.store(sums, column, total + k.load(earlier, column))
        carry(k, [sums], carried, columns, group, groups)
    store = epilogue.row(k.integer(0), first_column)
    for column, mask in k.vectors(columns):
        store(column, k.load(sums, column), mask)
