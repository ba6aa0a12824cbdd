"""SSD's `distort_param`: random changes of brightness, contrast, saturation, hue and the order of the channels."""

import itertools
import math

import numpy as np

from caffec.ir.net import Layer
from caffec.ir.types import Array
from caffec.runtime.data.draws import Purpose, fractions
from caffec.runtime.data.images import opencv, require_photo, to_bytes

_PATH = ("transform_param", "distort_param")
_LEVELS = np.arange(256, dtype=np.float32)
_ORDERS = list(itertools.permutations(range(3)))


class Distortion:
    """Each pixel changes by itself, so a crop can be distorted in place of its whole image."""

    def __init__(self, layer: Layer) -> None:
        self._layer = layer
        param = layer.message.transform_param.distort_param
        # The probability of each change, and the range of its amount.
        self._changes = {
            "brightness": (param.brightness_prob, -param.brightness_delta, param.brightness_delta),
            "contrast": (param.contrast_prob, param.contrast_lower, param.contrast_upper),
            "saturation": (param.saturation_prob, param.saturation_lower, param.saturation_upper),
            "hue": (param.hue_prob, -param.hue_delta, param.hue_delta),
            "random_order": (param.random_order_prob, 0, len(_ORDERS)),
        }
        for change, (probability, low, high) in self._changes.items():
            is_factor = change in ("contrast", "saturation")
            if probability > 0 and not (0 if is_factor else -math.inf) <= low <= high < math.inf:
                need = f"0 <= {change}_lower <= {change}_upper" if is_factor else f"a {change}_delta of 0 or more"
                raise layer.problem("bad-value", f"needs {need}", *_PATH, f"{change}_prob")

    def __call__(self, pixels: Array, number: int, seed: int, name: str) -> Array:
        """`pixels` is (height, width, channels). A gray image has only its brightness and contrast to change."""
        require_photo(self._layer, pixels, name, *_PATH)
        draws = iter(fractions(seed, Purpose.DISTORTION, 2 * len(self._changes) + 1, number).tolist())
        amounts = {}
        for change, (probability, low, high) in self._changes.items():
            chance, fraction = next(draws), next(draws)
            if chance < probability:
                amounts[change] = low + fraction * (high - low)
        brightness = to_bytes(_LEVELS + amounts.get("brightness", 0))
        contrast = to_bytes(_LEVELS * amounts.get("contrast", 1))
        is_color = pixels.shape[2] == 3
        if not (is_color and ("saturation" in amounts or "hue" in amounts)):
            pixels = _look_up(pixels, contrast[brightness])
        elif next(draws) < 0.5:
            pixels = _tint(_look_up(pixels, contrast[brightness]), amounts)
        else:
            pixels = _look_up(_tint(_look_up(pixels, brightness), amounts), contrast)
        return pixels[..., _ORDERS[int(amounts["random_order"])]] if is_color and "random_order" in amounts else pixels


def _look_up(pixels: Array, table: Array) -> Array:
    return pixels if (table == _LEVELS).all() else np.atleast_3d(opencv().LUT(pixels, table))


def _tint(pixels: Array, amounts: dict[str, float]) -> Array:
    """As in the fork, a hue that passes 180 goes round, but one that falls below 0 stops there."""
    cv2 = opencv()
    table = np.dstack([_LEVELS + amounts.get("hue", 0), _LEVELS * amounts.get("saturation", 1), _LEVELS])
    table[..., 0] = to_bytes(table[..., 0]) % 180
    tinted: Array = cv2.cvtColor(cv2.LUT(cv2.cvtColor(pixels, cv2.COLOR_BGR2HSV), to_bytes(table)), cv2.COLOR_HSV2BGR)
    return tinted
