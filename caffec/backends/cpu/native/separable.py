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

# Fewer, or fewer than there are columns, are in cache anyway, and are better shared out by columns.
_MIN_PIXELS = 256
_PACKED, _OPERAND = Need(row_major(4), dense=True), Need(channels_last(4), splat=True)


def _pointwise_place(node: Node) -> int:
    return next(place for place, member in enumerate(node.tail) if isinstance(member.op, direct.DirectConv))


def is_pointwise(op: direct.DirectConv) -> bool:
    return op.groups == 1 and op.window.kernel == op.window.stride == (1, 1)


def _accepts(node: Node[Any]) -> bool:
    op: Any = node.tail[_pointwise_place(node)].op
    return is_pointwise(op) and node.inputs[0].shape[0] * math.prod(node.op.size) >= max(_MIN_PIXELS, op.outputs)


def tail_needs(node: Node) -> list[Need]:
    """For the inputs of a region's later ops, but for its epilogue's. They are packed weights, or a Map's."""
    members = node.tail[:-1] if node.epilogue else node.tail
    return [_OPERAND if isinstance(op, Map) else _PACKED for op, inputs in members for _ in range(inputs)]


def _needs(node: Node) -> Needs:
    return [CHANNELS_LAST, _PACKED, *tail_needs(node)], CHANNELS_LAST


def split(node: Node, place: int) -> tuple[Node[Any], Node[Any]]:
    """A region as two, before this member of its tail. The image between them has no storage."""
    count = len(node.operands) + sum(member.inputs for member in node.tail[:place])
    first: Node[Any] = Node(node.op, node.inputs[:count], [], node.role, node.engine, node.tail[:place])
    ((shape, dtype),) = first.infer()
    image = node.outputs[0].graph.value(shape, dtype)
    image.layout, first.outputs = Layout.packed(shape, channels_last(4)), [image]
    op, tail = node.tail[place].op, node.tail[place + 1 :]
    return first, Node(op, [image, *node.inputs[count:]], node.outputs, node.role, node.engine, tail)


def bind(node: Node, binder: Binder) -> list[Launch]:
    first, second = split(node, _pointwise_place(node))
    bind_conv: Any = integer.bind_conv if isinstance(second.op, integer.IntegerConv) else direct.bind_conv
    return list(bind_conv(second, binder, *depthwise.bind_depthwise(first, binder)))


_EPILOGUES = [(), *((each,) for each in native.epilogues)]
for _between, _pointwise, _after in itertools.product(_EPILOGUES, (direct.DirectConv, integer.IntegerConv), _EPILOGUES):
    native.region(depthwise.Depthwise, *_between, _pointwise, *_after, accepts=_accepts, needs=_needs)(bind)
