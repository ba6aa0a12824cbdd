"""Runs a forward pass again on new numbers, without working out again how.

A pass pushes the interpreter out of the caches, so each line of Python between two passes costs many times what it
would in a tight loop.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from caffec.ir.graph import Port
from caffec.ir.types import Array, Shape
from caffec.runtime.linking import Main, Preparation
from caffec.runtime.variables import Clock


class Shortcut(NamedTuple):
    """For a pass that is one program, reads only what is fed, and gives only blobs."""

    main: Main
    preparation: Preparation | None
    linked_at: int
    # Each with the shape and the type that it was fed with.
    inputs: Sequence[tuple[str, Port, Shape, np.dtype[Any]]]
    outputs: Sequence[tuple[str, Port]]

    def run(self, feed: Mapping[str, Any]) -> dict[str, Array] | None:
        """Gives None, and does nothing, unless the arrays are like those of the first pass and the weights the same."""
        main, preparation, linked_at, inputs, outputs = self
        if len(feed) != len(inputs) or linked_at != Clock.latest_move or (preparation and preparation.is_stale()):
            return None
        arrays = {}
        for name, port, shape, dtype in inputs:
            array = feed.get(name)
            if type(array) is not np.ndarray or array.shape != shape or array.dtype is not dtype:
                return None
            arrays[port] = array
        results, blobs = main.run(arrays), {}
        for name, port in outputs:
            blobs[name] = results[port]
        return blobs
