"""Softmax over a few classes, with one line of them in each lane. Over many, its decomposition vectorises well."""

from caffec.backends.cpu.native import loop_nest
from caffec.backends.cpu.native.codegen.emitter import Emitter
from caffec.backends.cpu.native.codegen.formulas import apply
from caffec.backends.cpu.native.codegen.values import maximum
from caffec.backends.cpu.native.engine import native
from caffec.backends.cpu.native.launch import Binder, kernel_inputs
from caffec.backends.cpu.native.schedule import Launch
from caffec.ir.graph import Node
from caffec.ir.opset import Softmax

_MAX_CLASSES = 16
# Of an element, beside one that is only copied.
_WORK = 8


def _has_few_classes(node: Node) -> bool:
    return isinstance(node.op, Softmax) and node.inputs[0].shape[node.op.axis] <= _MAX_CLASSES


@native.kernel(Softmax, accepts=_has_few_classes)
def bind_softmax(node: Node[Softmax], binder: Binder) -> list[Launch]:
    axis, values = node.op.axis, [node.inputs[0], node.outputs[0]]
    words = [values[0].shape[axis], *(value.layout.strides[axis] for value in values)]
    function, loops = binder.function(_softmax_kernel), loop_nest.across(axis, values)
    return [loop_nest.launch_over(binder, function, words, values, loops, work=words[0] * _WORK)]


def _softmax_kernel(k: Emitter) -> None:
    words, task, _ = kernel_inputs(k)
    classes, stride, result_stride = words.take(3)
    nest, held = loop_nest.Nest(k, words, task, 2), k.stack(_MAX_CLASSES * k.target.vector_bytes)
    step, result_step = nest.steps
    for (x, result), _ in nest.rows():
        for line in k.range(0, nest.length, k.lanes):
            mask = k.first_lanes(nest.length - line)
            greatest, total = k.variable(k.filled(float("-inf"))), k.variable(k.filled(0))
            for each in k.range(0, classes):
                scores = k.load_strided(x, line * step + each * stride, step, mask)
                k.store(held, each * k.lanes, scores)
                greatest.value = maximum(greatest.value, scores)
            for each in k.range(0, classes):
                power = apply(k, "exp", [k.load(held, each * k.lanes) - greatest.value])
                k.store(held, each * k.lanes, power)
                total.value += power
            for each in k.range(0, classes):
                share = k.load(held, each * k.lanes) / total.value
                k.store_strided(result, line * result_step + each * result_stride, result_step, share, mask)
