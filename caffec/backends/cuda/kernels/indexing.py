"""Gather, Scatter, TopK and random numbers."""

from collections.abc import Iterator, Sequence
from typing import TypeVar

from caffec.backends.cuda.context import Context, Step
from caffec.backends.cuda.kernels.engines import all_packed, caffe, row_major_result
from caffec.backends.cuda.kernels.formulas import zeros
from caffec.backends.cuda.source import Source
from caffec.backends.cuda.tensor import Tensor
from caffec.ir import opset, random

T = TypeVar("T")


def _replaced(items: Sequence[T], axis: int, item: T) -> tuple[T, ...]:
    return (*items[:axis], item, *items[axis + 1 :])


def _choose(source: Source, index: str, size: int) -> str:
    """An index that is stored as a real number, clamped into range. A NaN fails both tests and gives 0."""
    last = source.integer("last", size - 1)
    source.emit(f"const T wanted = {index};")
    source.emit(f"const int chosen = wanted >= (T){last} ? {last} : wanted > 0 ? (int)wanted : 0;")
    return "chosen"


@caffe.kernel(opset.Gather, needs=row_major_result)
def gather(context: Context, op: opset.Gather, x: Tensor, indices: Tensor, out: Tensor) -> Iterator[Step]:
    if not x.size:
        yield zeros(out)
        return
    source = Source("gather", out.dtype)
    place = source.thread_per_position(out.shape)
    chosen = _choose(source, source.element("indices", indices, place), x.shape[op.axis])
    source.emit(f"{source.element('out', out, place)} = {source.element('x', x, _replaced(place, op.axis, chosen))};")
    yield source.launch()


@caffe.kernel(opset.Scatter, needs=row_major_result)
def scatter(context: Context, op: opset.Scatter, values: Tensor, indices: Tensor, out: Tensor) -> Iterator[Step]:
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


@caffe.kernel(opset.TopK, needs=row_major_result)
def top_k(context: Context, op: opset.TopK, x: Tensor, out: Tensor) -> Iterator[Step]:
    """Each element counts those that beat it, nearest first, so that most give up within a few steps."""
    source = Source("top_k", out.dtype)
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
def uniform(context: Context, op: opset.Uniform, key: Tensor, out: Tensor) -> Iterator[Step]:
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
