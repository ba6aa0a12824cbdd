"""Image files as Caffe gets them from OpenCV: bytes of (height, width, channels), blue first."""

import os
from collections.abc import Sequence
from enum import Enum, auto
from typing import Any

import numpy as np

from caffec.diagnostics import Diagnostic, escape_in, quoted, warn
from caffec.ir.net import Layer
from caffec.ir.types import Array

MAX_SIDE = 2**14

# JPEG's markers.
_START_OF_IMAGE = b"\xff\xd8"
_END_OF_IMAGE = b"\xff\xd9"
_START_OF_SCAN = b"\xff\xda"
_APP1 = b"\xff\xe1"


class Color(Enum):
    BGR = auto()
    GRAY = auto()
    AS_STORED = auto()


def read_file(path: str, what: str, folder: str = "") -> bytes:
    try:
        with open(os.path.join(folder, path), "rb") as file:
            return file.read()
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", error)
        raise Diagnostic(
            "unreadable-file", f"cannot read the {what} {quoted(path)}: {reason}", help=escape_in(path)
        ) from None


def opencv() -> Any:
    try:
        import cv2
    except ImportError as error:
        help = "pip install opencv-python-headless"
        raise Diagnostic("no-opencv", "images need OpenCV's package cv2", notes=[str(error)], help=help) from None
    return cv2


def decode_image(data: bytes, name: str, color: Color, turn: bool = True) -> Array:
    """Without `turn`, a JPEG's EXIF orientation is ignored, as it always is for `AS_STORED`."""
    cv2 = opencv()
    flags = {Color.BGR: cv2.IMREAD_COLOR, Color.GRAY: cv2.IMREAD_GRAYSCALE, Color.AS_STORED: cv2.IMREAD_UNCHANGED}[
        color
    ]
    has_exif, cut_short = _inspect_jpeg(data) if data.startswith(_START_OF_IMAGE) else (False, False)
    if not (has_exif and turn):
        # Newer versions of OpenCV than Caffe's also turn a PNG or a WebP.
        flags |= cv2.IMREAD_IGNORE_ORIENTATION
    if cut_short:
        # Reading from a file, as Caffe does, libjpeg supplies this marker itself.
        data += _END_OF_IMAGE
    try:
        pixels = cv2.imdecode(np.frombuffer(data, np.uint8), flags)
        reason = "it is damaged, or is not an image in a known format"
    except cv2.error as error:
        pixels, reason = None, f"OpenCV refuses it ({error.err})" if data else "it is empty"
    if pixels is not None and pixels.dtype != np.uint8:
        pixels, reason = None, "it has more than 8 bits a value; force_gray or force_color reduces 16 bits to 8"
    if pixels is None:
        raise Diagnostic("bad-image", f"cannot decode {name}: {reason}")
    if cut_short:
        warn(Diagnostic("short-image", f"{name} is cut short, so its missing part is gray or blurred"))
    return np.atleast_3d(pixels)


def _inspect_jpeg(data: bytes) -> tuple[bool, bool]:
    """Whether it has EXIF where Caffe's OpenCV looks, in the first APP1 segment, and whether its end is missing."""
    app1, place = b"", len(_START_OF_IMAGE)
    # Segments are stepped over, because a thumbnail in one has markers of its own.
    while (place := data.find(b"\xff", place)) >= 0 and not data.startswith(_START_OF_SCAN, place):
        if data.startswith(_APP1, place):
            app1 = app1 or data[place + 4 : place + 8]
        is_padding = data.startswith((b"\xff\xff", b"\xff\0"), place)
        place += 1 if is_padding else 2 + int.from_bytes(data[place + 2 : place + 4])
    return app1 == b"Exif", data.rfind(_END_OF_IMAGE) < place


def resize(pixels: Array, height: int, width: int, method: str = "INTER_LINEAR") -> Array:
    """`method` is OpenCV's name for one. The default does no smoothing before it shrinks."""
    cv2 = opencv()
    return np.atleast_3d(cv2.resize(pixels, (width, height), interpolation=getattr(cv2, method)))


def rescale(pixels: Array, factor: float) -> Array:
    """As `resize` does, but with one scale along both axes however the sides round."""
    return np.atleast_3d(opencv().resize(pixels, None, fx=factor, fy=factor))


def encode_image(pixels: Array, extension: str) -> bytes:
    cv2 = opencv()
    try:
        encoded, file = cv2.imencode(f".{extension}", pixels)
    except cv2.error:
        encoded = False
    if not encoded:
        raise Diagnostic("unknown-encoding", f"cannot encode images as {quoted(extension)}", help="use png or jpg")
    return bytes(file)


def to_bytes(values: Array) -> Array:
    """Rounded and saturated, as OpenCV converts."""
    result: Array = np.rint(values).clip(0, 255).astype(np.uint8)
    return result


def per_channel(layer: Layer, values: Sequence[float], pixels: Array, *path: str) -> Array:
    """A field that has one value, or one for each channel."""
    if len(values) not in (1, pixels.shape[2]):
        text = f"has {len(values)} of {path[-1]} for {pixels.shape[2]} channels"
        raise layer.problem("bad-value", text, *path, help="give one, or one each")
    return np.broadcast_to(list(values), pixels.shape[2])


def require_photo(layer: Layer, pixels: Array, name: str, *path: str) -> None:
    if pixels.dtype != np.uint8 or pixels.shape[2] not in (1, 3):
        text = f"has a {path[-1]}, which needs bytes in 1 or 3 channels, but {name} is not such an image"
        raise layer.problem("bad-record", text, *path)
