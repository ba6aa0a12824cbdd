"""The loop over time steps."""

import numpy as np

from caffec.backends.cpu.reference.engine import reference
from caffec.backends.cpu.reference.generic import evaluate
from caffec.ir.scan import Scan
from caffec.ir.types import Array


@reference.kernel(Scan)
def scan(op: Scan, *inputs: Array) -> list[Array]:
    weights, initial, sequences = op.split(inputs)
    results = [np.empty(shape, weights.dtype) for shape in op.infer([each.shape for each in inputs])]
    states = [state[0] for state in initial]
    for time in op.times(len(sequences[0])):
        blocks = np.hsplit(np.hstack(states[: op.fed]) @ weights, op.blocks)
        made = evaluate(op.body, [*blocks, *states, *(sequence[time] for sequence in sequences)])
        for position, (result, rows) in enumerate(zip(results, made, strict=True)):
            result[0 if position < op.states else time] = rows
        states = [state[0].copy() for state in results[: op.states]]
    return results
