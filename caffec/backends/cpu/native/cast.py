"""The Cast op, a vector at a time, for an operand of any strides."""

from caffec.backends.cpu.native import loop_nest
from caffec.backends.cpu.native.codegen.conversions import convert
from caffec.backends.cpu.native.codegen.emitter import Emitter
from caffec.backends.cpu.native.codegen.values import HELD_AS
from caffec.backends.cpu.native.engine import native
from caffec.backends.cpu.native.launch import Binder, kernel_inputs
from caffec.backends.cpu.native.schedule import Launch
from caffec.ir.graph import Node
from caffec.ir.layout import Access
from caffec.ir.opset import Cast


@native.kernel(Cast)
def bind_cast(node: Node[Cast], binder: Binder) -> list[Launch]:
    x, result = node.inputs[0], node.outputs[0]
    order = result.layout.order
    access = x.layout.access(order[-1]) if order else Access.UNIT
    loops = loop_nest.merge_axes(x.shape, order, [x.layout.strides, result.layout.strides])
    function = binder.function(_cast_kernel, x.dtype, result.dtype, access)
    return [loop_nest.launch_over(binder, function, [], [x, result], loops, transposing=access is Access.STRIDED)]


def _cast_kernel(k: Emitter, source: str, target: str, access: Access) -> None:
    words, task, _ = kernel_inputs(k)
    nest = loop_nest.Nest(k, words, task, 2, [HELD_AS[source], HELD_AS[target]])
    for (x, result), _ in nest.rows():
        for index, mask in k.vectors(nest.length):
            vector = loop_nest.load_along(k, x, index, access, nest.steps[0], mask, source)
            k.store(result, index, convert(vector, source, target), mask)
