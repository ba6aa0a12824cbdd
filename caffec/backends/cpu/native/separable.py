"""A depthwise convolution and the pointwise one after it, a band of pixels at a time, which stays in cache."""

import itertools
import math
from typing import Any

from caffec.backends.cpu.native import depthwise, direct, integer
from caffec.backends.cpu.native.engine import native
from caffec.backends.cpu.native.images import CHANNELS_LAST
from caffec.backends.cpu.native.launch import Binder
from caffec.backends.cpu.native.schedule import Launch
from caffec.ir.graph import Node
from caffec.ir.kernels import Needs
from caffec.ir.layout import Layout, Need, channels_last, row_major
from caffec.ir.opset import Map

# Fewer are in cache anyway, and are better shared out by columns.
_MIN_PIXELS = 256


def _pointwise_place(node: Node) -> int:
    return next(place for place, member in enumerate(node.tail) if isinstance(member.op, direct.DirectConv))


def _accepts(node: Node[Any]) -> bool:
    op: Any = node.tail[_pointwise_place(node)].op
    is_pointwise = op.groups == 1 and op.window.kernel == op.window.stride == (1, 1)
    return is_pointwise and node.inputs[0].shape[0] * math.prod(node.op.size) >= _MIN_PIXELS


def _needs(node: Node) -> Needs:
    packed = Need(row_major(4), dense=True)
    between = node.tail[0].inputs if isinstance(node.tail[0].op, Map) else 0
    return [CHANNELS_LAST, packed, *[Need(channels_last(4), splat=True)] * between, packed], CHANNELS_LAST


def _bind(node: Node, binder: Binder) -> list[Launch]:
    place = _pointwise_place(node)
    split = len(node.operands) + sum(member.inputs for member in node.tail[:place])
    first: Node[Any] = Node(node.op, node.inputs[:split], [], node.role, node.engine, node.tail[:place])
    ((shape, dtype),) = first.infer()
    band = node.outputs[0].graph.value(shape, dtype)
    band.layout, first.outputs = Layout.packed(shape, channels_last(4)), [band]
    op, tail = node.tail[place].op, node.tail[place + 1 :]
    second: Node[Any] = Node(op, [band, *node.inputs[split:]], node.outputs, node.role, node.engine, tail)
    bind: Any = integer.bind_conv if isinstance(op, integer.IntegerConv) else direct.bind_conv
    return list(bind(second, binder, *depthwise.bind_depthwise(first, binder)))


_EPILOGUES = [(), *((each,) for each in native.epilogues)]
for _between, _pointwise, _after in itertools.product(_EPILOGUES, (direct.DirectConv, integer.IntegerConv), _EPILOGUES):
    native.region(depthwise.Depthwise, *_between, _pointwise, *_after, accepts=_accepts, needs=_needs)(_bind)
