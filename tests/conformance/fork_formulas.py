"""The fork layers as plain loops, which the cases in `cases/forks.py` take for their oracle."""

import itertools
import math

import numpy as np


def normalize(x, scale, axes, eps=1e-10):
    return x / np.sqrt((x * x).sum(axes, keepdims=True) + eps) * np.reshape(scale, (-1,) + (1,) * (x.ndim - 2))


def standardize(x, eps):
    return (x - x.mean((0, 2, 3), keepdims=True)) / np.sqrt(x.var((0, 2, 3), keepdims=True) + eps)


def interp(x, height, width):
    for axis, size in ((2, height), (3, width)):
        known = np.arange(x.shape[axis])
        wanted = np.linspace(0, known[-1], size)
        x = np.apply_along_axis(lambda line, wanted, known: np.interp(wanted, known, line), axis, x, wanted, known)
    return x


def unpool(x, places, height, width):
    y = np.zeros((*x.shape[:2], height * width))
    for index in np.ndindex(x.shape):
        y[(*index[:2], int(places[index]))] = x[index]
    return y.reshape(*x.shape[:2], height, width)


def _round(number):
    return math.copysign(math.floor(abs(number) + 0.5), number)


def _lines(start, stop):
    return slice(max(int(start), 0), max(int(stop), 0))


def roi_pool(x, rois, height, width, scale):
    y = np.zeros((len(rois), x.shape[1], height, width))
    for r, i, j in np.ndindex(len(rois), height, width):
        left, top, right, bottom = (_round(corner * scale) for corner in rois[r, 1:])
        tall, wide = max(bottom - top + 1, 1) / height, max(right - left + 1, 1) / width
        rows = _lines(top + math.floor(i * tall), top + math.ceil((i + 1) * tall))
        columns = _lines(left + math.floor(j * wide), left + math.ceil((j + 1) * wide))
        block = x[int(rois[r, 0]), :, rows, columns]
        y[r, :, i, j] = block.max((1, 2)) if block.size else 0
    return y


def psroi_pool(x, rois, depth, side, scale):
    y = np.zeros((len(rois), depth, side, side))
    for r, c, i, j in np.ndindex(y.shape):
        left, top, right, bottom = (
            np.array([_round(corner) for corner in rois[r, 1:]]) + np.array([0, 0, 1, 1])
        ) * scale
        tall, wide = max(bottom - top, 0.1) / side, max(right - left, 0.1) / side
        rows = _lines(math.floor(top + i * tall), math.ceil(top + (i + 1) * tall))
        columns = _lines(math.floor(left + j * wide), math.ceil(left + (j + 1) * wide))
        block = x[int(rois[r, 0]), (c * side + i) * side + j, rows, columns]
        y[r, c, i, j] = block.mean() if block.size else 0
    return y


def _bilinear(planes, y, x):
    height, width = planes.shape[1:]
    if not (-1 <= y <= height and -1 <= x <= width):
        return 0
    down = np.maximum(1 - abs(np.arange(height) - np.clip(y, 0, height - 1)), 0)
    across = np.maximum(1 - abs(np.arange(width) - np.clip(x, 0, width - 1)), 0)
    return planes @ across @ down


def roi_align(x, rois, height, width, samples):
    y = np.zeros((len(rois), x.shape[1], height, width))
    for r, i, j in np.ndindex(len(rois), height, width):
        image, left, top, right, bottom = rois[r]
        tall, wide = (bottom - top) / height, (right - left) / width
        rows, columns = (samples or max(math.ceil(length), 0) for length in (tall, wide))
        for a, b in np.ndindex(rows, columns):
            at = top + (i + (a + 0.5) / rows) * tall, left + (j + (b + 0.5) / columns) * wide
            y[r, :, i, j] += _bilinear(x[int(image)], *at) / (rows * columns)
    return y


def _jaccard(a, b):
    width, height = min(a[2], b[2]) - max(a[0], b[0]), min(a[3], b[3]) - max(a[1], b[1])
    if not (width > 0 and height > 0):
        return 0
    return width * height / ((a[2] - a[0]) * (a[3] - a[1]) + (b[2] - b[0]) * (b[3] - b[1]) - width * height)


def nms(boxes, scores, capacity, overlap_threshold, score_threshold=-math.inf, top_k=None, eta=1):
    """For one class of one image."""
    kept = []
    for _, index in sorted((-score, n) for n, score in enumerate(scores) if score > score_threshold)[:top_k]:
        if all(_jaccard(boxes[index], boxes[other]) <= overlap_threshold for other in kept):
            kept.append(index)
            if eta < 1 and overlap_threshold > 0.5:
                overlap_threshold *= eta
    return (kept + [-1] * capacity)[:capacity]


def smooth_l1(a, b, inside=1, outside=1, sigma=1):
    error = abs(inside * (a - b))
    losses = np.where(error < sigma**-2, (sigma * error) ** 2 / 2, error - sigma**-2 / 2)
    return np.array((outside * losses).sum() / len(a))


def priors(cell, grid, image, step, variance=0.1):
    """`cell` lists (x shift, y shift, width, height); the pairs are (vertical, horizontal)."""
    boxes = []
    for (row, column), (x, y, width, height) in itertools.product(np.ndindex(grid), cell):
        x, y = x + (column + 0.5) * step[1], y + (row + 0.5) * step[0]
        boxes.append(np.array([x - width / 2, y - height / 2, x + width / 2, y + height / 2]) / (image[::-1] * 2))
    return np.reshape([boxes, np.broadcast_to(variance, np.shape(boxes))], (1, 2, -1))
