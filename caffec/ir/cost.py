"""What a node costs by its definition: a kernel that saves arithmetic shows as a higher rate, not a lower count."""

import math

from caffec.ir import opset
from caffec.ir.graph import Node, Value
from caffec.ir.types import Shape


def flops(node: Node) -> int:
    """A multiply-add counts as two, and any other primitive, `exp` included, as one."""
    shapes = [value.shape for value in node.inputs]
    total, taken = 0, 0
    passed: list[Shape] = []
    for op, count in [(node.op, len(node.operands)), *node.tail]:
        operands, taken = passed + shapes[taken : taken + count], taken + count
        passed = op.infer(operands)[:1]
        total += _op_flops(op, operands, passed[0])
    return total


def _op_flops(op: opset.Op, operands: list[Shape], result: Shape) -> int:
    # An engine's own ops, such as those on packed weights, say what they cost.
    if own := getattr(op, "flops", None):
        return int(own(operands))
    match op:
        case opset.Matmul():
            return 2 * math.prod(result) * operands[0][1]
        case opset.Conv():
            return 2 * math.prod(result) * math.prod(operands[1][1:])
        case opset.ConvDataGrad():
            return 2 * math.prod(operands[0]) * math.prod(operands[1][1:])
        case opset.ConvWeightGrad():
            return 2 * math.prod(operands[1]) * math.prod(result[1:])
        case opset.Map():
            return len(op.formula.primitives) * math.prod(result)
        case opset.Reduce() | opset.Moments():
            return (len(op.formula.primitives) + len(op.formula.results)) * math.prod(operands[0])
        case opset.MaxPool() | opset.QuantisedMaxPool() | opset.AvePool():
            return math.prod(result) * math.prod(op.window.kernel)
        case opset.AvePoolGrad():
            return math.prod(operands[0]) * math.prod(op.window.kernel)
        case opset.MaxPoolGrad() | opset.Scatter() | opset.Ranking():
            return math.prod(operands[0])
        case opset.Softmax():
            return 5 * math.prod(result)
        case opset.ChannelWindow():
            return (2 * op.size + 4) * math.prod(result) * len(operands)
    return 0


def bytes_moved(node: Node) -> int:
    """The least that must be read and written: each input and output once."""
    return sum(map(_stored_bytes, dict.fromkeys([*node.inputs, *node.outputs])))


def _stored_bytes(value: Value) -> int:
    """A broadcast has no more in memory than its source."""
    if value.producer and isinstance(value.producer.op, opset.View):
        return min(value.nbytes, _stored_bytes(value.producer.inputs[0]))
    return value.nbytes
