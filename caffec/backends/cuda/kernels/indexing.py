"""Gather, Scatter, ArgMax, TopK and random numbers."""

import math
from collections.abc import Iterator, Sequence
from typing import TypeVar

from caffec.backends.cuda.context import Call, Context
from caffec.backends.cuda.kernels.engines import all_packed, caffe, row_major_result
from caffec.backends.cuda.kernels.formulas import zeros
from caffec.backends.cuda.source import BLOCK, Source, ceil_div
from caffec.backends.cuda.tensor import Tensor
from caffec.ir import opset, random

T = TypeVar("T")

# With this many lines, a thread for each fills the device.
_MANY_LINES = 32768


def _replaced(items: Sequence[T], axis: int, item: T) -> tuple[T, ...]:
    return (*items[:axis], item, *items[axis + 1 :])


def _choose(source: Source, index: str, size: int) -> str:
    """An index, clamped into range."""
    last = source.integer("last", size - 1)
    source.emit(f"const long long wanted = {index};")
    source.emit(f"const int chosen = wanted > {last} ? {last} : wanted > 0 ? (int)wanted : 0;")
    return "chosen"


@caffe.kernel(opset.Gather, needs=row_major_result)
def gather(context: Context, op: opset.Gather, x: Tensor, indices: Tensor, out: Tensor) -> Iterator[Call]:
    if not x.size:
        yield zeros(out)
        return
    source = Source("gather", out.dtype)
    place = source.thread_per_position(out.shape)
    chosen = _choose(source, source.element("indices", indices, place), x.shape[op.axis])
    source.emit(f"{source.element('out', out, place)} = {source.element('x', x, _replaced(place, op.axis, chosen))};")
    yield source.launch()


@caffe.kernel(opset.Scatter, needs=row_major_result)
def scatter(context: Context, op: opset.Scatter, values: Tensor, indices: Tensor, out: Tensor) -> Iterator[Call]:
    """One thread adds up each line along the axis, in order: atomic sums would not repeat."""
    yield zeros(out)
    source = Source("scatter", out.dtype)
    line = source.thread_per_position(_replaced(out.shape, op.axis, 1))
    source.emit(f"for (int k = 0; k < {source.integer('length', values.shape[op.axis])}; ++k) {{")
    place = _replaced(line, op.axis, "k")
    chosen = _choose(source, source.element("indices", indices, place), op.size)
    target = source.element("out", out, _replaced(line, op.axis, chosen))
    source.emit(f"{target} += {source.element('values', values, place)};", "}")
    yield source.launch()


@caffe.kernel(opset.ArgMax, needs=row_major_result)
def arg_max(context: Context, op: opset.ArgMax, x: Tensor, out: Tensor) -> Iterator[Call]:
    """A team of neighbouring threads shares each line. For the first of equals, indices are ranked negated."""
    length, lines = x.shape[op.axis], math.prod(out.shape)
    is_shared = x.strides[op.axis] == 1 or lines < _MANY_LINES
    team_shift = min(BLOCK, length).bit_length() - 1 if is_shared else 0
    source, sign = Source("arg_max", x.dtype), "" if op.last else "-"
    source.emit(
        f"__shared__ Ranked<T> leaders[{BLOCK}];",
        f"const int members = 1 << {source.integer('team_shift', team_shift)};",
        "const int member = threadIdx.x & (members - 1);",
        "const unsigned team = blockIdx.x * (blockDim.x >> team_shift) + (threadIdx.x >> team_shift);",
        # Spare teams go through the last line again, since every thread must reach the fold.
        f"const int line = team < {source.unsigned('lines', lines)} ? team : lines - 1;",
    )
    place = source.unravel("line", "i", out.shape)

    def ranked(position: str) -> str:
        return f"Ranked<T>{{{source.element('x', x, _replaced(place, op.axis, position))}, {sign}{position}}}"

    source.emit(
        f"Ranked<T> best = {ranked('member')};",
        f"for (unsigned next = member + members; next < {source.unsigned('length', length)}; next += members) {{",
        f"best = Larger::fold(best, {ranked('(int)next')});",
        "}",
        "best = fold_team<Larger>(leaders, best, member, members, 0);",
        f"if (member == 0 && team < lines) {source.element('out', out, place)} = {sign}best.index;",
    )
    yield source.launch((ceil_div(lines, BLOCK >> team_shift),))


@caffe.kernel(opset.TopK, needs=row_major_result)
def top_k(context: Context, op: opset.TopK, x: Tensor, out: Tensor) -> Iterator[Call]:
    """Each element counts those that beat it, nearest first, so that most give up after a few."""
    source = Source("top_k", x.dtype)
    place = source.thread_per_position(x.shape)

    def x_at(position: str) -> str:
        return source.element("x", x, _replaced(place, op.axis, position))

    source.integer("k", op.k)
    source.integer("length", x.shape[op.axis])
    source.emit(
        f"const int own = {place[op.axis]};",
        f"const T mine = {x_at('own')};",
        "int rank = 0;",
        "for (int distance = 1; rank < k && (distance <= own || distance < length - own); ++distance) {",
        "if (distance <= own) {",
        f"const T earlier = {x_at('(own - distance)')};",
        "rank += mine == mine && !(earlier <= mine);",
        "}",
        "if (distance < length - own) {",
        f"const T later = {x_at('(own + distance)')};",
        "rank += later != later || later >= mine;",
        "}",
        "}",
        f"if (rank < k) {source.element('out', out, _replaced(place, op.axis, 'rank'))} = own;",
    )
    yield source.launch()


@caffe.kernel(opset.Uniform, needs=all_packed)
def uniform(context: Context, op: opset.Uniform, key: Tensor, out: Tensor) -> Iterator[Call]:
    """The same bits as `ir.random`. The key is read from memory, so a captured graph draws afresh on each run."""
    source = Source("uniform", out.dtype)
    source.thread_per_position((out.size,))

    def mix(name: str, value: str) -> None:
        source.emit(f"unsigned {name} = {value};")
        source.emit(*(f"{name} = ({name} ^ ({name} >> {shift})) * {factor}u;" for shift, factor in random.MIX_ROUNDS))

    mix("stream", f"{source.pointer('key', key)}[0] ^ {source.unsigned('salt', op.salt)}")
    mix("draw", "key[1] + stream")
    mix("mixed_draw", "draw")
    mix("mixed_index", "index + draw")
    mix("bits", "mixed_index ^ stream ^ mixed_draw")
    fraction = f"(T)(bits >> {32 - random.FRACTION_BITS}) / {2**random.FRACTION_BITS}"
    source.emit(f"{source.pointer('out', out)}[index] = {fraction};")
    yield source.launch()
