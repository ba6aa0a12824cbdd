"""Averages a net's outputs over batches, as a solver's tests and the `test` command do."""

import itertools
from collections.abc import Iterable, Mapping

import numpy as np

from caffec.diagnostics import Diagnostic, printable, quoted
from caffec.ir.types import Array
from caffec.log import logger
from caffec.proto import Message
from caffec.runtime.average_precision import AP_VERSIONS, Detections, evaluated_outputs, holds_results
from caffec.runtime.net import Net
from caffec.runtime.report import output_lines
from caffec.runtime.run import Result
from caffec.runtime.tracing import traced_forward

_VARYING_ADVICE = 'read it with a Silence layer; for DetectionEvaluate, set eval_type: "detection" in the solver'


def mean_result(results: Iterable[Result], detections: Mapping[str, Detections] = {}) -> Result | None:
    """Plain means, element by element, or None of no batches. Outputs in `detections` go there, and are left empty."""
    sums: dict[str, Array] = {}
    loss, count = 0.0, 0
    for result in results:
        for name, array in result.blobs.items():
            if name in detections:
                detections[name].add(array)
                array = np.empty(0)
            if name in sums and sums[name].size != array.size:
                message = f"the output {quoted(name)} changes size between batches, so it has no mean"
                raise Diagnostic("varying-output", message, help=_VARYING_ADVICE)
            sums[name] = sums.get(name, np.float64(0)) + array.reshape(-1).astype(np.float64)
        loss, count = loss + result.loss, count + 1
    return Result({name: total / count for name, total in sums.items()}, loss / count) if count else None


def detection_outputs(net: Net, solver: Message) -> dict[str, Detections]:
    """The outputs of a test net that its solver scores by their mean average precision."""
    if solver.eval_type != "detection":
        return {}
    names = [name for name in net.graph.outputs if holds_results(net.info.blob_shapes[name])]
    if not names:
        message = f'the solver has eval_type "detection", but no output of the net {quoted(net.graph.name)} is for that'
        raise Diagnostic("no-detections", message, help="end the test net with a DetectionEvaluate layer")
    return {name: Detections() for name in names}


def score(net: Net, iterations: int) -> Result | None:
    """What `caffe test` does and logs."""
    detections = {name: Detections() for name in evaluated_outputs(net.graph)}

    def batch(number: int) -> Result:
        result = traced_forward(net) if net.graph.debug_info else net.forward()
        for line in output_lines(net.graph, result.blobs | dict.fromkeys(detections, np.empty(0)), weighted=False):
            logger.info("Batch %d, %s", number, line)
        return result

    logger.info("Running for %d iterations.", iterations)
    if mean := mean_result(map(batch, range(iterations)), detections):
        logger.info("Loss: %g", mean.loss)
        for line in output_lines(net.graph, mean.blobs):
            logger.info("%s", line)
        for name, version in itertools.product(detections, AP_VERSIONS):
            logger.info("%s (%s) = %g", printable(name), version, detections[name].mean_precision(version))
    return mean
