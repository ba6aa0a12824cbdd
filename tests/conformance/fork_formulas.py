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
