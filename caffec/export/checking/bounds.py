"""How far a result may lie from the reference's.

Most results are within a tolerance that follows from the precision. Where terms cancel or values nearly tie, rounding
does more. How much is measured, by running the reference again on operands that are perturbed by a few roundings.
"""

from collections.abc import Callable, Mapping
from typing import NamedTuple, TypeVar

import numpy as np

from caffec.ir.options import Options
from caffec.ir.types import Array

K = TypeVar("K")

# In units of the last place. Long sums and Winograd's algorithm lose about a hundred.
_TOLERANCE, _PERTURBATION = 1024, 64
# TF32 rounds the operands of a product once, and sums in float32.
_TF32_ULP, _TF32_TOLERANCE, _TF32_PERTURBATION = 2.0**-10, 4, 2
# Errors add up along a net.
_WHOLE_NET_FACTOR = 4
# Each is tried in both directions, so that one of the two falls on the other side of a near tie.
_DIRECTIONS = 4


class Bounds(NamedTuple):
    dtype: str
    # Relative to the largest magnitude in an array.
    tolerance: float
    # Relative to each operand.
    perturbation: float
    # Whether many layers lie between operands and results. A near tie in one then moves any element.
    is_whole_net: bool
    # Whether a NaN may reach more elements than the reference's does, as it does in a tiled convolution.
    spreads_nan: bool

    @classmethod
    def of(cls, options: Options, has_products: bool, is_finite: bool, is_whole_net: bool = False) -> "Bounds":
        ulp = float(np.finfo(options.dtype).eps)
        tolerance, perturbation = _TOLERANCE * ulp, _PERTURBATION * ulp
        if has_products and (options.precision, options.dtype) == ("tf32", "float32") and options.backend != "cpu":
            tolerance, perturbation = _TF32_TOLERANCE * _TF32_ULP, _TF32_PERTURBATION * _TF32_ULP
        factor = _WHOLE_NET_FACTOR if is_whole_net else 1
        spreads_nan = (has_products or is_whole_net) and not is_finite
        return cls(options.dtype, tolerance * factor, perturbation * factor, is_whole_net, spreads_nan)


class Error(NamedTuple):
    """At the element that is nearest to its bound, or furthest beyond it. Both are relative, as the tolerance is."""

    size: float
    bound: float

    @property
    def share(self) -> float:
        return self.size / self.bound


Perturb = Callable[[Array], Array]


def measure(
    actual: Mapping[K, Array],
    expected: Mapping[K, Array],
    bounds: Bounds,
    rerun: Callable[[Perturb], Mapping[K, Array]],
) -> dict[K, Error]:
    """The error of each expected array. `rerun` gives those again, from operands that it has perturbed."""
    errors = {key: _error(actual.get(key), array, bounds, 0.0) for key, array in expected.items()}
    slack: dict[K, Array] = {}
    for trial in range(2 * _DIRECTIONS):
        beyond = [key for key, error in errors.items() if error.share > 1]
        if not beyond:
            break
        again = rerun(_perturber(trial // 2, bounds.perturbation * (-1) ** trial))
        for key in beyond:
            moved = _distance(again[key], expected[key])
            moved[np.isinf(moved)] = 0
            if bounds.is_whole_net and not _is_whole(expected[key]):
                moved = np.asarray(moved.max(initial=0))
            slack[key] = np.maximum(slack.get(key, 0.0), 2 * moved)
            errors[key] = _error(actual.get(key), expected[key], bounds, slack[key])
    return errors


def rounded(array: Array, dtype: str) -> Array:
    with np.errstate(over="ignore"):
        return np.asarray(array, dtype)


def _error(actual: Array | None, expected: Array, bounds: Bounds, slack: Array | float) -> Error:
    if actual is None or actual.shape != expected.shape:
        return Error(np.inf, bounds.tolerance)
    if not expected.size:
        return Error(0.0, bounds.tolerance)
    # What is too large for the type is rightly infinite.
    is_finite = np.isfinite(rounded(expected, bounds.dtype))
    distance = _distance(actual, np.where(is_finite, expected, np.nan))
    if bounds.spreads_nan:
        distance[~np.isfinite(actual)] = 0
    # Kernels may flush to zero what is below the smallest normal number.
    floor = float(np.finfo(bounds.dtype).tiny / np.finfo(bounds.dtype).eps)
    scale = float(np.abs(expected).max(initial=floor, where=is_finite))
    with np.errstate(over="ignore"):
        sizes, allowed = np.broadcast_arrays(distance / scale, bounds.tolerance + np.divide(slack, scale))
        worst = np.argmax(sizes / allowed)
    return Error(float(sizes.flat[worst]), float(allowed.flat[worst]))


def _distance(a: Array, b: Array) -> Array:
    """It is infinite where only one is finite. The order of a sum decides between NaN and infinity, so those agree."""
    with np.errstate(invalid="ignore", over="ignore"):
        distance = np.array(np.abs(a - b), np.float64)
    odd = ~np.isfinite(distance)
    if odd.any():
        distance[odd] = np.where(np.isfinite(a) | np.isfinite(b), np.inf, 0)[odd]
    return distance


def _is_whole(array: Array) -> bool:
    return bool(np.all(array == np.trunc(array)))


def _perturber(seed: int, size: float) -> Perturb:
    generator = np.random.default_rng(seed)

    def perturb(array: Array) -> Array:
        change = generator.uniform(-1, 1, array.shape) * size
        if _is_whole(array):
            # They may be labels or indices, which must truncate to what they were.
            return np.asarray(array + np.sign(array) * np.minimum(np.abs(array) * (abs(size) + change), 0.25))
        return np.asarray(array * (1 + change))

    return perturb
