"""Chooses an algorithm for each convolution."""

from collections.abc import Sequence

from caffec.backends.cpu.native import direct
from caffec.backends.cpu.native.engine import native
from caffec.backends.cpu.native.target import Target
from caffec.ir.graph import Node, Value
from caffec.ir.opset import Conv, ConvDataGrad, ConvWeightGrad


@native.lowering(Conv)
def lower_conv(node: Node[Conv], target: Target) -> Sequence[Value]:
    x, w = node.inputs
    return [direct.conv(node.op, x, w, target)]


@native.lowering(ConvDataGrad)
def lower_data_grad(node: Node[ConvDataGrad], target: Target) -> Sequence[Value]:
    dy, w = node.inputs
    return [direct.data_grad(node.op, dy, w, target)]


@native.lowering(ConvWeightGrad)
def lower_weight_grad(node: Node[ConvWeightGrad], target: Target) -> Sequence[Value]:
    x, dy = node.inputs
    return [direct.weight_grad(node.op, x, dy)]
