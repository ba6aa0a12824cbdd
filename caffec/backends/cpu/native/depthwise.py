"""Convolution with one filter for each channel, or with groups of a few channels, vectorised across the groups."""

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
from caffec.backends.cpu.native.images import CHANNELS_LAST, Image, channel_tail, line_tasks, vector_blocks
from caffec.backends.cpu.native.launch import Binder, Word, kernel_inputs, pieces, task_table
from caffec.backends.cpu.native.packing import Pack, filter_matrices, is_packed, require_vectors
from caffec.backends.cpu.native.schedule import Launch
from caffec.diagnostics import InternalError
from caffec.ir import ops
from caffec.ir.graph import Node, Value
from caffec.ir.kernels import Needs
from caffec.ir.layout import Need, round_up, row_major
from caffec.ir.opset import AccumulatingMap, Cast, Op
from caffec.ir.target import LINE_BYTES, Target
from caffec.ir.types import ITEMSIZES, Shape
from caffec.ir.window import Window

_MAX_GROUP_INPUTS = 8
# So many neighbouring pixels are computed together, and share their loads; unless each takes more products than this.
_RUN_PIXELS = 4
_MAX_UNROLLED_PRODUCTS = 72
_RUNS_AHEAD = 2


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
    # For runs of pixels: the kernel, or nothing if there are none; and how many pixels apart windows and taps lie.
    kernel: Shape
    stride: int
    dilation: int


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
    rows = bind_axis(
        window, 0, op.transposed, (x.shape[2], shape[2]), (image.row_stride, window.kernel[1] * tap), binder
    )
    columns = bind_axis(window, 1, op.transposed, (x.shape[3], shape[3]), (image.pixel_stride, tap), binder)
    code = _Code(x.dtype, channel_tail(shape[1], binder.lanes), op.inputs, op.outputs, op.transposed, (), 0, 0)
    products, span = math.prod(window.kernel) * op.inputs, 0
    if products <= _MAX_UNROLLED_PRODUCTS and not (op.transposed and max(window.stride) > 1):
        dilation = -window.dilation[1] if op.transposed else window.dilation[1]
        code = code._replace(kernel=window.kernel, stride=window.stride[1], dilation=dilation)
        span = min((_RUN_PIXELS - 1) * code.stride + window.extent[1], x.shape[3])
    epilogue, epilogue_words = bind_epilogue(node, binder)
    zeros = binder.shared_zeros(span * image.pixel_stride + x.shape[1])
    words = [*image, binder.address(filters), width, zeros, shape[1], *rows, *columns, *epilogue_words]
    # A task is a range of pixels, and what to add to the address of the result.
    first, count = pieces(
        shape[0] * shape[2] * shape[3],
        len(line_tasks(shape, products)),
        row_unit(node) if epilogue.accumulators else shape[3],
    )
    tasks = task_table([first, first + count, 0])
    return [binder.launch(binder.function(_depthwise_kernel, code, epilogue), words, tasks)]


class _Line:
    """One row of one image of the result."""

    def __init__(self, k: Emitter, code: _Code, epilogue_code: EpilogueCode) -> None:
        words, task, _ = kernel_inputs(k)
        self.first, self.stop, shift = task.take(3)
        self.k, self.code, self.element = k, code, HELD_AS[code.dtype]
        self.x = words.record(Image)
        self.filters, self.width, self.zeros, self.channels = words.take(4)
        self.rows, self.columns = words.record(Axis), words.record(Axis)
        self.epilogue = Epilogue(k, epilogue_code, words, shift)

    def compute(self, line: Val) -> None:
        k, rows, columns = self.k, self.rows, self.columns
        row, column = line % rows.size, k.variable(maximum(self.first - line * columns.size, 0))
        stop = minimum(self.stop - line * columns.size, columns.size)
        self.start = self._advance(self.x.address, line // rows.size * self.x.image_stride + k.offset(rows.inputs, row))
        self.top, self.height = k.offset(rows.taps, row), k.offset(rows.counts, row)
        for _ in k.repeat(lambda: column.value < stop):
            first, in_run = column.value, self._begins_run(column.value, stop)
            if self.code.kernel:
                with k.when(in_run):
                    self._run(line * columns.size + first, first)
            with k.when(in_run ^ 1):
                self._pixel(line * columns.size + first, first)
            column.value += select(in_run, _RUN_PIXELS, 1)

    def _begins_run(self, column: Val, stop: Val) -> Val:
        """Whether all taps along the row lie in the image, for all pixels of a run."""
        k, columns = self.k, self.columns
        if not self.code.kernel:
            return column < 0
        fits = column + _RUN_PIXELS <= stop
        for end in column, select(fits, column + (_RUN_PIXELS - 1), column):
            fits &= k.offset(columns.counts, end).equals(columns.kernel)
        return fits & self.height.equals(self.rows.kernel) if self.code.transposed else fits

    def _run(self, number: Val, column: Val) -> None:
        k, code, rows = self.k, self.code, self.rows
        seen = self._advance(self.start, k.offset(self.columns.inputs, column))
        starts = []
        for tap in range(code.kernel[0]):
            row = tap - self.top
            is_inside = (row >= 0) & (row < self.height)
            starts.append(select(is_inside, self._advance(seen, rows.input_step * row), self.zeros))
        for ((channel, count),) in vector_blocks(k, self.channels, code.tail % k.lanes, 1):
            self._prefetch(starts, number, channel)
            totals = [k.filled(0)] * _RUN_PIXELS
            for i, start in enumerate(starts):
                places = {p * code.stride + j * code.dilation for p, j in np.ndindex(_RUN_PIXELS, code.kernel[1])}
                loaded = {x: self._load(self._advance(start, self.x.pixel_stride * x), channel, count) for x in places}
                for member, j in np.ndindex(code.inputs, code.kernel[1]):
                    weights = k.load(
                        self.filters, self.width * ((i * code.kernel[1] + j) * code.inputs + member) + channel
                    )
                    for p, total in enumerate(totals):
                        totals[p] = k.fma(loaded[p * code.stride + j * code.dilation][member], weights, total)
            store = self.epilogue.rows(channel, k.some_lanes(count))
            for pixel, total in enumerate(totals):
                store(number + pixel, [total])

    def _prefetch(self, starts: Sequence[Val], number: Val, channel: Val) -> None:
        """A share of a later run, in order. The CPU's prefetcher cannot follow a run's own reads."""
        k, code, ahead = self.k, self.code, _RUNS_AHEAD * _RUN_PIXELS
        self.epilogue.prefetch_row(minimum(number + ahead, self.stop - 1), channel * _RUN_PIXELS, _RUN_PIXELS * k.lanes)
        stride = min(code.stride, 2)
        for start in starts[:1] if code.transposed else starts[-stride:]:
            first = self._advance(start, (self.x.pixel_stride * ahead + channel * _RUN_PIXELS) * stride)
            for offset in range(0, stride * _RUN_PIXELS * k.lanes * ITEMSIZES[code.dtype], LINE_BYTES):
                k.prefetch(first + offset, level=2)

    def _pixel(self, number: Val, column: Val) -> None:
        k, store = self.k, self.epilogue.row(number)
        for vectors in vector_blocks(k, self.channels, self.code.tail):
            totals = [k.variable(k.filled(0)) for _ in vectors]
            for pixel, weights in self._taps(column):
                for total, (channel, count) in zip(totals, vectors, strict=True):
                    for member, seen in enumerate(self._load(pixel, channel, count)):
                        total.value = k.fma(seen, k.load(weights, self.width * member + channel), total.value)
            for total, (channel, count) in zip(totals, vectors, strict=True):
                store(channel, total.value, k.some_lanes(count))

    def _taps(self, column: Val) -> Iterator[tuple[Val, Val]]:
        """The address of each pixel and of its weights. Going forward Caffe multiplies the padding too, NaN or not."""
        k, rows, columns = self.k, self.rows, self.columns
        seen = self._advance(self.start, k.offset(columns.inputs, column))
        left, width = k.offset(columns.taps, column), k.offset(columns.counts, column)
        taps = k.advance(self.filters, self.top * rows.tap_stride + left * columns.tap_stride)
        down: Sequence[Index] = (0, self.height) if self.code.transposed else (-self.top, rows.kernel - self.top)
        across: Sequence[Index] = (0, width) if self.code.transposed else (-left, columns.kernel - left)
        for i in k.range(*down):
            for j in k.range(*across):
                pixel = self._advance(seen, rows.input_step * i + columns.input_step * j)
                is_inside = (i >= 0) & (i < self.height) & (j >= 0) & (j < width)
                yield select(is_inside, pixel, self.zeros), k.advance(taps, rows.tap_step * i + columns.tap_step * j)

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
