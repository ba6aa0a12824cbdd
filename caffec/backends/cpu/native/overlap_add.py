"""Convolution with too few outputs to fill a vector, such as the last layer of a net that gives an image.

A pointwise product gives each pixel's share for every tap and output, which fills vectors, and the shares of
neighbouring pixels are then added up. For the data gradient that second half is Caffe's col2im.
"""

import math
from dataclasses import dataclass

from caffec.backends.cpu.native.codegen.emitter import Emitter
from caffec.backends.cpu.native.depthwise import Axis, bind_axis
from caffec.backends.cpu.native.engine import native
from caffec.backends.cpu.native.epilogue import Epilogue, EpilogueCode, bind_epilogue
from caffec.backends.cpu.native.images import Image, all_channels_last, line_tasks
from caffec.backends.cpu.native.launch import Binder, kernel_inputs
from caffec.backends.cpu.native.schedule import Launch
from caffec.diagnostics import InternalError
from caffec.ir import ops
from caffec.ir.graph import Node, Value
from caffec.ir.opset import Op
from caffec.ir.target import Target
from caffec.ir.types import Shape
from caffec.ir.window import POINTWISE, Window

# With fewer inputs, adding the shares up costs more than is saved. And they are to take little more memory than x.
_MIN_INPUTS = 16
_MAX_SHARES_PER_INPUT = 4


@dataclass(frozen=True)
class OverlapAdd(Op):
    """(shares), whose channels are by tap and then by output. If `transposed`, the window is on the result."""

    window: Window
    size: Shape
    transposed: bool

    def infer(self, shapes: list[Shape]) -> list[Shape]:
        (shares,) = shapes
        image, response = (self.size, shares[2:]) if self.transposed else (shares[2:], self.size)
        self.require(len(shares) == 4 and self.window.is_valid(2) and response == self.window.convolved(image), shapes)
        outputs, rest = divmod(shares[1], math.prod(self.window.kernel))
        self.require(rest == 0, shapes)
        return [(shares[0], outputs, *self.size)]


def suits(window: Window, x: Value, outputs: int, groups: int, transposed: bool, target: Target) -> bool:
    taps = math.prod(window.kernel)
    if x.rank != 4 or groups > 1 or taps == 1 or not (transposed or window.stride == (1, 1)):
        return False
    return 2 * outputs <= target.lanes(x.dtype) and x.shape[1] >= max(
        _MIN_INPUTS, taps * outputs / _MAX_SHARES_PER_INPUT
    )


def conv(window: Window, x: Value, w: Value, size: Shape, transposed: bool) -> Value:
    filters = ops.transpose(w, (2, 3, 1, 0) if transposed else (2, 3, 0, 1))
    if not transposed:
        # Caffe multiplies the padding too, so a NaN weight reaches every pixel.
        x, window = ops.pad(x, window.padding(x.shape[2:], size)), window.unpadded
    shares = ops.conv(x, ops.reshape(filters, (w.size // x.shape[1], x.shape[1], 1, 1)), POINTWISE)
    return ops.emit(OverlapAdd(window, size, transposed), shares)


@native.kernel(OverlapAdd, needs=all_channels_last, epilogue=True)
def bind_overlap_add(node: Node[OverlapAdd], binder: Binder) -> list[Launch]:
    op, shape, shares = node.op, node.outputs[0].shape, Image.of(node.inputs[0], binder)
    if shape[1] > binder.lanes:
        raise InternalError(f"{shape[1]} outputs do not fit in a vector")
    tap_row = op.window.kernel[1] * shape[1]
    rows = bind_axis(op.window, 0, op.transposed, (shares.height, shape[2]), (shares.row_stride, tap_row), binder)
    columns = bind_axis(op.window, 1, op.transposed, (shares.width, shape[3]), (shares.pixel_stride, shape[1]), binder)
    epilogue, epilogue_words = bind_epilogue(node, binder)
    function, words = binder.function(_overlap_add_kernel, shape[1], epilogue), [*shares, *rows, *columns]
    tasks = line_tasks(shape, math.prod(op.window.kernel) * binder.lanes // shape[1])
    return [binder.launch(function, [*words, *epilogue_words], tasks)]


def _overlap_add_kernel(k: Emitter, outputs: int, epilogue_code: EpilogueCode) -> None:
    words, task, _ = kernel_inputs(k)
    shares, rows, columns = words.record(Image), words.record(Axis), words.record(Axis)
    mask = k.some_lanes(outputs)
    epilogue = Epilogue(k, epilogue_code, words)
    for line in k.range(*task.take(2)):
        row = line % rows.size
        start = line // rows.size * shares.image_stride + k.offset(rows.inputs, row)
        start += k.offset(rows.taps, row) * rows.tap_stride
        for column in k.range(0, columns.size):
            first = start + k.offset(columns.inputs, column) + k.offset(columns.taps, column) * columns.tap_stride
            total = k.variable(k.filled(0))
            for i in k.range(0, k.offset(rows.counts, row)):
                for j in k.range(0, k.offset(columns.counts, column)):
                    place = i * (rows.input_step + rows.tap_step) + j * (columns.input_step + columns.tap_step)
                    total.value += k.load(shares.address, first + place, mask)
            epilogue.row(line * columns.size + column)(0, total.value, mask)
