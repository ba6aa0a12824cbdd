"""SSD's `noise_param` in `transform_param`: filters that every image gets after resizing."""

from collections.abc import Callable

import numpy as np

from caffec.ir.net import Layer
from caffec.ir.types import Array
from caffec.runtime.data.draws import Purpose, fractions
from caffec.runtime.data.images import opencv, per_channel, require_photo, to_bytes
from caffec.runtime.data.stream import warn_ignored_at

_PATH = ("transform_param", "noise_param")
_POSTER_BAND = 64


class Noise:
    def __init__(self, layer: Layer) -> None:
        self._layer = layer
        param = self._param = layer.message.transform_param.noise_param
        if param.convert_to_lab:
            text = "sets convert_to_lab, which is not supported: the SSD fork misreads the floats that it gives"
            raise layer.problem("unsupported-field", text, *_PATH, "convert_to_lab", help="remove it")
        if param.saltpepper and not (param.saltpepper_param.value and 0 <= param.saltpepper_param.fraction <= 1):
            text = "needs a value, and a fraction from 0 to 1, in saltpepper_param"
            raise layer.problem("bad-value", text, *_PATH, "saltpepper_param")
        if param.HasField("prob") and param.prob < 1:
            warn_ignored_at(layer, *_PATH, "prob", help="every image gets the noise")

    def __call__(self, pixels: Array, number: int, seed: int, name: str) -> Array:
        """`pixels` is (height, width, channels), and `number` the record's place in the stream."""
        require_photo(self._layer, pixels, name, *_PATH)
        cv2, param, is_color = opencv(), self._param, pixels.shape[2] == 3
        if param.decolorize and is_color:
            pixels = cv2.cvtColor(cv2.cvtColor(pixels, cv2.COLOR_BGR2GRAY), cv2.COLOR_GRAY2BGR)
        if param.gauss_blur:
            pixels = cv2.GaussianBlur(pixels, (7, 7), 1.5)
        if param.hist_eq:
            pixels = _on_luminance(cv2.equalizeHist, pixels, is_color)
        if param.clahe:
            pixels = _on_luminance(cv2.createCLAHE(4).apply, pixels, is_color)
        if param.jpeg > 0:
            _, file = cv2.imencode(".jpg", pixels, [cv2.IMWRITE_JPEG_QUALITY, int(min(param.jpeg, 100))])
            pixels = cv2.imdecode(file, cv2.IMREAD_UNCHANGED)
        if param.erode:
            pixels = cv2.erode(pixels, cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (3, 3)))
        if param.posterize:
            pixels = pixels // _POSTER_BAND * _POSTER_BAND + _POSTER_BAND // 2
        pixels = np.atleast_3d(~pixels if param.inverse else pixels)
        if param.saltpepper:
            pixels = self._speckled(pixels, number, seed)
        return cv2.cvtColor(pixels, cv2.COLOR_BGR2HSV) if param.convert_to_hsv and is_color else pixels

    def _speckled(self, pixels: Array, number: int, seed: int) -> Array:
        param, (height, width, _) = self._param.saltpepper_param, pixels.shape
        color = per_channel(self._layer, param.value, pixels, *_PATH, "saltpepper_param", "value")
        spots = fractions(seed, Purpose.NOISE, int(param.fraction * height * width), number) * (height * width)
        pixels = pixels.copy()
        pixels[np.divmod(spots.astype(np.intp), width)] = to_bytes(np.trunc(color))
        return pixels


def _on_luminance(function: Callable[[Array], Array], pixels: Array, is_color: bool) -> Array:
    if not is_color:
        return function(pixels)
    cv2 = opencv()
    planes = cv2.cvtColor(pixels, cv2.COLOR_BGR2YCrCb)
    planes[..., 0] = function(planes[..., 0])
    result: Array = cv2.cvtColor(planes, cv2.COLOR_YCrCb2BGR)
    return result
