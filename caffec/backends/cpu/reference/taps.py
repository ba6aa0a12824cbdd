"""A sliding window as one strided view of the padded image for each tap of the kernel."""

import dataclasses
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from caffec.ir.types import Array, Shape
from caffec.ir.window import Window


def last_axes(indices: Iterable[int | slice]) -> Any:
    return (..., *indices)


class Taps:
    def __init__(self, window: Window, size: Shape, positions: Shape) -> None:
        # A step past the whole image sees nothing however long it is, and would only cost padding.
        steps = (min(s, max(n + 2 * p, 1)) for s, n, p in zip(window.stride, size, window.pad, strict=True))
        self.window = window = dataclasses.replace(window, stride=tuple(steps))
        self.size = size
        self.positions = positions
        self.widths = window.padding(size, positions)

    def padded(self, image: Array, fill: float = 0) -> Array:
        return np.pad(image, [(0, 0)] * (image.ndim - len(self.size)) + list(self.widths), constant_values=fill)

    def cropped(self, padded: Array) -> Array:
        inside = [slice(before, before + size) for (before, _), size in zip(self.widths, self.size, strict=True)]
        return np.asarray(padded[last_axes(inside)])

    def views(self, padded: Array) -> Iterator[tuple[Shape, Array]]:
        """In row order, each tap and what it sees at every position."""
        window = self.window
        for tap in np.ndindex(window.kernel):
            axes = zip(tap, window.dilation, window.stride, self.positions, strict=True)
            yield (
                tap,
                padded[last_axes(slice(t * d, t * d + (count - 1) * s + 1, s) for t, d, s, count in axes)],
            )
