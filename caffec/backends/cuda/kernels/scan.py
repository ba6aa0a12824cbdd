"""The loop over time steps: a product and a map for each."""

from collections.abc import Iterator

from caffec.backends.cuda.context import Call, Context
from caffec.backends.cuda.kernels.engines import caffe
from caffec.backends.cuda.kernels.formulas import map_
from caffec.backends.cuda.tensor import Tensor
from caffec.ir.formula import IDENTITY
from caffec.ir.graph import Node
from caffec.ir.kernels import Needs
from caffec.ir.layout import ANY, Need, row_major
from caffec.ir.opset import Map
from caffec.ir.scan import Scan


def _needs(node: Node) -> Needs:
    return [Need(dense=True), *[ANY] * (len(node.inputs) - 1)], Need(row_major(3))


def _columns(matrix: Tensor, start: int, count: int) -> Tensor:
    return matrix.transposed().narrowed(start, count).transposed()


@caffe.kernel(Scan, needs=_needs)
def scan(context: Context, op: Scan, *tensors: Tensor) -> Iterator[Call]:
    count = len(op.body.results)
    (weights, initial, sequences), results = op.split(tensors[:-count]), tensors[-count:]
    steps, streams, size = sequences[0].shape
    work = context.scratch(((op.blocks + op.states) * streams, size), weights.dtype)
    product = work.narrowed(0, op.blocks * streams).reshaped(streams, op.blocks * size)
    # The body updates the states in place.
    carried = work.narrowed(op.blocks * streams, op.states * streams).reshaped(streams, op.states * size)
    blocks = [_columns(product, block * size, size) for block in range(op.blocks)]
    states = [_columns(carried, state * size, size) for state in range(op.states)]
    for source, state in zip(initial, states, strict=True):
        yield from map_(context, Map(IDENTITY), source.at(0), state)
    for time in op.times(steps):
        yield context.product(_columns(carried, 0, op.fed * size), weights, product)
        read, written = ([each.at(time) for each in group] for group in (sequences, results[op.states :]))
        yield from map_(context, Map(op.body), *blocks, *states, *read, *states, *written)
    for state, final in zip(states, results, strict=False):
        yield from map_(context, Map(IDENTITY), state, final.at(0))
