"""The Gather op, for operands of any strides."""

import numpy as np

from caffec.backends.cpu.native import loop_nest
from caffec.backends.cpu.native.codegen.emitter import Emitter
from caffec.backends.cpu.native.codegen.values import I64, Val, minimum, select
from caffec.backends.cpu.native.engine import native
from caffec.backends.cpu.native.launch import Binder, Launch, kernel_inputs
from caffec.backends.cpu.native.loop_nest import DEPTH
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
    addresses = np.array([binder.address(value) for value in (x, indices, result)])
    words = [x.shape[axis], x.layout.strides[axis], *(stride for loop in loops[:DEPTH] for stride in loop.strides)]
    table = np.hstack([tasks.sizes, tasks.offsets * binder.itemsize + addresses])
    return [binder.launch(binder.function(_gather_kernel), words, table)]


def _gather_kernel(k: Emitter) -> None:
    words, task, _ = kernel_inputs(k)
    size, axis_stride = words.take(2)
    inner, middle, outer = (words.take(3) for _ in range(DEPTH))
    length, rows, planes = task.take(DEPTH)
    starts = task.take(3)

    def source_offset(index: Val) -> Val:
        # Clamped as a float first, since converting one that is out of range is undefined.
        bounded = select(index > 0, minimum(index, 2.0**31), 0)
        return minimum(bounded.cast("fptosi", I64), size - 1) * axis_stride

    for i in k.range(0, planes):
        for j in k.range(0, rows):
            x, indices, result = (k.advance(s, i * a + j * b) for s, a, b in zip(starts, outer, middle, strict=True))
            is_a_copy = inner[0].equals(1) & inner[1].equals(0) & inner[2].equals(1)
            with k.when(is_a_copy):
                row = k.advance(x, source_offset(k.scalar(indices)))
                for column, mask in k.vectors(length):
                    k.store(result, column, k.load(row, column, mask), mask)
            for column in k.range(0, select(is_a_copy, 0, length)):
                offset = source_offset(k.scalar(indices, column * inner[1]))
                k.set_scalar(result, column * inner[2], k.scalar(x, column * inner[0] + offset))
