"""The `time` command: Caffe's lines by layer, and a table of kernels."""

import time
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import numpy as np

from caffec.diagnostics import printable
from caffec.ir import cost
from caffec.ir.graph import Node, Role, Section
from caffec.ir.opset import HostCall
from caffec.ir.types import shape_text
from caffec.log import logger
from caffec.runtime.net import Net
from caffec.runtime.run import Feed


def time_net(net: Net, iterations: int, feed: Feed | None = None) -> dict[Node, float]:
    """Log the times of forward and backward passes, and give each kernel's mean seconds.

    Timing each kernel slows a pass, so the totals come from passes of their own.
    """
    # These have no backward pass.
    run = net.forward if net.options.precision in ("int8", "fp16") else net.accumulate_gradients
    logger.info("Performing Forward")
    loss = run(feed).loss
    logger.info("Initial loss: %g\nPerforming Backward", loss)
    logger.info("*** Benchmark begins ***\nTesting for %d iterations.", iterations)
    total = 0.0
    for number in range(iterations):
        start = time.perf_counter()
        run(feed)
        seconds = time.perf_counter() - start
        total += seconds
        logger.info("Iteration: %d forward-backward time: %g ms.", number + 1, 1e3 * seconds)

    by_role: dict[Role, float] = defaultdict(float)
    for host in net.hosts.layers.values():
        for section in (Section.FORWARD, Section.BACKWARD):
            setattr(host, section, _timed(getattr(host, section), by_role, Role(host.layer, section)))
    by_node = net.executor.timings = {}
    for _ in range(iterations):
        run(feed)
    net.executor.timings = None
    by_node = {node: seconds for node, seconds in by_node.items() if not isinstance(node.op, HostCall)}
    for node, seconds in by_node.items():
        by_role[node.role] += seconds

    milliseconds = 1e3 / iterations
    logger.info("Average time per layer: ")
    for layer in net.graph.layers:
        for section in (Section.FORWARD, Section.BACKWARD):
            seconds = by_role[Role(layer, section)]
            logger.info("%10s\t%s: %g ms.", printable(layer.name), section, seconds * milliseconds)
    for section in (Section.FORWARD, Section.BACKWARD):
        seconds = sum(each for role, each in by_role.items() if role.section is section)
        logger.info("Average %s pass: %g ms.", section.title(), seconds * milliseconds)
    logger.info("Average Forward-Backward: %g ms.", total * milliseconds)
    logger.info("Total Time: %g ms.\n*** Benchmark ends ***", 1e3 * total)
    return {node: seconds / iterations for node, seconds in by_node.items()}


def _timed(function: Callable[..., Any], totals: dict[Role, float], role: Role) -> Callable[..., Any]:
    def run(*args: Any) -> Any:
        start = time.perf_counter()
        result = function(*args)
        totals[role] += time.perf_counter() - start
        return result

    return run


def kernel_table(timings: dict[Node, float]) -> str:
    """The kernels in the order they run."""
    total = sum(timings.values())
    rows = [("layer", "pass", "op", "engine", "result", "ms", "%", "GFLOP/s", "MB", "GB/s")]
    for node, seconds in timings.items():
        layer = printable(node.role.layer.name) if node.role.layer else "-"
        names = (layer, node.role.section, node.pattern, node.engine, shape_text(node.outputs[0].shape))
        rows.append((*names, *_figures(seconds, total, cost.flops(node), cost.bytes_moved(node))))
    work = (sum(map(count, timings)) for count in (cost.flops, cost.bytes_moved))
    rows.append(("total", "", "", "", "", *_figures(total, total, *work)))
    widths = np.max([list(map(len, row)) for row in rows], axis=0)
    aligners = [str.ljust] * 5 + [str.rjust] * 5
    return "\n".join(
        "  ".join(align(cell, width) for align, cell, width in zip(aligners, row, widths, strict=True)) for row in rows
    )


def _figures(seconds: float, total: float, flops: int, moved: int) -> tuple[str, str, str, str, str]:
    nanoseconds = max(1e9 * seconds, 1)
    share = 100 * seconds / total if total else 0
    return (
        f"{1e3 * seconds:.3f}",
        f"{share:.1f}",
        f"{flops / nanoseconds:.1f}",
        f"{moved / 1e6:.2f}",
        f"{moved / nanoseconds:.1f}",
    )
