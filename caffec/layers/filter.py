"""Filter, whose batch size depends on the data."""

import math
from collections.abc import Sequence

import numpy as np

from caffec.ir.types import Array, Shape, shape_text
from caffec.layers.base import host_layer
from caffec.layers.host import HostLayer


@host_layer("Filter", bottoms=(2, None), tops=(1, None), resizes=True)
class Filter(HostLayer):
    """Keeps the items of each bottom for which the last bottom, the selector, is not 0."""

    def setup(self, bottoms: Sequence[Shape]) -> list[Shape]:
        if len(self.layer.tops) != len(bottoms) - 1:
            message = f"has {len(self.layer.tops)} tops for {len(bottoms)} bottoms"
            advice = "the last bottom selects, and each of the others needs a top"
            raise self.layer.problem("wrong-top-count", message, "top", help=advice)
        return self.reshape(bottoms)

    def reshape(self, bottoms: Sequence[Shape]) -> list[Shape]:
        """The shapes if every item is kept."""
        *batches, selector = bottoms
        if not selector or math.prod(selector[1:]) != 1:
            message = f"needs a selector with one number for each item, not of shape {shape_text(selector)}"
            raise self.layer.problem("shape-mismatch", message, "bottom", len(batches))
        for index, shape in enumerate(batches):
            if shape[:1] != selector[:1]:
                message = f"cannot select from {shape_text(shape)} with a selector of shape {shape_text(selector)}"
                raise self.layer.problem("shape-mismatch", message, "bottom", index)
        return batches

    def forward(self, bottoms: Sequence[Array]) -> list[Array]:
        self.reshape([bottom.shape for bottom in bottoms])
        kept = np.flatnonzero(bottoms[-1])
        return [batch[kept] for batch in bottoms[:-1]]

    def backward(self, top_diffs: Sequence[Array], bottoms: Sequence[Array], wanted: Sequence[bool]) -> list[Array]:
        kept = np.flatnonzero(bottoms[-1])
        gradients = [np.zeros_like(batch) for batch in bottoms[:-1]]
        for gradient, top_diff in zip(gradients, top_diffs, strict=True):
            gradient[kept] = top_diff
        return gradients
