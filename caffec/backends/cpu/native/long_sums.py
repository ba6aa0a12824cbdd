"""Keeps a long sum from drifting.

Added one by one to a float32 total, equal terms are all rounded the same way, so the error grows with their number.
Kernels therefore add only a run of terms in their own type, and carry each run's total over into a float64 one.
"""

from collections.abc import Sequence

from llvmlite import ir

from caffec.backends.cpu.native.codegen.emitter import Emitter, Index
from caffec.backends.cpu.native.codegen.values import Val, select
from caffec.backends.cpu.native.launch import Binder
from caffec.ir.layout import round_up

# A power of two.
RUN_TERMS = 32
CARRY_BYTES = 8
_DOUBLE = ir.DoubleType()


def carry_elements(binder: Binder, sums: int, terms: int) -> int:
    """The scratch that `carry` needs for so many sums of so many terms each."""
    return round_up(sums, binder.lanes) * CARRY_BYTES // binder.itemsize if terms > RUN_TERMS else 0


def place_in_run(term: Val) -> Val:
    """Where it is 0, the term replaces the sums; elsewhere it is added to them."""
    return term & (RUN_TERMS - 1)


def widened(value: Val) -> Val:
    return value.cast("fpext", _DOUBLE)


def carry(k: Emitter, rows: Sequence[Val], carried: Val, count: Index, term: Val, terms: Val) -> None:
    """Call it after each of the `terms` has gone into some rows of `count` sums. The last leaves their totals there."""
    wide, count = ir.VectorType(_DOUBLE, k.lanes), k.integer(count)
    with k.when((terms > RUN_TERMS) & (place_in_run(term + 1).equals(0) | terms.equals(term + 1))):
        for index in k.range(0, count, k.lanes):
            mask = k.first_lanes(count - index)
            for number, sums in enumerate(rows):
                slot = k.pointer(carried, index * len(rows) + number * k.lanes, _DOUBLE)
                earlier = k.wrap(k.builder.load(slot, typ=wide, align=k.itemsize))
                total = widened(k.load(sums, index, mask)) + select(term < RUN_TERMS, 0, earlier)
                k.builder.store(total.ir, slot, align=k.itemsize)
                k.store(sums, index, total.cast("fptrunc", k.real), mask)
