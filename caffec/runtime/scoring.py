"""Averages a net's outputs over batches, as a solver's tests and the `test` command do."""

from collections.abc import Iterable

import numpy as np

from caffec.diagnostics import Diagnostic, quoted
from caffec.ir.types import Array
from caffec.log import logger
from caffec.runtime.net import Net
from caffec.runtime.report import output_lines
from caffec.runtime.run import Result
from caffec.runtime.tracing import traced_forward


def mean_result(results: Iterable[Result]) -> Result | None:
    """Plain means, element by element, or None of no batches."""
    sums: dict[str, Array] = {}
    loss, count = 0.0, 0
    for result in results:
        for name, array in result.blobs.items():
            if name in sums and sums[name].size != array.size:
                message = f"the output {quoted(name)} changes size between batches, so it has no mean"
                raise Diagnostic("varying-output", message, help="read it with a Silence layer")
            sums[name] = sums.get(name, np.float64(0)) + array.reshape(-1).astype(np.float64)
        loss, count = loss + result.loss, count + 1
    return Result({name: total / count for name, total in sums.items()}, loss / count) if count else None


def score(net: Net, iterations: int) -> Result | None:
    """What `caffe test` does and logs."""

    def batch(number: int) -> Result:
        result = traced_forward(net) if net.graph.debug_info else net.forward()
        for line in output_lines(net.graph, result.blobs, weighted=False):
            logger.info("Batch %d, %s", number, line)
        return result

    logger.info("Running for %d iterations.", iterations)
    if mean := mean_result(map(batch, range(iterations))):
        logger.info("Loss: %g", mean.loss)
        for line in output_lines(net.graph, mean.blobs):
            logger.info("%s", line)
    return mean
