"""The rule for Resize. In every mode it is one matrix for each axis."""

import math
from collections.abc import Callable

import numpy as np

from caffec.compiler.rewrites.spelling import resizing
from caffec.compiler.rewrites.spelling.refusals import Unspellable
from caffec.compiler.rewrites.spelling.views import Tensor
from caffec.importers.onnx.rules import Site, rule
from caffec.ir.types import Array

_MODES = ("asymmetric", "half_pixel", "pytorch_half_pixel", "half_pixel_symmetric", "align_corners")
_ROUNDINGS: dict[str, Callable[[Array], Array]] = {
    "floor": np.floor,
    "ceil": np.ceil,
    "round_prefer_floor": lambda x: np.ceil(x - 0.5),
    "round_prefer_ceil": lambda x: np.floor(x + 0.5),
}
_MAX_MATRIX = 2**27


@rule("Resize", "Upsample")
def resize(site: Site) -> Tensor:
    x, scales, sizes = site.x, site.setting("scales"), site.setting("sizes")
    axes = [range(x.ndim)[axis] for axis in site.get("axes") or range(x.ndim)]
    if sizes:
        scales = [size / x.shape[axis] for axis, size in zip(axes, sizes, strict=True)]
        policy = site.require("keep_aspect_ratio_policy", "stretch", "not_larger", "not_smaller")
        if policy != "stretch":
            scales = [(min if policy == "not_larger" else max)(scales)] * len(axes)
            sizes = [math.floor(scales[0] * x.shape[axis] + 0.5) for axis in axes]
    else:
        sizes = [int(np.float32(scale) * np.float32(x.shape[axis])) for axis, scale in zip(axes, scales, strict=True)]
    changed = [each for each in zip(axes, sizes, scales, strict=True) if each[2] != 1]
    # The mode is checked even where no size changes: one of them crops.
    site.require("coordinate_transformation_mode", *_MODES, "tf_half_pixel_for_nn")
    return resizing.resize(x, {axis: _matrix(site, x.shape[axis], size, scale) for axis, size, scale in changed})


def _positions(site: Site, before: int, after: int, scale: float, dtype: type[np.floating]) -> Array:
    """Where each pixel of the result lies in the input."""
    pixels: Array = np.arange(after, dtype=dtype)
    ratio = float(dtype(scale))
    match site.get("coordinate_transformation_mode", "asymmetric"):
        case "asymmetric":
            return pixels / ratio
        case "tf_half_pixel_for_nn":
            return (pixels + 0.5) / ratio
        case "align_corners":
            # ONNX's tests align the corners of a size that is not yet rounded. ONNX Runtime and PyTorch round first.
            if scale < 1 and abs(scale * before - after) > 1e-3 and site.producer != "pytorch":
                raise Unspellable("shrinks with align_corners to a size that is not whole, on which engines disagree")
            return np.asarray(pixels * (before - 1) / max(after - 1, 1))
        case "pytorch_half_pixel" if after == 1:
            return pixels
        case "half_pixel_symmetric":
            return before / 2 * (1 - after / (scale * before)) + (pixels + 0.5) / ratio - 0.5
    return (pixels + 0.5) / ratio - 0.5


def _matrix(site: Site, before: int, after: int, scale: float) -> Array:
    if not 0 < before * after <= _MAX_MATRIX:
        raise Unspellable(f"turns {before} pixels into {after}")
    mode, matrix = site.require("mode", "nearest", "linear", "cubic"), np.zeros((after, before))
    if mode == "nearest":
        # Engines work in float32, which decides the ties.
        positions = _positions(site, before, after, scale, np.float32)
        older = "ceil" if site.version < 11 and scale < 1 else "floor"
        places = _ROUNDINGS[site.get("nearest_mode", older)](positions).astype(np.int64)
        matrix[np.arange(after), places.clip(0, before - 1)] = 1
        return matrix
    positions = _positions(site, before, after, scale, np.float64)[:, None]
    narrowing = min(scale, 1) if site.get("antialias") else 1
    reach = math.ceil((1 if mode == "linear" else 2) / narrowing)
    places = np.floor(positions).astype(np.int64) + np.arange(1 - reach, reach + 1)
    distances = np.abs(places - positions) * narrowing
    weights = np.maximum(1 - distances, 0) if mode == "linear" else _cubic(distances, site.get("cubic_coeff_a"))
    if site.get("exclude_outside"):
        weights *= (places >= 0) & (places < before)
    np.add.at(matrix, (np.arange(after)[:, None], places.clip(0, before - 1)), weights / weights.sum(1, keepdims=True))
    return matrix


def _cubic(d: Array, a: float) -> Array:
    return np.where(d <= 1, ((a + 2) * d - (a + 3)) * d * d + 1, np.where(d < 2, a * (((d - 5) * d + 8) * d - 4), 0))
