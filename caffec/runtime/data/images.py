"""Image files as OpenCV gives them to Caffe: bytes of (height, width, channels), blue first."""

from __future__ import annotations

import io
import os
from enum import Enum, auto
from typing import TYPE_CHECKING

import numpy as np

from caffec.diagnostics import Diagnostic, quoted
from caffec.ir.types import Array

if TYPE_CHECKING:
    from PIL.Image import Image

_FORMATS = ("JPEG", "PNG", "BMP", "PPM", "TIFF", "WEBP", "JPEG2000", "SUN")
_JPEG = ("JPEG", "MPO")
_SRGB_GAMMA = 0.45455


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
        raise Diagnostic("unreadable-file", f"cannot read the {what} {quoted(path)}: {reason}") from None


def decode_image(data: bytes, name: str, color: Color) -> Array:
    """Like OpenCV, this applies a JPEG's EXIF orientation unless the image is wanted as stored."""
    from PIL import Image, ImageOps, UnidentifiedImageError

    try:
        with Image.open(io.BytesIO(data), formats=_FORMATS) as image:
            if image.format in _JPEG and color is Color.GRAY:
                # The file's own luma, not a mix of the decoded colours.
                image.draft("L", None)
            if image.format in _JPEG and color is not Color.AS_STORED:
                ImageOps.exif_transpose(image, in_place=True)
            return _pixels(image, color)
    except UnidentifiedImageError:
        reason = "it is not an image in a known format" if data else "it is empty"
    except (OSError, ValueError, SyntaxError, EOFError, Image.DecompressionBombError) as error:
        reason = str(error)
    raise Diagnostic("bad-image", f"cannot decode {name}: {reason}")


def _pixels(image: Image, color: Color) -> Array:
    if image.mode == "F" or (image.mode.startswith("I") and color is Color.AS_STORED):
        raise ValueError("it has more than 8 bits a value; force_gray or force_color reduces 16 bits to 8")
    pixels: Array
    if image.mode.startswith("I"):
        pixels = (np.asarray(image) >> 8).astype(np.uint8)[..., None]
    elif image.mode in ("1", "L"):
        pixels = np.asarray(image.convert("L"))[..., None]
    elif image.mode == "CMYK":
        inks = np.asarray(image).astype(np.int32)
        white = 255 - inks[..., 3:]
        pixels = (white - (inks[..., 2::-1] * white >> 8)).astype(np.uint8)
    elif image.mode in ("RGBA", "LA", "PA") or "transparency" in image.info:
        kept = [2, 1, 0, 3] if color is Color.AS_STORED else [2, 1, 0]
        pixels = np.asarray(image.convert("RGBA"))[..., kept]
    else:
        rgb = image if image.mode == "RGB" else image.convert("RGB")
        pixels = np.frombuffer(rgb.tobytes("raw", "BGR"), np.uint8).reshape(image.height, image.width, 3)

    if color is Color.BGR and pixels.shape[2] == 1:
        return pixels.repeat(3, axis=2)
    if color is Color.GRAY and pixels.shape[2] == 3:
        gray = _png_gray(pixels, image) if image.format == "PNG" else _opencv_gray(pixels)
        return gray.astype(np.uint8)[..., None]
    return pixels


def _opencv_gray(pixels: Array) -> Array:
    return np.asarray((pixels @ [1868, 9617, 4899] + 8192) >> 14)


def _png_gray(pixels: Array, image: Image) -> Array:
    """OpenCV leaves this to libpng, which rounds its own way and, given a gamma, mixes linear light."""
    weights: Array = np.array([3737, 19234, 9797])
    gamma = _SRGB_GAMMA if "srgb" in image.info else image.info.get("gamma") or 1.0
    if abs(gamma - 1) <= 0.05:
        return np.asarray(pixels @ weights >> 15)
    levels = np.arange(256) / 255
    to_linear, from_linear = (np.floor(255 * levels**power + 0.5).astype(int) for power in (1 / gamma, gamma))
    mixed = from_linear[(to_linear[pixels] @ weights + 16384) >> 15]
    return np.where(pixels.min(axis=2) == pixels.max(axis=2), pixels[..., 0], mixed)


def encode_image(pixels: Array, extension: str) -> bytes:
    from PIL import Image

    kind = Image.registered_extensions().get("." + extension.lower())
    if kind not in _FORMATS or kind not in Image.SAVE:
        raise Diagnostic("unknown-encoding", f"cannot encode images as {quoted(extension)}", help="use png or jpg")
    file = io.BytesIO()
    image = Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels[..., ::-1])
    # OpenCV's defaults.
    options: dict[str, dict[str, int]] = {
        "JPEG": {"quality": 95},
        "PNG": {"compress_level": 1},
        "WEBP": {"lossless": True},
    }
    image.save(file, kind, **options.get(kind, {}))
    return file.getvalue()
