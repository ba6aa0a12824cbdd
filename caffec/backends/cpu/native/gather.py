"""Gather and Scatter, for operands of any strides."""

import math

from caffec.backends.cpu.native import loop_nest
from caffec.backends.cpu.native.codegen.emitter import Emitter
from caffec.backends.cpu.native.codegen.values import HELD_AS, I64, Val, maximum, minimum, select
from caffec.backends.cpu.native.engine import native
from caffec.backends.cpu.native.launch import Binder, kernel_inputs, pieces, task_table
from caffec.backends.cpu.native.schedule import Launch
from caffec.ir.graph import Node
from caffec.ir.kernels import Needs
from caffec.ir.layout import ANY, Need
from caffec.ir.opset import Gather, Scatter

_ZEROED_PER_TASK = 65536
_MAX_ZEROING_TASKS = 256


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


def _dense_result(node: Node) -> Needs:
    return [ANY, ANY], Need(dense=True)


@native.kernel(Scatter, needs=_dense_result)
def bind_scatter(node: Node[Scatter], binder: Binder) -> list[Launch]:
    """A task adds up whole lines along the axis, so no two write to one place, and sums have one order."""
    axis, (values, indices), result = node.op.axis, node.inputs, node.outputs[0]
    count = min(_MAX_ZEROING_TASKS, math.ceil(result.size / _ZEROED_PER_TASK))
    stretches = task_table(pieces(result.size, count, binder.lanes))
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
