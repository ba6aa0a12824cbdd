"""The CUDA backend: cuDNN for convolution (`cudnn`), and generated CUDA C with cuBLAS for every op (`caffe`)."""

from caffec.backends.base import Backend, Device, backends
from caffec.ir.kernels import KernelTable
from caffec.ir.options import Options

# Nothing is imported until it is used, so that a run on the CPU pays for none of it.


def _kernels(options: Options) -> KernelTable:
    from caffec.backends.cuda.kernels import TABLE, TENSOR_CORE_TABLE

    return TABLE if options.precision == "exact" or options.dtype != "float32" else TENSOR_CORE_TABLE


def _open(options: Options) -> Device:
    from caffec.backends.cuda.device import CudaDevice

    return CudaDevice(_kernels(options), options)


backends.add("cuda", Backend(_kernels, _open))
