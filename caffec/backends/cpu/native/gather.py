"""Gather and Scatter, for operands of any strides."""

import math

from caffec.backends.cpu.native import loop_nest
from caffec.backends.cpu.native.codegen.emitter import Emitter
from caffec.backends.cpu.native.codegen.values import HELD_AS, I32, I64, Val, maximum, minimum, select
from caffec.backends.cpu.native.engine import native
from caffec.backends.cpu.native.epilogue import Epilogue, EpilogueCode, bind_epilogue
from caffec.backends.cpu.native.launch import Binder, kernel_inputs, pieces, task_table
from caffec.backends.cpu.native.schedule import Launch
from caffec.ir.graph import Node, Value
from caffec.ir.kernels import Needs
from caffec.ir.layout import ANY, Need, round_up
from caffec.ir.opset import Broadcast, Gather, Map, Scatter

_TASK_ELEMENTS = 65536
_MAX_TASKS = 64


def _clamped(index: Val, size: Val) -> Val:
    return minimum(maximum(index.resized(I64), 0), size - 1)


@native.kernel(Gather)
def bind_gather(node: Node[Gather], binder: Binder) -> list[Launch]:
    axis, (x, indices), result = node.op.axis, node.inputs, node.outputs[0]
    # Along the gathered axis, the index moves through x and the loop does not.
    standing = [0 if each == axis else stride for each, stride in enumerate(x.layout.strides)]
    order = [each for each in result.layout.order if result.shape[each] > 1]
    loops = loop_nest.merge_axes(result.shape, tuple(order), [standing, indices.layout.strides, result.layout.strides])
    function = binder.function(_gather_kernel, x.dtype, indices.dtype)
    return [
        loop_nest.launch_over(binder, function, [x.shape[axis], x.layout.strides[axis]], [x, indices, result], loops)
    ]


def _gather_kernel(k: Emitter, dtype: str, index_type: str) -> None:
    words, task, _ = kernel_inputs(k)
    size, axis_stride = words.take(2)
    element, integer = HELD_AS[dtype], HELD_AS[index_type]
    nest = loop_nest.Nest(k, words, task, 3, [element, integer, element])
    x_step, index_step, result_step = nest.steps
    is_a_copy = x_step.equals(1) & index_step.equals(0) & result_step.equals(1)
    for (x, indices, result), _ in nest.rows():
        with k.when(is_a_copy):
            row = k.advance(x, _clamped(k.scalar(indices, 0, integer), size) * axis_stride, element)
            for column, mask in k.vectors(nest.length):
                k.store(result, column, k.load(row, column, mask, element), mask)
        for column in k.range(0, select(is_a_copy, 0, nest.length)):
            offset = _clamped(k.scalar(indices, column * index_step, integer), size) * axis_stride
            k.set_scalar(result, column * result_step, k.scalar(x, column * x_step + offset, element))


def _task_count(result: Value) -> int:
    return min(_MAX_TASKS, math.ceil(result.size / _TASK_ELEMENTS))


def _dense_result(node: Node) -> Needs:
    return [ANY, ANY], Need(dense=True)


@native.kernel(Scatter, needs=_dense_result)
def bind_scatter(node: Node[Scatter], binder: Binder) -> list[Launch]:
    """A task adds up whole lines along the axis, so no two write to one place, and sums have one order."""
    axis, (values, indices), result = node.op.axis, node.inputs, node.outputs[0]
    stretches = task_table(pieces(result.size, _task_count(result), binder.lanes))
    operands, length = [values, indices, result], values.shape[axis]
    words = [length, node.op.size, *(each.layout.strides[axis] for each in operands)]
    function, loops = binder.function(_scatter_kernel, indices.dtype), loop_nest.across(axis, operands)
    return [
        binder.launch(binder.function(_zero_kernel), [binder.address(result)], stretches),
        loop_nest.launch_over(binder, function, words, operands, loops, work=length),
    ]


def _zero_kernel(k: Emitter) -> None:
    words, task, _ = kernel_inputs(k)
    result, (start, count) = words.next(), task.take(2)
    for index, mask in k.vectors(count):
        k.store(result, start + index, k.filled(0), mask)


def _scatter_kernel(k: Emitter, index_type: str) -> None:
    words, task, _ = kernel_inputs(k)
    length, size, value_stride, index_stride, result_stride = words.take(5)
    integer = HELD_AS[index_type]
    nest = loop_nest.Nest(k, words, task, 3, [k.real, integer, k.real])
    value_step, index_step, result_step = nest.steps
    adds_rows = value_step.equals(1) & index_step.equals(0) & result_step.equals(1)
    # Whichever loop takes the shorter steps through the values goes inside.
    axis_is_inner = value_stride < value_step
    for (values, indices, result), _ in nest.rows():
        for position in k.range(0, select(adds_rows, length, 0)):
            source = k.advance(values, position * value_stride)
            row = k.advance(result, _clamped(k.scalar(indices, position * index_stride, integer), size) * result_stride)
            for column, mask in k.vectors(nest.length):
                k.store(row, column, k.load(row, column, mask) + k.load(source, column, mask), mask)
        for outer in k.range(0, select(adds_rows, 0, select(axis_is_inner, nest.length, length))):
            for inner in k.range(0, select(axis_is_inner, length, nest.length)):
                position, column = select(axis_is_inner, inner, outer), select(axis_is_inner, outer, inner)
                index = _clamped(k.scalar(indices, position * index_stride + column * index_step, integer), size)
                place = index * result_stride + column * result_step
                value = k.scalar(values, position * value_stride + column * value_step)
                k.set_scalar(result, place, k.scalar(result, place) + value)


def _scatters_rows(node: Node[Scatter]) -> bool:
    """Whether whole rows are added into a matrix, as in the gradient of an Embed table."""
    indices = node.operands[1]
    view = indices.producer and indices.producer.op
    return node.op.axis == 0 and indices.rank == 2 and isinstance(view, Broadcast) and view.axes == (0,)


def _contiguous_rows(node: Node) -> Needs:
    return [Need((0, 1)), ANY], Need((0, 1))


@native.region(Scatter, Map, accepts=_scatters_rows, needs=_contiguous_rows)
def bind_scatter_rows(node: Node[Scatter], binder: Binder) -> list[Launch]:
    """Each row is summed just before its epilogue, so a table is updated without its gradient ever being stored."""
    (values, indices), result = node.operands, node.outputs[0]
    epilogue, epilogue_words = bind_epilogue(node, binder)
    starts, heights = pieces(node.op.size, _task_count(result))
    width = round_up(values.shape[1], binder.lanes)
    words = [*values.shape, width, node.op.size]
    words += [word for each in (values, indices) for word in (binder.address(each), each.layout.strides[0])]
    function = binder.function(_scatter_rows_kernel, indices.dtype, epilogue)
    scratch = width + values.shape[0] + int(heights.max())
    return [binder.launch(function, [*words, *epilogue_words], task_table([starts, heights]), scratch)]


def _scatter_rows_kernel(k: Emitter, index_type: str, code: EpilogueCode) -> None:
    words, task, total = kernel_inputs(k)
    count, columns, width, size, values, value_stride, indices, index_stride = words.take(8)
    epilogue, (first, height) = Epilogue(k, code, words), task.take(2)
    # For each of the task's rows, a linked list of the values' rows that go there, in rising order. -1 ends a list.
    links = k.advance(total, width)
    heads = k.advance(links, count, I32)
    for row in k.range(0, height):
        k.set_scalar(heads, row, k.integer(-1).resized(I32))
    for later in k.range(0, count):
        position = count - 1 - later
        row = _clamped(k.scalar(indices, position * index_stride, HELD_AS[index_type]), size) - first
        with k.when((row >= 0) & (row < height)):
            k.set_scalar(links, position, k.scalar(heads, row, I32))
            k.set_scalar(heads, row, position.resized(I32))
    for row in k.range(0, height):
        for column in k.range(0, width, k.lanes):
            k.store(total, column, k.filled(0))
        source = k.variable(k.offset(heads, row))
        for _ in k.repeat(lambda: source.value >= 0):  # noqa: B023 (called at once)
            for column, mask in k.vectors(columns):
                k.store(
                    total, column, k.load(total, column) + k.load(values, source.value * value_stride + column, mask)
                )
            source.value = k.offset(links, source.value)
        store = epilogue.row(first + row)
        for column, mask in k.vectors(columns):
            store(column, k.load(total, column), mask)
