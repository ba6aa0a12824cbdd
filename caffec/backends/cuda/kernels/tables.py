"""Which engine a layer gets, with tensor cores and without."""

import copy
import functools

from caffec.backends.cuda.kernels.dilation import undilate
from caffec.backends.cuda.kernels.engines import caffe, cudnn, cudnn_nhwc, nccl
from caffec.ir import opset
from caffec.ir.kernels import KernelTable
from caffec.ir.net import Layer
from caffec.registry import Registry, layer_types


def _table(nhwc: bool) -> KernelTable:
    def choose_engine(layer: Layer) -> str:
        """Most types name no engine: their generated kernels fuse with their neighbours, which cuDNN's cannot."""
        suitable = layer_types.get(layer.type).engines(layer)
        name = next((name for name in suitable if name in (cudnn.name, caffe.name)), caffe.name)
        return cudnn_nhwc.name if nhwc and name == cudnn.name else name

    own = copy.copy(caffe)
    own.lowerings = Registry("caffe lowering")
    for op_type in (opset.Conv, opset.ConvDataGrad, opset.ConvWeightGrad):
        own.lowering(op_type)(functools.partial(undilate, nhwc=nhwc))
    return KernelTable([cudnn, cudnn_nhwc, own, nccl], choose_engine, (caffe.name, nccl.name), stores_halves=True)


TABLE, TENSOR_CORE_TABLE = _table(nhwc=False), _table(nhwc=True)
