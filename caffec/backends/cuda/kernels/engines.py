"""The engines, and the layouts that many of their kernels ask for."""

from caffec.ir.graph import Node, Value
from caffec.ir.kernels import Engine, Needs
from caffec.ir.layout import ANY, Need, row_major

cudnn = Engine("cudnn")
cudnn_nhwc = Engine("cudnn_nhwc")
caffe = Engine("caffe")
nccl = Engine("nccl")


def _packed(value: Value) -> Need:
    return Need(row_major(value.rank), dense=True)


def all_packed(node: Node) -> Needs:
    return [_packed(value) for value in node.operands], _packed(node.outputs[0])


def row_major_result(node: Node) -> Needs:
    """For kernels that take any strides, and whose neighbouring threads write along the last axis."""
    return [ANY] * len(node.operands), Need(row_major(node.outputs[0].rank))
