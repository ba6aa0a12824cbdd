"""Greedy non-maximum suppression on the host, for layers that treat all classes as one."""

from collections.abc import Callable

import numpy as np

from caffec.ir.types import Array


def survivors(boxes: Array, suppresses: Callable[[Array], Array], limit: int | None = None, pixel: int = 0) -> Array:
    """The indices of the first `limit` boxes that no earlier survivor `suppresses`, given their overlap.

    Overlap is intersection over union. A box is (left, top, right, bottom). With a `pixel` of 1, it includes
    its last row and column.
    """
    areas = (boxes[:, 2] - boxes[:, 0] + pixel) * (boxes[:, 3] - boxes[:, 1] + pixel)
    # Left, top, right, bottom and area, of the boxes that are still in.
    table, places = np.vstack([boxes.T, areas]), np.arange(len(boxes))
    kept: list[int] = []
    while len(places) and len(kept) != limit:
        kept.append(places[0])
        best, rivals = table[:, :1], table[:, 1:]
        width, height = np.minimum(rivals[2:4], best[2:4]) - np.maximum(rivals[:2], best[:2])
        shared = np.where((width < 0) | (height < 0), 0, (width + pixel) * (height + pixel))
        staying = ~suppresses(shared / (best[4] + rivals[4] - shared))
        table, places = rivals.compress(staying, axis=1), places[1:][staying]
    return np.array(kept, np.intp)
