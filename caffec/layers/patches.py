"""Im2col, and the reading of a sliding window's taps that it is built on."""

import math

import numpy as np

from caffec.ir import ops
from caffec.ir.graph import Value
from caffec.ir.types import Shape
from caffec.ir.window import Window
from caffec.layers.base import Expansion, layer
from caffec.layers.convolution import channel_axis, read_window
from caffec.layers.shape_checks import require_output
from caffec.layers.site import LayerSite


class Patches:
    """What each tap of a window sees at each position, and 0 outside the image.

    It is gathered one axis at a time, so that no table is as large as a plane.
    """

    def __init__(self, site: LayerSite, window: Window, size: Shape, positions: Shape) -> None:
        self._kernel, self._size, self._positions = window.kernel, size, positions
        self._tables = []
        for axis, length in enumerate(size):
            site.layer.check_table(max(window.kernel[axis] * positions[axis], length))
            taps = np.arange(window.kernel[axis]) * window.dilation[axis] - window.pad[axis]
            places = np.add.outer(taps, np.arange(positions[axis]) * window.stride[axis]).ravel()
            # What lies outside is read from a zero that is put after the last pixel.
            outside = (places < 0) | (places >= int(length))
            self._tables.append((site.graph.constant(np.where(outside, int(length), places), "int32"), outside.any()))

    def read(self, x: Value, planes: int) -> Value:
        """From so many planes of pixels to (planes, taps, positions), each in row order."""
        for axis, (table, is_padded) in enumerate(self._tables):
            outer, done, taps, positions, rest = self._split(axis, planes)
            lines = ops.pad(ops.reshape(x, (outer, done, self._size[axis], rest)), [(0, int(is_padded)), (0, 0)])
            seen = ops.gather(lines, ops.broadcast(table, (outer, done, table.size, rest), [2]), 2)
            x = ops.transpose(ops.reshape(seen, (outer, done, taps, positions * rest)), (0, 2, 1, 3))
        return ops.reshape(x, (planes, math.prod(self._kernel), math.prod(self._positions)))

    def read_grad(self, dy: Value, planes: int) -> Value:
        """The adjoint of `read`, but for a reshape."""
        for axis, (table, is_padded) in reversed(list(enumerate(self._tables))):
            outer, done, taps, positions, rest = self._split(axis, planes)
            turned = ops.transpose(ops.reshape(dy, (outer, taps, done, positions * rest)), (0, 2, 1, 3))
            seen = ops.reshape(turned, (outer, done, table.size, rest))
            lines = ops.scatter(seen, ops.broadcast(table, seen.shape, [2]), 2, self._size[axis] + int(is_padded))
            dy = ops.narrow(lines, 2, 0, self._size[axis]) if is_padded else lines
        return dy

    def _split(self, axis: int, planes: int) -> Shape:
        """Planes times earlier taps, earlier positions, this axis's taps and positions, and later pixels."""
        outer, done = planes * math.prod(self._kernel[:axis]), math.prod(self._positions[:axis])
        return outer, done, self._kernel[axis], self._positions[axis], math.prod(self._size[axis + 1 :])


@layer("Im2col", blocks=("convolution_param",), any_size=True)
def im2col(site: LayerSite, x: Value) -> Expansion:
    axis = channel_axis(site, x)
    channels, size = x.shape[axis], x.shape[axis + 1 :]
    window = read_window(site, len(size))
    positions = window.convolved(size)
    require_output(site, x, window, positions, "convolution_param")
    top_shape = (*x.shape[:axis], channels * math.prod(window.kernel), *positions)
    site.layer.check_size(top_shape)
    patches, planes = Patches(site, window, size, positions), math.prod(x.shape[: axis + 1])
    columns = ops.reshape(patches.read(x, planes), top_shape)
    return Expansion(columns, lambda dy: ops.reshape(patches.read_grad(dy, planes), x.shape))
