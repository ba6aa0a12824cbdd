"""Lowers a convolution to what tensor cores want: channels last, in whole vectors of 16 bytes."""

from collections.abc import Sequence

from caffec.backends.cuda.kernels.engines import cudnn, cudnn_nhwc
from caffec.backends.cuda.kernels.tuned import DIRECTIONS, accepts, accepts_nhwc
from caffec.backends.cuda.source import VECTOR_BYTES
from caffec.ir import ops, opset
from caffec.ir.graph import Node, Value
from caffec.ir.layout import channels_last
from caffec.ir.types import ITEMSIZES, computed_in

_BACK = (0, 3, 1, 2)


def to_channels_last(node: Node[opset.Convolution]) -> Sequence[Value] | None:
    op, result = node.op, node.outputs[0]
    if not accepts_nhwc(node):
        # Of one or three spatial axes, it stays row-major.
        return result.graph.append(Node(op, list(node.inputs), [], node.role, cudnn.name)) if accepts(node) else None
    # Padding would move the borders between groups.
    unit = VECTOR_BYTES // ITEMSIZES[result.dtype] if op.groups == 1 else 1
    filters = None if isinstance(op, opset.ConvWeightGrad) else 1
    operands = [_arranged(value, unit, position == filters) for position, value in enumerate(node.inputs)]
    (padded,) = result.graph.append(Node(op, operands, [], node.role, cudnn_nhwc.name))
    for axis in (0, 1) if filters is None else (1,):
        if padded.shape[axis] != result.shape[axis]:
            padded = ops.narrow(padded, axis, 0, result.shape[axis])
    return [padded]


for op_type in DIRECTIONS:
    cudnn_nhwc.lowering(op_type)(to_channels_last)


def _arranged(value: Value, unit: int, is_filters: bool) -> Value:
    """Any other image is left to the layout pass, which makes no copy if it is channels-last already."""
    if value.rank == 1:
        return ops.pad(value, [(0, -value.size % unit)])
    outputs, channels = -value.shape[0] % unit if is_filters else 0, -value.shape[1] % unit
    source, node = value, value.producer
    if node and isinstance(node.op, opset.Cast) and node.inputs[0].dtype == computed_in(value.dtype):
        # One pass can round and transpose, unless a loop that makes the value rounds it at no cost.
        source = value if node.inputs[0].made_by(opset.Map) else node.inputs[0]
    is_input = source.producer is None
    if not (is_filters or is_input or channels):
        return value
    turned = ops.emit(opset.RowMajorCast(value.dtype), ops.transpose(source, channels_last(4)))
    return ops.transpose(ops.pad(turned, [(0, outputs), (0, 0), (0, 0), (0, channels)]), _BACK)
