"""Folding a factor for each output into the weights that compute it."""

import numpy as np

from caffec.ir.types import Array


def scaled_filters(weights: Array, factors: Array, transposed: bool, groups: int = 1) -> Array:
    """Weights whose every output is multiplied by its factor. If `transposed`, outputs lie along axis 1, by group."""
    if not transposed:
        return np.asarray(weights * factors.reshape(-1, *[1] * (weights.ndim - 1)))
    grouped = weights.reshape(groups, -1, *weights.shape[1:])
    return np.asarray(grouped * factors.reshape(groups, 1, -1, *[1] * (weights.ndim - 2))).reshape(weights.shape)
