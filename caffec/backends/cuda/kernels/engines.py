"""The engines, and which of them a layer gets."""

from caffec.ir.graph import Node, Value
from caffec.ir.kernels import Engine, KernelTable, Needs
from caffec.ir.layout import ANY, Need, row_major
from caffec.ir.net import Layer
from caffec.registry import layer_types

cudnn = Engine("cudnn")
caffe = Engine("caffe")
nccl = Engine("nccl")


def choose_engine(layer: Layer) -> str:
    """Most types name no engine: their generated kernels fuse with their neighbours, which cuDNN's cannot."""
    suitable = layer_types.get(layer.type).engines(layer)
    return next((name for name in suitable if name in (cudnn.name, caffe.name)), caffe.name)


TABLE = KernelTable([cudnn, caffe, nccl], choose_engine, (caffe.name, nccl.name), stores_halves=True)


def _packed(value: Value) -> Need:
    return Need(row_major(value.rank), dense=True)


def all_packed(node: Node) -> Needs:
    return [_packed(value) for value in node.operands], _packed(node.outputs[0])


def row_major_result(node: Node) -> Needs:
    """For kernels that take any strides, and whose neighbouring threads write along the last axis."""
    return [ANY] * len(node.operands), Need(row_major(node.outputs[0].rank))
