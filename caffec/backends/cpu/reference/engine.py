"""The reference engine's registry. Its kernels are functions `(op, *arrays)` that return new arrays."""

from collections.abc import Callable

import numpy as np

from caffec.backends.base import Locator
from caffec.backends.cpu.memory import array_of
from caffec.diagnostics import Diagnostic
from caffec.ir.graph import Node
from caffec.ir.kernels import Engine

reference = Engine("reference")


def python_call(node: Node, locate: Locator) -> Callable[[], None]:
    function = reference.kernels.get(node.op.name).bind
    inputs = [array_of(value, locate) for value in node.inputs]
    outputs = [array_of(value, locate) for value in node.outputs]

    def call() -> None:
        # As on any other engine, overflow and NaN are results and not events.
        with np.errstate(all="ignore"):
            try:
                results = function(node.op, *inputs)
            except MemoryError:
                message = f"there is not enough memory for the working space of {node.op.name}"
                raise Diagnostic("out-of-memory", message, help="use a smaller batch, input or layer") from None
            for output, result in zip(outputs, results if isinstance(results, list) else [results], strict=True):
                output[...] = result

    return call
