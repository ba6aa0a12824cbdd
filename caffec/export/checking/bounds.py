"""How far a result may lie from the reference's.

Most results are within a tolerance that follows from the precision. Where terms cancel or values nearly tie, rounding
does more. How much is measured in two ways, by running the reference engine again: on operands that are perturbed by a
few roundings, and in the net's own type.
"""

from collections.abc import Callable, Mapping
from typing import NamedTuple, TypeVar

import numpy as np

from caffec.ir.options import PRODUCT_TOLERANCE, PRODUCT_ULPS, SUM_TOLERANCE, Options
from caffec.ir.types import Array

K = TypeVar("K")

# In the units of the two tolerances.
_PERTURBATION, _PRODUCT_PERTURBATION = 64, 2
# Errors add up along a net.
_WHOLE_NET_FACTOR = 4
# Each is tried in both directions, so that one of the two falls on the other side of a near tie.
_DIRECTIONS = 4
# Runs in the net's own type, and how many times their typical error is allowed.
_NOISE_RUNS, _NOISE_FACTOR = 4, 32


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
        tolerance, perturbation = SUM_TOLERANCE * ulp, _PERTURBATION * ulp
        coarse = PRODUCT_ULPS.get(options.precision)
        if has_products and coarse and options.dtype == "float32" and options.backend != "cpu":
            tolerance, perturbation = PRODUCT_TOLERANCE * coarse, _PRODUCT_PERTURBATION * coarse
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
    rerun: Callable[[Perturb, str], Mapping[K, Array]],
) -> dict[K, Error]:
    """The error of each expected array. `rerun` gives those again, from operands that it perturbs, in some type."""
    errors = {key: _error(actual.get(key), array, bounds, 0.0) for key, array in expected.items()}
    ulp = float(np.finfo(bounds.dtype).eps)
    trials = [(_perturber(seed, ulp), bounds.dtype, _noise) for seed in range(_NOISE_RUNS)]
    for seed in range(_DIRECTIONS):
        trials += [(_perturber(seed, sign * bounds.perturbation), "float64", _sensitivity) for sign in (1, -1)]
    slack: dict[K, Array] = {}
    for perturb, dtype, find_slack in trials:
        beyond = [key for key, error in errors.items() if error.share > 1]
        if not beyond:
            break
        again = rerun(perturb, dtype)
        for key in beyond:
            slack[key] = np.maximum(slack.get(key, 0.0), find_slack(again[key], expected[key], bounds))
            errors[key] = _error(actual.get(key), expected[key], bounds, slack[key])
    return errors


def _noise(again: Array, expected: Array, bounds: Bounds) -> Array:
    """For what no operand moves: a sum that is zero but for rounding, or a term that overflows in the net's type."""
    distance = _distance(again, expected)
    overflows = np.isinf(distance)
    # A median, so that a near tie does not loosen the bound of every element.
    typical = np.median(np.where(overflows, 0, distance))
    # If nothing but rounding is left, that is the last place of the terms, and the usual tolerance applies to it.
    is_all_noise = _NOISE_FACTOR * typical > np.abs(expected).max(initial=0, where=np.isfinite(expected))
    return np.where(overflows, np.inf, typical * (SUM_TOLERANCE if is_all_noise else _NOISE_FACTOR))


def _sensitivity(again: Array, expected: Array, bounds: Bounds) -> Array:
    moved = _distance(again, expected)
    moved[np.isinf(moved)] = 0
    return np.asarray(2 * (moved.max() if bounds.is_whole_net and not _is_whole(expected) else moved))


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
    distance[np.broadcast_to(np.isinf(slack), distance.shape)] = 0
    if bounds.spreads_nan:
        distance[~np.isfinite(actual)] = 0
    # Kernels may flush to zero what is below the smallest normal number.
    floor = float(np.finfo(bounds.dtype).tiny / np.finfo(bounds.dtype).eps)
    scale = float(np.abs(expected).max(initial=floor, where=is_finite))
    with np.errstate(over="ignore"):
        sizes, allowed = np.broadcast_arrays(distance / scale, bounds.tolerance + np.divide(slack, scale))
        worst = np.argmax(np.where(np.isinf(allowed), -1, sizes / allowed))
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
