"""OpenCV's bilinear resize of 8-bit images, with its fixed-point rounding, so that every byte is the same."""

import numpy as np

from caffec.ir.types import Array

LONGEST_SIDE = 2**14

# Weights are fixed-point numbers.
_ONE = 2048


def _taps(old: int, new: int, hold_edges: bool) -> tuple[Array, Array, Array, Array]:
    """For each new pixel, its two old neighbours and their weights."""
    centres = ((np.arange(new) + 0.5) * (1 / (new / old)) - 0.5).astype(np.float32)
    floors = np.floor(centres)
    fractions = centres - floors
    before = floors.astype(np.intp)
    if hold_edges:
        fractions[(before < 0) | (before >= old - 1)] = 0
    first, second = np.rint(np.stack([1 - fractions, fractions]) * _ONE).astype(np.int32)
    return before.clip(0, old - 1), (before + 1).clip(0, old - 1), first, second


def resize(image: Array, height: int, width: int) -> Array:
    """Takes and gives (height, width, channels). Like OpenCV, it does not smooth before shrinking."""
    old_height, old_width, channels = image.shape
    if (old_height, old_width) == (height, width):
        return image
    left, right, left_weight, right_weight = _taps(old_width, width, hold_edges=True)
    above, below, above_weight, below_weight = _taps(old_height, height, hold_edges=False)

    # Only the rows that are sampled get resized, each as one flat run of values.
    used, places = np.unique(np.stack([above, below]), return_inverse=True)
    rows = image[used].reshape(len(used), -1)

    def across(columns: Array, weights: Array) -> Array:
        values = (columns[:, None] * channels + np.arange(channels)).ravel()
        return np.asarray(rows.take(values, axis=1) * weights.repeat(channels))

    wide = across(left, left_weight)
    wide += across(right, right_weight)
    wide >>= 4
    upper, lower = wide[places.reshape(2, height)]
    for part, weights in ((upper, above_weight), (lower, below_weight)):
        part *= weights[:, None]
        part >>= 16
    result: Array = ((upper + lower + 2) >> 2).astype(np.uint8)
    return result.reshape(height, width, channels)
