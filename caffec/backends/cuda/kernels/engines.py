"""The engines, and which of them a layer gets."""

from caffec import proto
from caffec.ir.graph import Node, Value
from caffec.ir.kernels import Engine, KernelTable, Needs
from caffec.ir.layout import ANY, Need, row_major
from caffec.ir.net import Layer

cudnn = Engine("cudnn")
caffe = Engine("caffe")
nccl = Engine("nccl")


def choose_engine(layer: Layer) -> str:
    """As in Caffe for convolution. Other layers fuse with their neighbours, which cuDNN's kernels cannot."""
    if layer.type not in ("Convolution", "Deconvolution"):
        return caffe.name
    param = layer.message.convolution_param
    asked = proto.enum_name(param, "engine")
    dilated = any(dilation > 1 for dilation in param.dilation)
    if asked == "CUDNN" and dilated:
        message = "asks for engine CUDNN, which does not run dilated convolution"
        advice = "remove the engine field, or set it to CAFFE"
        raise layer.problem("bad-engine", message, "convolution_param", "engine", help=advice)
    return caffe.name if asked == "CAFFE" or dilated else cudnn.name


TABLE = KernelTable([cudnn, caffe, nccl], choose_engine, (caffe.name, nccl.name))


def _packed(value: Value) -> Need:
    return Need(row_major(value.rank), dense=True)


def all_packed(node: Node) -> Needs:
    return [_packed(value) for value in node.operands], _packed(node.outputs[0])


def row_major_result(node: Node) -> Needs:
    """For kernels that take any strides, and whose neighbouring threads write along the last axis."""
    return [ANY] * len(node.operands), Need(row_major(node.outputs[0].rank))
