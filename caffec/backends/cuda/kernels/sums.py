"""The ops between ranks."""

import functools
from collections.abc import Iterator

from caffec.backends.cuda.context import Call, Context
from caffec.backends.cuda.exchange import Exchange
from caffec.backends.cuda.kernels.engines import all_packed, nccl
from caffec.backends.cuda.tensor import Tensor
from caffec.diagnostics import InternalError
from caffec.ir.opset import AwaitSum, StartSum


@nccl.kernel(StartSum, needs=all_packed)
def start_sum(context: Context, op: StartSum, x: Tensor, pending: Tensor) -> Iterator[Call]:
    yield functools.partial(_exchange(context).start, op.bucket, x, pending)


@nccl.kernel(AwaitSum, needs=all_packed)
def await_sum(context: Context, op: AwaitSum, *tensors: Tensor) -> Iterator[Call]:
    yield functools.partial(_exchange(context).wait, op.bucket)


def _exchange(context: Context) -> Exchange:
    if context.exchange is None:
        raise InternalError("a graph sums between ranks, but its device is not connected")
    return context.exchange
