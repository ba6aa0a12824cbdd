"""Convolution with one filter for each channel, or with groups of a few channels, vectorised across the groups."""

import contextlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from caffec.backends.cpu.native.codegen.conversions import convert
from caffec.backends.cpu.native.codegen.emitter import Emitter, Index
from caffec.backends.cpu.native.codegen.values import HELD_AS, Val, maximum, minimum, select
from caffec.backends.cpu.native.engine import native
from caffec.backends.cpu.native.epilogue import Epilogue, EpilogueCode, bind_epilogue, row_unit
from caffec.backends.cpu.native.images import (
    BLOCK_VECTORS,
    CHANNELS_LAST,
    Image,
    channel_tail,
    line_tasks,
    shared_taps,
    vector_blocks,
)
from caffec.backends.cpu.native.launch import Binder, Word, kernel_inputs, pieces, task_table
from caffec.backends.cpu.native.packing import Pack, filter_matrices, is_packed, require_vectors
from caffec.backends.cpu.native.prefetching import exceed_caches, prefetch_bytes
from caffec.backends.cpu.native.product_tasks import cuts_rows
from caffec.backends.cpu.native.schedule import Launch
from caffec.diagnostics import InternalError
from caffec.ir import ops
from caffec.ir.graph import Node, Value
from caffec.ir.kernels import Needs
from caffec.ir.layout import Need, round_up, row_major
from caffec.ir.opset import AccumulatingMap, Cast, Op
from caffec.ir.target import Target
from caffec.ir.types import ITEMSIZES, Array, Shape
from caffec.ir.window import Window

_MAX_GROUP_INPUTS = 8
# A pixel that takes more products is computed in a loop.
_MAX_UNROLLED_PRODUCTS = 72
# An image that is not in cache is walked in stretches of a row, so that it is read nearly in order.
_STRETCH_BYTES = 2048
_MIN_STRETCH = 4


@dataclass(frozen=True)
class Depthwise(Op):
    """(x, packed filters), where x may be uint8. If `transposed`, the data gradient."""

    window: Window
    size: Shape
    transposed: bool
    # The channels of each group.
    inputs: int = 1
    outputs: int = 1

    def infer(self, shapes: list[Shape]) -> list[Shape]:
        x, filters = shapes
        image, response = (self.size, x[2:]) if self.transposed else (x[2:], self.size)
        self.require(len(x) == 4 and self.window.is_valid(2) and response == self.window.convolved(image), shapes)
        self.require(0 < self.inputs <= _MAX_GROUP_INPUTS and x[1] % self.inputs == 0 and self.outputs > 0, shapes)
        channels, depth = x[1] // self.inputs * self.outputs, math.prod(self.window.kernel) * self.inputs
        self.require(filters[:2] == (1, 1) and is_packed(filters, 1, (depth,), channels), shapes)
        return [(x[0], channels, *self.size)]

    def infer_types(self, dtypes: list[str]) -> list[str]:
        return super().infer_types(dtypes[1:] if dtypes[0] == "uint8" else dtypes)

    def flops(self, shapes: list[Shape]) -> int:
        products = (
            math.prod(shapes[0]) * self.outputs if self.transposed else math.prod(self.infer(shapes)[0]) * self.inputs
        )
        return 2 * products * math.prod(self.window.kernel)


def suits(x: Value, result: Shape, groups: int, target: Target) -> bool:
    """Whether groups are so narrow that several fit in a vector."""
    inputs, outputs, lanes = x.shape[1] // groups, result[1] // groups, target.lanes(x.dtype)
    return x.rank == 4 and groups > 1 and inputs <= _MAX_GROUP_INPUTS and lanes % (2 * outputs) == 0


def conv(window: Window, x: Value, w: Value, result: Shape, groups: int, transposed: bool, target: Target) -> Value:
    inputs, outputs = x.shape[1] // groups, result[1] // groups
    if x.producer and isinstance(x.producer.op, Cast) and x.producer.inputs[0].dtype == "uint8":
        x = x.producer.inputs[0]
    if transposed and min(inputs, outputs) > 1:
        w = ops.transpose(ops.reshape(w, (groups, inputs, outputs, *window.kernel)), (0, 2, 1, 3, 4))
    matrices = filter_matrices(ops.reshape(w, (result[1], inputs, *window.kernel)), 1, transposed=False)
    pack = Pack(round_up(result[1], target.lanes(w.dtype)), tuple(range(math.prod(window.kernel))))
    return ops.emit(Depthwise(window, result[2:], transposed, inputs, outputs), x, ops.emit(pack, matrices))


class Axis(NamedTuple):
    size: Word
    # Tables of, for each position of the result, the first input and tap that reach it, and how many do.
    inputs: Word
    taps: Word
    counts: Word
    # How far the input and the tap move from one of those to the next.
    input_step: Word
    tap_step: Word
    tap_stride: Word
    kernel: Word


def bind_axis(
    window: Window, axis: int, transposed: bool, sizes: tuple[int, int], strides: tuple[int, int], binder: Binder
) -> Axis:
    """`sizes` are of the input and the result, and `strides`, in elements, of the input and the taps."""
    kernel, stride, pad, dilation = (each[axis] for each in (window.kernel, window.stride, window.pad, window.dilation))
    result, reach = np.arange(sizes[1])[:, None], np.arange(kernel) * dilation
    inputs, remainder = np.divmod(result + pad - reach, stride) if transposed else (result * stride - pad + reach, 0)
    reaches = (remainder == 0) & (inputs >= 0) & (inputs < sizes[0])
    first_tap = reaches.argmax(1)
    first_input = inputs[result[:, 0], first_tap].clip(0, sizes[0])
    starts, taps, counts = map(binder.table, (first_input * strides[0], first_tap, reaches.sum(1)))
    common = math.gcd(stride, dilation)
    input_step, tap_step = (-dilation // common, stride // common) if transposed else (dilation, 1)
    return Axis(sizes[1], starts, taps, counts, input_step * strides[0], tap_step * strides[1], strides[1], kernel)


class _Code(NamedTuple):
    dtype: str
    tail: int
    inputs: int
    outputs: int
    transposed: bool
    # For a window that slides along a row: the kernel, or nothing if it does not; and its stride and dilation there.
    kernel: Shape = ()
    stride: int = 0
    dilation: int = 0


class _Arguments(NamedTuple):
    filters: Word
    # The elements from one tap's weights to the next's.
    width: Word
    # As long as a row of the input.
    zeros: Word
    # The leftmost column of the input that the first window reads.
    origin: Word
    # All channels of so many pixels are computed before the next.
    stretch: Word
    prefetches: Word
    # The number of the result's last pixel.
    last: Word


class Task(NamedTuple):
    first_pixel: Word
    stop_pixel: Word
    # What to add to the address of the result.
    shift: Word
    first_channel: Word
    stop_channel: Word


def _needs(node: Node) -> Needs:
    return [CHANNELS_LAST, Need(row_major(4), dense=True)], CHANNELS_LAST


@native.kernel(Depthwise, needs=_needs, epilogue=True)
@native.region(Depthwise, AccumulatingMap, needs=_needs)
def bind_depthwise(node: Node[Depthwise], binder: Binder) -> list[Launch]:
    op, (x, filters), window, shape = node.op, node.operands, node.op.window, node.outputs[0].shape
    image, width = Image.of(x, binder), filters.shape[3]
    require_vectors(width, binder)
    if binder.lanes % op.outputs:
        raise InternalError(f"a vector holds no whole groups of {op.outputs}")
    tap = width * op.inputs
    rows = bind_axis(window, 0, op.transposed, (x.shape[2], shape[2]), (1, window.kernel[1] * tap), binder)
    columns = bind_axis(window, 1, op.transposed, (x.shape[3], shape[3]), (image.pixel_stride, tap), binder)
    code = _Code(x.dtype, channel_tail(shape[1], binder.lanes), op.inputs, op.outputs, op.transposed)
    products = math.prod(window.kernel) * op.inputs
    if products <= _MAX_UNROLLED_PRODUCTS and not (op.transposed and max(window.stride) > 1):
        tail, stride, dilation = code.tail % binder.lanes, window.stride[1], window.dilation[1]
        code = code._replace(tail=tail, kernel=window.kernel, stride=stride, dilation=dilation)
    epilogue, epilogue_words = bind_epilogue(node, binder)
    zeros = binder.shared_zeros((x.shape[3] - 1) * image.pixel_stride + x.shape[1])
    origin = window.pad[1] + 1 - window.extent[1] if op.transposed else -window.pad[1]
    pixels, is_large = shape[0] * shape[2] * shape[3], exceed_caches(binder, x, node.outputs[0])
    stretch = max(_MIN_STRETCH, _STRETCH_BYTES // (shape[1] * binder.itemsize)) if is_large else shape[3]
    stretch = math.ceil(shape[3] / max(1, shape[3] // stretch))
    arguments = _Arguments(binder.address(filters), width, zeros, origin, stretch, int(is_large), pixels - 1)
    words = [*image, *arguments, *rows, *columns, *epilogue_words]
    tasks = _cut(shape, products, row_unit(node) if epilogue.accumulators else shape[3], binder)
    return [binder.launch(binder.function(_depthwise_kernel, code, epilogue), words, tasks)]


def _cut(shape: Shape, products: int, pixel_unit: int, binder: Binder) -> Array:
    """As the pointwise product before it is cut, so that each thread reads what it has written itself."""
    channels, pixels, count = shape[1], shape[0] * shape[2] * shape[3], len(line_tasks(shape, products))
    if cuts_rows(pixels, channels, binder.threads):
        first, size = pieces(pixels, count, pixel_unit)
        return task_table(Task(first, first + size, 0, 0, channels))
    first, size = pieces(channels, count, BLOCK_VECTORS * binder.lanes)
    return task_table(Task(0, pixels, 0, first, first + size))


class _Line:
    """One row of one image of the result."""

    def __init__(self, k: Emitter, code: _Code, epilogue_code: EpilogueCode) -> None:
        words, task, scratch = kernel_inputs(k)
        self.first, self.stop, shift, self.first_channel, self.stop_channel = task.record(Task)
        self.k, self.code, self.element = k, code, HELD_AS[code.dtype]
        self.x = Image.read(words, scratch)
        self.arguments = words.record(_Arguments)
        self.filters, self.width, self.zeros = self.arguments[:3]
        self.rows, self.columns = words.record(Axis), words.record(Axis)
        self.epilogue = Epilogue(k, epilogue_code, words, shift)

    def compute(self, line: Val) -> None:
        k, rows, self.number = self.k, self.rows, line * self.columns.size
        row, first = line % rows.size, maximum(self.first - self.number, 0)
        stop = minimum(self.stop - self.number, self.columns.size)
        self.image, self.first_input = line // rows.size, k.offset(rows.inputs, row)
        self.top, self.height = k.offset(rows.taps, row), k.offset(rows.counts, row)
        for left in k.range(first, stop, self.arguments.stretch):
            right = minimum(left + self.arguments.stretch, stop)
            if self.code.kernel:
                for ((channel, count),) in self._vector_blocks(1):
                    self._slide(left, right, channel, count)
            else:
                for vectors in self._vector_blocks(BLOCK_VECTORS):
                    self._loop(left, right, vectors)

    def _vector_blocks(self, vectors: int) -> Iterator[list[tuple[Val, int]]]:
        return vector_blocks(self.k, self.stop_channel, self.code.tail, vectors, self.first_channel)

    def _slide(self, first: Val, stop: Val, channel: Val, count: int) -> None:
        """Take one vector of channels along the row. Its weights stay in registers, and each input is loaded once.

        An input adds to the sums of all the windows that hold it. Those of windows yet to end wait in `sums`.
        """
        k, code, (height, taps) = self.k, self.code, self.code.kernel
        starts, weights = zip(*(self._filter_row(i, channel) for i in range(height)), strict=True)
        shared = shared_taps(taps, code.stride, code.dilation)
        sums = [k.variable(k.filled(0)) for _ in range(1 + math.ceil(shared / code.stride))]

        def add(tap: int, inputs: Sequence[Sequence[Val]]) -> None:
            for total, j in zip(sums, range(tap, -1, -code.stride), strict=False):
                for i, member in np.ndindex(height, code.inputs):
                    total.value = k.fma(inputs[i][member], weights[i][j][member], total.value)

        def end_window(column: Val) -> Val:
            for tap in range(shared, taps):
                place = self.arguments.origin + column * code.stride + tap * code.dilation
                is_inside, offset = (place >= 0) & (place < self.x.width), place * self.x.pixel_stride
                with k.when(is_inside):
                    add(tap, [self._load(self._advance(start, offset), channel, count) for start in starts])
                if not code.transposed:
                    # Going forward Caffe multiplies the padding too, NaN or not.
                    with k.when(is_inside ^ 1):
                        add(tap, [[k.filled(0)] * code.inputs] * height)
            values = [total.value for total in sums]
            for total, following in zip(sums, [*values[1:], k.filled(0)], strict=True):
                total.value = following
            return values[0]

        for earlier in reversed(range(1, len(sums))):
            end_window(first - earlier)
        with self.epilogue.rows(self.number + first, channel, k.some_lanes(count)) as store:
            for column in k.range(first, stop):
                with k.when(self.arguments.prefetches.differs(0)):
                    self._prefetch(starts, first, channel * (stop - first) + (column - first) * k.lanes)
                store(self.number + column, [end_window(column)])

    def _prefetch(self, starts: Sequence[Val], first: Val, done: Val) -> None:
        """As much of the next line as is `done` of this one, in order. The CPU's prefetcher cannot follow a slide."""
        k, code = self.k, self.code
        self._prefetch_results(first, done, 1)
        stride = min(code.stride, code.kernel[0])
        for start in starts[:1] if code.transposed else starts[-stride:]:
            place = (self.x.row_stride + first * self.x.pixel_stride + done * code.inputs // code.outputs) * code.stride
            prefetch_bytes(k, self._advance(start, place), stride * k.lanes * ITEMSIZES[code.dtype])

    def _prefetch_results(self, first: Val, done: Val, vectors: int) -> None:
        below = minimum(self.number + self.columns.size + first, self.arguments.last)
        self.epilogue.prefetch_row(below, done, vectors * self.k.lanes)

    def _filter_row(self, tap: int, channel: Val) -> tuple[Val, list[list[Val]]]:
        """Where the input's row for one row of the filter starts, and its weights by column and by input."""
        k, code, row = self.k, self.code, tap - self.top
        is_inside = (row >= 0) & (row < self.height)
        taps = range(tap * code.kernel[1], (tap + 1) * code.kernel[1])
        weights = [
            [k.load(self.filters, self.width * (j * code.inputs + member) + channel) for member in range(code.inputs)]
            for j in taps
        ]
        if code.transposed:
            # A gradient has no padding, so a weight that is not finite must not meet the zeros.
            weights = [[select(is_inside, each, 0) for each in members] for members in reversed(weights)]
        return select(is_inside, self._input_row(row), self.zeros), weights

    def _loop(self, first: Val, stop: Val, vectors: Sequence[tuple[Val, int]]) -> None:
        """Take a few vectors of channels along the row, with a loop over the taps of each pixel."""
        k = self.k
        with contextlib.ExitStack() as stack:
            stores = [
                stack.enter_context(self.epilogue.rows(self.number + first, channel, k.some_lanes(count)))
                for channel, count in vectors
            ]
            for column in k.range(first, stop):
                with k.when(self.arguments.prefetches.differs(0)):
                    done = vectors[0][0] * (stop - first) + (column - first) * (len(vectors) * k.lanes)
                    self._prefetch_results(first, done, len(vectors))
                totals = [k.variable(k.filled(0)) for _ in vectors]
                for pixel, weights in self._taps(column):
                    for total, (channel, count) in zip(totals, vectors, strict=True):
                        for member, seen in enumerate(self._load(pixel, channel, count)):
                            total.value = k.fma(seen, k.load(weights, self.width * member + channel), total.value)
                for store, total in zip(stores, totals, strict=True):
                    store(self.number + column, [total.value])

    def _taps(self, column: Val) -> Iterator[tuple[Val, Val]]:
        """The address of each pixel and of its weights. Going forward Caffe multiplies the padding too, NaN or not."""
        k, rows, columns = self.k, self.rows, self.columns
        left, width = k.offset(columns.taps, column), k.offset(columns.counts, column)
        taps = k.advance(self.filters, self.top * rows.tap_stride + left * columns.tap_stride)
        down: Sequence[Index] = (0, self.height) if self.code.transposed else (-self.top, rows.kernel - self.top)
        across: Sequence[Index] = (0, width) if self.code.transposed else (-left, columns.kernel - left)
        for i in k.range(*down):
            seen = self._advance(self._input_row(i), k.offset(columns.inputs, column))
            for j in k.range(*across):
                pixel = self._advance(seen, columns.input_step * j)
                is_inside = (i >= 0) & (i < self.height) & (j >= 0) & (j < width)
                yield select(is_inside, pixel, self.zeros), k.advance(taps, rows.tap_step * i + columns.tap_step * j)

    def _input_row(self, number: Val) -> Val:
        """Of those that reach this line."""
        return self.x.pixel(self.k, self.image, self.first_input + self.rows.input_step * number, 0, self.element)

    def _advance(self, pixel: Val, elements: Val) -> Val:
        return self.k.advance(pixel, elements, self.element)

    def _load(self, pixel: Val, channel: Val, count: int) -> list[Val]:
        """For each input of a group, a vector that has it in the lanes of the `count` outputs from `channel` on."""
        k, inputs, outputs = self.k, self.code.inputs, self.code.outputs
        first = channel * inputs // outputs if inputs != outputs else channel
        loaded = convert(k.load_some(pixel, first, count * inputs // outputs, self.element), self.code.dtype, k.dtype)
        if inputs == outputs == 1:
            return [loaded]
        groups = [min(lane, count - 1) // outputs * inputs for lane in range(k.lanes)]
        return [k.shuffle(loaded, loaded, [group + member for group in groups]) for member in range(inputs)]


def _depthwise_kernel(k: Emitter, code: _Code, epilogue_code: EpilogueCode) -> None:
    lines = _Line(k, code, epilogue_code)
    for line in k.range(lines.first // lines.columns.size, (lines.stop - 1) // lines.columns.size + 1):
        lines.compute(line)
