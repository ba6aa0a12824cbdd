"""The ONNX for a loop over time steps. It is unrolled: OpenCV 4 has no Scan, and ONNX's LSTM cannot start anew."""

import numpy as np

from caffec.diagnostics import Diagnostic
from caffec.export.onnx.batch import fixed
from caffec.export.onnx.elementwise import primitive
from caffec.export.onnx.image import SizeIsFixed
from caffec.export.onnx.rules import Operand, OpSite, rule
from caffec.export.onnx.tensors import Tensor, floats, narrow, node
from caffec.ir.scan import Scan

_MAX_STEPS = 4096


@rule(Scan)
def scan(op: Scan, site: OpSite) -> list[Operand]:
    batch, (_, initial, sequences) = site.batch, op.split(site.operands)
    steps, streams, _ = sequences[0].shape
    if not isinstance(steps, int):
        raise SizeIsFixed("takes a time step for each item of the batch")
    if steps > _MAX_STEPS:
        message = f"a recurrent layer would be unrolled for {steps:,} time steps, past the limit of {_MAX_STEPS:,}"
        advice = "export fewer with --shape, and carry the state from one run to the next"
        raise Diagnostic("not-exportable", message, help=advice)
    (size,) = fixed(site.shape[2:])
    rows = streams, size
    weights = site.whole(0)
    transposed = None if weights.array is None else floats(np.ascontiguousarray(weights.array.T))
    constants = [batch.number(number) for number in op.body.constants]
    wholes = [sequence.whole(batch) for sequence in sequences]

    def row_of(sequence: Tensor, time: int) -> Tensor:
        if sequence.array is not None:
            return floats(sequence.array[time])
        return batch.reshape(narrow(sequence, 0, time, time + 1) if steps > 1 else sequence, site.shape, rows)

    states = [batch.reshape(state.whole(batch), site.shape, rows) for state in initial]
    made = {}
    for time in op.times(steps):
        fed = _joined(states[: op.fed], 1)
        product = node("Gemm", fed, transposed, transB=1) if transposed else node("MatMul", fed, weights)
        blocks = [narrow(product, 1, block * size, (block + 1) * size) for block in range(op.blocks)]
        results = op.body.evaluate([*blocks, *states, *(row_of(x, time) for x in wholes)], constants, primitive)
        states = results[: op.states]
        made[time] = [batch.reshape(result, rows, site.shape) for result in results[op.states :]]
    finals = [batch.reshape(state, rows, site.shape) for state in states]
    given = [_joined(list(parts), 0) for parts in zip(*(made[time] for time in range(steps)), strict=True)]
    shape = sequences[0].shape
    return [*(Operand(x, site.shape, site.shape) for x in finals), *(Operand(x, shape, shape) for x in given)]


def _joined(parts: list[Tensor], axis: int) -> Tensor:
    return node("Concat", *parts, axis=axis) if len(parts) > 1 else parts[0]
