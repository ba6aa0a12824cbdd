"""What a node costs by its definition: a kernel that saves arithmetic shows as a higher rate, not a lower count."""

import math

from caffec.ir import opset
from caffec.ir.graph import Node, Value


def flops(node: Node) -> int:
    """A multiply-add counts as two, and any other primitive, `exp` included, as one."""
    epilogue = len(node.epilogue.primitives) * node.outputs[0].size if node.epilogue else 0
    return _op_flops(node.op, node.operands, node.outputs[0]) + epilogue


def _op_flops(op: opset.Op, operands: list[Value], result: Value) -> int:
    # An engine's own ops, such as those on packed weights, say what they cost.
    if own := getattr(op, "flops", None):
        return int(own([value.shape for value in operands]))
    match op:
        case opset.Matmul():
            return 2 * result.size * operands[0].shape[1]
        case opset.Conv():
            return 2 * result.size * math.prod(operands[1].shape[1:])
        case opset.ConvDataGrad():
            return 2 * operands[0].size * math.prod(operands[1].shape[1:])
        case opset.ConvWeightGrad():
            return 2 * operands[1].size * math.prod(result.shape[1:])
        case opset.Map():
            return len(op.formula.primitives) * result.size
        case opset.Reduce():
            return (len(op.formula.primitives) + len(op.formula.results)) * operands[0].size
        case opset.MaxPool() | opset.AvePool():
            return result.size * math.prod(op.window.kernel)
        case opset.AvePoolGrad():
            return operands[0].size * math.prod(op.window.kernel)
        case opset.MaxPoolGrad() | opset.Scatter():
            return operands[0].size
        case opset.Softmax():
            return 5 * result.size
        case opset.ChannelWindow():
            return (2 * op.size + 4) * result.size * len(operands)
    return 0


def bytes_moved(node: Node) -> int:
    """The least that must be read and written: each input and output once."""
    return sum(map(_stored_bytes, dict.fromkeys([*node.inputs, *node.outputs])))


def _stored_bytes(value: Value) -> int:
    """A broadcast has no more in memory than its source."""
    if value.producer and isinstance(value.producer.op, opset.View):
        return min(value.nbytes, _stored_bytes(value.producer.inputs[0]))
    return value.nbytes
