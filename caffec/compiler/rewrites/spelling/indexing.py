"""Slicing, gathering, joining and padding."""

import functools
from collections.abc import Sequence

import numpy as np

from caffec.compiler.rewrites.spelling import basic
from caffec.compiler.rewrites.spelling.arithmetic import full_like
from caffec.compiler.rewrites.spelling.draft import Blob
from caffec.compiler.rewrites.spelling.refusals import Unspellable, first_of
from caffec.compiler.rewrites.spelling.views import Tensor, View, draft_of, stored, stored_order, transpose
from caffec.ir.types import Array, Shape
from caffec.ir.window import Window

Widths = Sequence[tuple[int, int]]

# Past these, a filter, a Slice and a matrix that only pick elements are no longer the short way.
_MAX_KERNEL, _MAX_PIECES, _MAX_MATRIX = 8, 64, 2**22


def take(x: Tensor, axis: int, indices: Sequence[int] | Array) -> Tensor:
    """NumPy's, for indices that are in range and not negative."""
    places = np.asarray(indices, np.int64)
    if isinstance(x, np.ndarray):
        return x.take(places, axis)
    if np.array_equal(places, np.arange(x.shape[axis])):
        return x
    order, restore = stored_order(x)
    return restore(_take(stored(transpose(x, order)), order.index(axis), places))


def _take(x: Blob, axis: int, places: Array) -> Blob:
    steps, size = np.diff(places), x.shape[axis]
    runs = [(int(run[0]), int(run[-1]) + 1) for run in np.split(places, np.flatnonzero(steps != 1) + 1)]
    by_slices, by_matrix = functools.partial(_join, x, axis, runs), functools.partial(_select, x, axis, places)
    by_filter = functools.partial(_stride, x, axis, int(places[0]), int(steps[0]) if steps.size else 1, len(places))
    is_regular = len(runs) == 1 or (steps[0] > 0 and (steps == steps[0]).all())
    is_tidy = "Silence" in x.draft.vocabulary or len(np.unique(places)) == size
    if is_regular and (len(runs) > 1 or not is_tidy):
        return first_of(by_filter, by_matrix, by_slices)
    if len(runs) > _MAX_PIECES or not is_tidy:
        return first_of(by_matrix, by_slices)
    return first_of(by_slices, *([by_filter] if is_regular else []), by_matrix)


def _join(x: Blob, axis: int, runs: Sequence[tuple[int, int]]) -> Blob:
    if len(runs) == 1 and (x, axis, runs[0]) in x.draft.known:
        return x.draft.known[x, axis, runs[0]]
    pieces = {start: (stop, y) for (start, stop), y in basic.split(x, axis, [n for run in runs for n in run]).items()}
    parts = []
    for start, stop in runs:
        while start < stop:
            start, piece = pieces[start]
            parts.append(piece)
    return basic.concat(parts, axis)


def _select(x: Blob, axis: int, places: Array) -> Blob:
    if len(places) * x.shape[axis] > _MAX_MATRIX:
        raise Unspellable("picks too many elements one by one")
    return basic.mix(x, axis, np.equal.outer(places, np.arange(x.shape[axis])))


def _stride(x: Blob, axis: int, start: int, step: int, count: int) -> Blob:
    stop = start + (count - 1) * step + 1
    if x.shape[axis] - (count - 1) * step > _MAX_KERNEL + step and "Silence" in x.draft.vocabulary:
        x, start = _join(x, axis, [(start, stop)]), 0
    shape = basic.resized(x.shape, axis, count)
    if x.ndim != 4 or axis < 2:
        x, axis = basic.around(x, axis, axis + 1), 2
    starts, steps = (basic.resized(others, axis - 2, n) for others, n in (((0, 0), start), ((1, 1), step)))
    return basic.reshape(sample(x, starts, basic.resized(x.shape[2:], axis - 2, count), steps), shape)


def sample(x: Blob, starts: Shape, counts: Shape, steps: Shape = (1, 1)) -> Blob:
    """A grid of pixels, which are 0 outside the image, by a filter with a single tap."""
    pads, kernel = [], []
    for size, start, count, step in zip(x.shape[2:], starts, counts, steps, strict=True):
        pads.append(max(0, -start, start + (count - 1) * step + 1 - size))
        kernel.append(max(start + pads[-1], size + 2 * pads[-1] - count * step) + 1)
    taps = np.zeros(kernel)
    taps[starts[0] + pads[0], starts[1] + pads[1]] = 1
    return basic.depthwise(x, taps, steps, tuple(pads))


def narrow(x: Tensor, axis: int, start: int, size: int) -> Tensor:
    return take(x, axis, np.arange(start, start + size))


def split(x: Tensor, axis: int, sizes: Sequence[int]) -> list[Tensor]:
    stops = np.cumsum(sizes).tolist()
    if isinstance(x, np.ndarray):
        return list(np.split(x, stops[:-1], axis))
    order, restore = stored_order(x)
    pieces = basic.split(stored(transpose(x, order)), order.index(axis), stops)
    return [
        restore(pieces[stop - size, stop]) if size else np.zeros(basic.resized(x.shape, axis, 0))
        for size, stop in zip(sizes, stops, strict=True)
    ]


def concat(parts: Sequence[Tensor], axis: int) -> Tensor:
    parts = [x for x in parts if x.shape[axis]]
    computed = [x for x in parts if not isinstance(x, np.ndarray)]
    if not computed:
        return np.concatenate(parts, axis)  # type: ignore[arg-type]
    order, restore = stored_order(computed[0])
    if any(isinstance(y := transpose(x, order), View) and y.is_permuted for x in computed):
        order, restore = list(range(len(order))), lambda y: y
    model, axis, blobs = stored(transpose(computed[0], order)), order.index(axis), []
    for x in (transpose(x, order) for x in parts):
        is_uniform = isinstance(x, np.ndarray) and x.min() == x.max()
        blobs.append(
            _margin(model, axis, x.shape[axis], float(np.max(x))) if is_uniform else stored(x, draft_of(model))  # type: ignore[arg-type]
        )
    return restore(basic.concat(blobs, axis))


def _margin(x: Blob, axis: int, width: int, value: float) -> Blob:
    if width == x.shape[axis]:
        return full_like(x, value)
    return basic.tile(full_like(narrow(x, axis, 0, 1), value), axis, width)


def crop(x: Blob, starts: Shape, size: Shape) -> Blob:
    """A block of each image. Crop takes its size from a second bottom, which a small pooling makes."""
    if size == x.shape[2:]:
        return x
    kernel = tuple(before - after + 1 for before, after in zip(x.shape[2:], size, strict=True))

    def by_crop() -> Blob:
        shape, settings = (*x.shape[:2], *size), {"axis": 2, "offset": starts}
        model = basic.pooling(x, "MAX", Window(kernel, (1, 1), (0, 0), (1, 1)), size)
        return x.draft.add("Crop", [x, model], [shape], crop_param=settings, propagate_down=[True, False])[0]

    def by_slices() -> Blob:
        y: Tensor = x
        for axis, (start, length) in enumerate(zip(starts, size, strict=True), 2):
            y = narrow(y, axis, start, length)
        return stored(y)

    if x.ndim == 4 and max(kernel) <= 3:
        return first_of(by_crop, lambda: sample(x, starts, size), by_slices)
    return by_slices()


def pad(x: Tensor, widths: Widths, mode: str = "constant", value: float = 0) -> Tensor:
    """In NumPy's modes. A negative width cuts."""
    for axis, (before, after) in enumerate(widths):
        x = take(x, axis, np.arange(max(-before, 0), x.shape[axis] - max(-after, 0)))
    widths = [(max(before, 0), max(after, 0)) for before, after in widths]
    if not np.any(widths):
        return x
    if mode != "constant":
        for axis, width in enumerate(widths):
            x = take(x, axis, np.pad(np.arange(x.shape[axis]), width, mode))  # type: ignore[call-overload]
        return x
    order, restore = stored_order(x)
    return restore(_pad(stored(transpose(x, order)), [widths[axis] for axis in order], value))


def _pad(x: Blob, widths: Widths, value: float) -> Blob:
    def by_margins() -> Blob:
        y = x
        for axis, (before, after) in enumerate(widths):
            margins = {width: _margin(y, axis, width, value) for width in {before, after} if width}
            y = basic.concat([each for each in (margins.get(before), y, margins.get(after)) if each], axis)
        return y

    def by_filter() -> Blob:
        size = tuple(n + sum(width) for n, width in zip(x.shape[2:], widths[2:], strict=True))
        return sample(x, tuple(-before for before, _ in widths[2:]), size)

    if value or x.ndim != 4 or np.any(widths[:2]):
        y = by_margins()
    elif max(abs(before - after) for before, after in widths) < _MAX_KERNEL:
        y = first_of(by_filter, by_margins)
    else:
        y = first_of(by_margins, by_filter)
    y.recipe = ("pad", x, widths) if value == 0 and not np.any(widths[:2]) else ()
    return y
