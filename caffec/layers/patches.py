"""Im2col, and the table of what a sliding window sees that it is built on."""

import math

import numpy as np

from caffec.ir import ops
from caffec.ir.graph import Value
from caffec.ir.types import Array, Shape
from caffec.ir.window import Window
from caffec.layers.base import Expansion, layer
from caffec.layers.convolution import channel_axis, read_window
from caffec.layers.shape_checks import require_output
from caffec.layers.site import LayerSite


def window_places(site: LayerSite, window: Window, size: Shape, positions: Shape) -> Array:
    """For each tap and each position, both in row order, the pixel's place in the flat image; -1 in the padding."""
    site.layer.check_table(max(math.prod(window.kernel) * math.prod(positions), math.prod(size)))
    taps = np.indices(window.kernel).reshape(len(size), math.prod(window.kernel), 1)
    starts = np.indices(positions).reshape(len(size), 1, math.prod(positions))
    places = np.zeros((taps.shape[1], starts.shape[2]), np.int64)
    for axis, extent in enumerate(size):
        along = starts[axis] * window.stride[axis] + taps[axis] * window.dilation[axis] - window.pad[axis]
        places = np.where((places >= 0) & (along >= 0) & (along < extent), places * extent + along, -1)
    return places


class Patches:
    """Reads a table of places from each plane of images (batch, channel, *spatial). Place -1 holds 0."""

    def __init__(self, site: LayerSite, x: Value, table: Array) -> None:
        self._image_shape = x.shape
        self._planes = ops.reshape(x, (math.prod(x.shape[:2]), math.prod(x.shape[2:])))
        self.places = ops.broadcast(site.constant(table.ravel()), (self._planes.shape[0], table.size), [1])

    def read(self, places: Value) -> Value:
        return ops.where(places >= 0, ops.gather(self._planes, places, 1), 0)

    def read_grad(self, places: Value, dy: Value) -> Value:
        inside = ops.where(places >= 0, ops.reshape(dy, places.shape), 0)
        return ops.reshape(ops.scatter(inside, places, 1, self._planes.shape[1]), self._image_shape)


@layer("Im2col", blocks=("convolution_param",), any_size=True)
def im2col(site: LayerSite, x: Value) -> Expansion:
    axis = channel_axis(site, x)
    channels, size = x.shape[axis], x.shape[axis + 1 :]
    window = read_window(site, len(size))
    positions = window.convolved(size)
    require_output(site, x, window, positions, "convolution_param")
    top_shape = (*x.shape[:axis], channels * math.prod(window.kernel), *positions)
    site.layer.check_size(top_shape)
    images = ops.reshape(x, (math.prod(x.shape[:axis]), channels, *size))
    patches = Patches(site, images, window_places(site, window, size, positions))
    columns = ops.reshape(patches.read(patches.places), top_shape)
    return Expansion(columns, lambda dy: ops.reshape(patches.read_grad(patches.places, dy), x.shape))
