"""The matrix product. cuBLAS reads a transposed view as it lies."""

from collections.abc import Iterator

from caffec.backends.cuda.context import Call, Context
from caffec.backends.cuda.kernels.engines import caffe
from caffec.backends.cuda.kernels.formulas import zeros
from caffec.backends.cuda.tensor import Tensor
from caffec.ir import opset, vision
from caffec.ir.graph import Node, Value
from caffec.ir.kernels import Needs
from caffec.ir.layout import Need, row_major


def _needs(node: Node) -> Needs:
    return [Need(dense=True)] * 2, Need(row_major(2), dense=True)


@caffe.kernel(opset.Matmul, needs=_needs)
def matmul(context: Context, op: opset.Matmul, a: Tensor, b: Tensor, out: Tensor) -> Iterator[Call]:
    yield context.product(a, b, out) if a.size else zeros(out)


def _stack_need(stack: Value) -> Need:
    """Each matrix lies by rows or by columns, but the batch axis must be the slowest."""
    by_columns = (0, 2, 1)
    is_transposed = stack.producer is not None and stack.producer.op == opset.Transpose(by_columns)
    return Need(by_columns if is_transposed else row_major(3), dense=True)


def _batched_needs(node: Node) -> Needs:
    return [_stack_need(stack) for stack in node.operands], Need(row_major(3), dense=True)


@caffe.kernel(vision.BatchedMatmul, needs=_batched_needs)
def batched_matmul(context: Context, op: vision.BatchedMatmul, a: Tensor, b: Tensor, out: Tensor) -> Iterator[Call]:
    yield context.product(a, b, out)
