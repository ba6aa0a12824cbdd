"""What "the same numbers" means: within 1e-4 of the expected array's largest magnitude."""

import math

import numpy as np

TOLERANCE = 1e-4


def relative_error(actual, expected):
    """Infinite if the shapes differ, or the NaNs and infinities do. Against all zeros, the absolute error."""
    actual, expected = np.asarray(actual), np.asarray(expected)
    finite = np.isfinite(expected)
    if actual.shape != expected.shape or not np.array_equal(actual[~finite], expected[~finite], equal_nan=True):
        return math.inf
    if not finite.all():
        actual, expected = actual[finite], expected[finite]
    error = float(np.abs(actual - expected).max(initial=0))
    return math.inf if math.isnan(error) else error / (float(np.abs(expected).max(initial=0)) or 1.0)


def assert_close(actual, expected, context):
    """Every array of the mapping `actual` against the one of the same name in `expected`."""
    assert actual, f"{context}: there is nothing to compare"
    for name, array in actual.items():
        error = relative_error(array, expected[name])
        assert error <= TOLERANCE, (
            f"{context}: {name} is off by {error:.3g} of its largest magnitude\n"
            f"got {np.shape(array)} {np.ravel(array)[:12]}\n"
            f"not {np.shape(expected[name])} {np.ravel(expected[name])[:12]}"
        )
