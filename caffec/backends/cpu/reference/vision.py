"""Resizing, region pooling and alignment, non-maximum suppression and the batched product."""

from collections.abc import Iterator, Sequence

import numpy as np

from caffec.backends.cpu.reference.engine import reference
from caffec.ir import vision
from caffec.ir.types import Array, Shape

# For each position along an axis of a result, some pixels of the input and their weights.
_Taps = tuple[Array, Array]


def _blend(x: Array, rows: _Taps, columns: _Taps) -> Array:
    """Along the last two axes."""
    for pixels, weights in (columns, rows):
        x = (x[..., pixels] * weights).sum(-1).swapaxes(-1, -2)
    return x


def _blend_grad(dy: Array, rows: _Taps, columns: _Taps, size: Shape) -> Array:
    for (pixels, weights), length in zip((columns, rows), size[::-1], strict=True):
        dx = np.zeros((*dy.shape[:-1], length))
        np.add.at(dx.T, pixels.T, (dy[..., None] * weights).T)
        dy = dx.swapaxes(-1, -2)
    return dy


@reference.kernel(vision.Resize)
def resize(op: vision.Resize, x: Array) -> Array:
    rows, columns = map(vision.resize_taps, x.shape[2:], op.size)
    return _blend(x, rows, columns)


@reference.kernel(vision.ResizeGrad)
def resize_grad(op: vision.ResizeGrad, dy: Array) -> Array:
    rows, columns = map(vision.resize_taps, op.size, dy.shape[2:])
    return _blend_grad(dy, rows, columns, op.size)


def _clamped(numbers: Array, limit: int) -> Array:
    return np.nan_to_num(numbers.astype(np.float64)).clip(0, limit).astype(np.intp)


def _filled_bins(shape: Shape, bins: Sequence[Array]) -> Iterator[tuple[int, int, int, int, slice, slice]]:
    """The region, the row and column in its grid, and the image and pixels, of each bin that is not empty."""
    images, tops, bottoms, lefts, rights = bins

    def ranges(starts: Array, stops: Array, size: int) -> list[tuple[int, slice]]:
        first, stop = _clamped(starts, size), _clamped(stops, size)
        return [(int(n), slice(first[n], stop[n])) for n in np.flatnonzero((starts < stops) & (first < stop))]

    for region, image in enumerate(_clamped(images, shape[0] - 1)):
        across = ranges(lefts[region], rights[region], shape[3])
        for i, rows in ranges(tops[region], bottoms[region], shape[2]):
            for j, columns in across:
                yield region, i, j, image, rows, columns


@reference.kernel(vision.RegionMaxPool)
def region_max_pool(op: vision.RegionMaxPool, x: Array, *bins: Array) -> list[Array]:
    shape = op.infer([each.shape for each in (x, *bins)])[0]
    y, places = np.zeros(shape, x.dtype), np.full(shape, -1, np.int32)
    pixels = np.arange(x[:, 0].size).reshape(x[:, 0].shape)
    for region, i, j, image, rows, columns in _filled_bins(x.shape, bins):
        block = x[image, :, rows, columns].reshape(shape[1], -1)
        y[region, :, i, j] = block.max(1)
        places[region, :, i, j] = pixels[image, rows, columns].ravel()[block.argmax(1)]
    return [y, places] if op.indexed else [y]


@reference.kernel(vision.RegionMaxPoolGrad)
def region_max_pool_grad(op: vision.RegionMaxPoolGrad, dy: Array, places: Array) -> Array:
    batch, channels, height, width = op.shape
    dx = np.zeros((channels, batch * height * width))
    inside = np.nonzero((places >= 0) & (places < dx.shape[1]))
    np.add.at(dx, (inside[1], places[inside]), dy[inside])
    return dx.reshape(channels, batch, height, width).swapaxes(0, 1)


@reference.kernel(vision.PositionSensitivePool)
def position_sensitive_pool(op: vision.PositionSensitivePool, x: Array, *bins: Array) -> Array:
    y = np.zeros(op.infer([each.shape for each in (x, *bins)])[0], x.dtype)
    by_bin = x.reshape(len(x), *y.shape[1:], *x.shape[2:])
    for region, i, j, image, rows, columns in _filled_bins(x.shape, bins):
        y[region, :, i, j] = by_bin[image, :, i, j, rows, columns].mean((1, 2), np.float64)
    return y


@reference.kernel(vision.PositionSensitivePoolGrad)
def position_sensitive_pool_grad(op: vision.PositionSensitivePoolGrad, dy: Array, *bins: Array) -> Array:
    by_bin = np.zeros((op.shape[0], *dy.shape[1:], *op.shape[2:]))
    for region, i, j, image, rows, columns in _filled_bins(op.shape, bins):
        block = by_bin[image, :, i, j, rows, columns]
        block += dy[region, :, i, j, None, None] / block[0].size
    return by_bin.reshape(op.shape)


def _sample_taps(low: Array, high: Array, bins: int, samples: int, size: int) -> Iterator[tuple[int, _Taps]]:
    """Each bin along one axis of a region, with the taps of its samples. Where they lie is worked out in x's type."""
    real = low.dtype.type
    length = (high - low) / real(bins)
    count = samples or int(_clamped(np.ceil(length), vision.MAX_SAMPLES))
    for number in range(bins if count else 0):
        positions = low + real(number) * length + (np.arange(count, dtype=real) + real(0.5)) * length / real(count)
        positions = positions[(positions >= -1) & (positions <= size)].clip(0, size - 1).astype(np.float64)
        first = positions.astype(np.intp)
        pixels = np.concatenate([first, np.minimum(first + 1, size - 1)])
        yield number, (pixels[None], np.concatenate([1 - (positions - first), positions - first])[None] / count)


def _sampled_bins(
    shape: Shape, regions: Array, size: Shape, samples: int
) -> Iterator[tuple[tuple[int, slice, slice, slice], int, _Taps, _Taps]]:
    """Each bin's part of the result, its image, and its taps."""
    for region, (image, left, top, right, bottom) in enumerate(regions):
        across = list(_sample_taps(left, right, size[1], samples, shape[3]))
        for i, rows in _sample_taps(top, bottom, size[0], samples, shape[2]):
            for j, columns in across:
                part = region, slice(None), slice(i, i + 1), slice(j, j + 1)
                yield part, int(_clamped(image, shape[0] - 1)), rows, columns


@reference.kernel(vision.RegionAlign)
def region_align(op: vision.RegionAlign, x: Array, regions: Array) -> Array:
    y = np.zeros(op.infer([x.shape, regions.shape])[0], x.dtype)
    for part, image, rows, columns in _sampled_bins(x.shape, regions, op.size, op.samples):
        y[part] = _blend(x[image], rows, columns)
    return y


@reference.kernel(vision.RegionAlignGrad)
def region_align_grad(op: vision.RegionAlignGrad, dy: Array, regions: Array) -> Array:
    dx = np.zeros(op.shape)
    for part, image, rows, columns in _sampled_bins(op.shape, regions, dy.shape[2:], op.samples):
        dx[image] += _blend_grad(dy[part], rows, columns, op.shape[2:])
    return dx


def _overlaps(box: Array, others: Array) -> Array:
    """Intersection over union. As in SSD, a NaN in `box` gives 0, and one in another gives NaN."""
    low = np.where(box[:2] < others[:, :2], others[:, :2], box[:2])
    high = np.where(box[2:] > others[:, 2:], others[:, 2:], box[2:])
    shared = (high - low).prod(1)
    union = (box[2:] - box[:2]).prod() + (others[:, 2:] - others[:, :2]).prod(1) - shared
    return np.where((high - low > 0).all(1), shared / union, 0)


@reference.kernel(vision.NMS)
def nms(op: vision.NMS, boxes: Array, scores: Array) -> Array:
    result, real = np.full((*scores.shape[:2], op.capacity), -1, np.int32), scores.dtype.type
    for image, label in np.ndindex(scores.shape[:2]):
        line, threshold = scores[image, label], real(op.overlap_threshold)
        candidates = np.flatnonzero(line > real(op.score_threshold))
        kept: list[int] = []
        for index in candidates[np.argsort(-line[candidates], kind="stable")[: op.top_k]]:
            if len(kept) < op.capacity and (_overlaps(boxes[image, index], boxes[image, kept]) <= threshold).all():
                kept.append(index)
                threshold = threshold * real(op.eta) if threshold > 0.5 else threshold
        result[image, label, : len(kept)] = kept
    return result


@reference.kernel(vision.BatchedMatmul)
def batched_matmul(op: vision.BatchedMatmul, a: Array, b: Array) -> Array:
    return np.asarray(a @ b)
