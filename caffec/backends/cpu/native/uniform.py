"""The Uniform op: `ir.random`, a vector at a time."""

import math

from caffec.backends.cpu.native.codegen.emitter import Emitter
from caffec.backends.cpu.native.codegen.values import I32, Val
from caffec.backends.cpu.native.engine import native
from caffec.backends.cpu.native.launch import Binder, kernel_inputs, pieces, task_table
from caffec.backends.cpu.native.schedule import Launch
from caffec.ir.graph import Node
from caffec.ir.kernels import Needs
from caffec.ir.layout import Need, row_major
from caffec.ir.opset import Uniform
from caffec.ir.random import FRACTION_BITS, MIX_ROUNDS

_TASK_ELEMENTS = 16384


def _needs(node: Node) -> Needs:
    return [Need((0,), dense=True)], Need(row_major(node.outputs[0].rank), dense=True)


@native.kernel(Uniform, needs=_needs)
def bind_uniform(node: Node[Uniform], binder: Binder) -> list[Launch]:
    result = node.outputs[0]
    tasks = task_table(pieces(result.size, math.ceil(result.size / _TASK_ELEMENTS), binder.lanes))
    arguments = [binder.address(node.inputs[0]), binder.address(result), node.op.salt]
    return [binder.launch(binder.function(_uniform_kernel), arguments, tasks)]


def _mix(x: Val) -> Val:
    for shift, factor in MIX_ROUNDS:
        x = (x ^ x.shift_in_zeros(shift)) * factor
    return x


def _uniform_kernel(k: Emitter) -> None:
    arguments, task, _ = kernel_inputs(k)
    key, result, salt = arguments.take(3)
    start, count = task.take(2)

    def narrow(word: Val) -> Val:
        return k.splat(word.cast("trunc", I32))

    stream = _mix(narrow(k.offset(key, 0) ^ salt))
    draw = _mix(narrow(k.offset(key, 1)) + stream)
    for index, mask in k.vectors(count):
        bits = _mix(_mix(narrow(start + index) + k.lane_numbers() + draw) ^ stream ^ _mix(draw))
        fraction = bits.shift_in_zeros(32 - FRACTION_BITS).cast("sitofp", k.real)
        k.store(result, start + index, fraction * 2.0**-FRACTION_BITS, mask)
