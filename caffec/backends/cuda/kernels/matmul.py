"""The matrix product. cuBLAS reads a transposed view as it lies."""

from collections.abc import Iterator

from caffec.backends.cuda.context import Context, Step
from caffec.backends.cuda.kernels.engines import caffe
from caffec.backends.cuda.kernels.formulas import zeros
from caffec.backends.cuda.tensor import Tensor
from caffec.ir import opset
from caffec.ir.graph import Node
from caffec.ir.kernels import Needs
from caffec.ir.layout import Need, row_major


def _needs(node: Node) -> Needs:
    return [Need(dense=True)] * 2, Need(row_major(2), dense=True)


@caffe.kernel(opset.Matmul, needs=_needs)
def matmul(context: Context, op: opset.Matmul, a: Tensor, b: Tensor, out: Tensor) -> Iterator[Step]:
    yield context.product(a, b, out) if a.size else zeros(out)
