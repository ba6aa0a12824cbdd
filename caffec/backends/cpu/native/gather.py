"""The Gather op, for operands of any strides."""

from caffec.backends.cpu.native import loop_nest
from caffec.backends.cpu.native.codegen.emitter import Emitter
from caffec.backends.cpu.native.codegen.values import I64, Val, minimum, select
from caffec.backends.cpu.native.engine import native
from caffec.backends.cpu.native.launch import Binder, kernel_inputs
from caffec.backends.cpu.native.schedule import Launch
from caffec.ir.graph import Node
from caffec.ir.opset import Gather


@native.kernel(Gather)
def bind_gather(node: Node[Gather], binder: Binder) -> list[Launch]:
    axis, (x, indices), result = node.op.axis, node.inputs, node.outputs[0]
    # Along the gathered axis, the index moves through x and the loop does not.
    standing = [0 if each == axis else stride for each, stride in enumerate(x.layout.strides)]
    strides = [standing, indices.layout.strides, result.layout.strides]
    loops = loop_nest.merge_axes(result.shape, result.layout.order, strides)
    tasks = loop_nest.cut(loops, loop_nest.piece_counts(loops, transposing=False), binder.lanes)
    addresses = [binder.address(value) for value in (x, indices, result)]
    words = [x.shape[axis], x.layout.strides[axis]]
    return [loop_nest.launch(binder, binder.function(_gather_kernel), words, addresses, loops, tasks)]


def _gather_kernel(k: Emitter) -> None:
    words, task, _ = kernel_inputs(k)
    size, axis_stride = words.take(2)
    nest = loop_nest.Nest(k, words, task, 3)
    x_step, index_step, result_step = nest.steps

    def source_offset(index: Val) -> Val:
        # Clamped as a float first, since converting one that is out of range is undefined.
        bounded = select(index > 0, minimum(index, 2.0**31), 0)
        return minimum(bounded.cast("fptosi", I64), size - 1) * axis_stride

    is_a_copy = x_step.equals(1) & index_step.equals(0) & result_step.equals(1)
    for (x, indices, result), _ in nest.rows():
        with k.when(is_a_copy):
            row = k.advance(x, source_offset(k.scalar(indices)))
            for column, mask in k.vectors(nest.length):
                k.store(result, column, k.load(row, column, mask), mask)
        for column in k.range(0, select(is_a_copy, 0, nest.length)):
            offset = source_offset(k.scalar(indices, column * index_step))
            k.set_scalar(result, column * result_step, k.scalar(x, column * x_step + offset))
