"""Images, their preparation for a net, and arrays to and from Caffe's messages."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from caffe.proto import caffe_pb2
from caffec.diagnostics import Diagnostic, quoted
from caffec.ir.types import Array
from caffec.proto import Message

_LEGACY_AXES = ("num", "channels", "height", "width")
# ITU-R BT.709, as scikit-image rounds it.
_LUMINANCE = (0.2125, 0.7154, 0.0721)


def blobproto_to_array(blob: Message, return_diff: bool = False) -> Array:
    legacy = any(map(blob.HasField, _LEGACY_AXES))
    shape = [getattr(blob, axis) for axis in _LEGACY_AXES] if legacy else list(blob.shape.dim)
    numbers = (blob.diff or blob.double_diff) if return_diff else (blob.data or blob.double_data)
    return np.array(numbers, np.float64).reshape(shape)


def array_to_blobproto(arr: Array, diff: Array | None = None) -> Message:
    diffs = [] if diff is None else _floats(diff)
    return caffe_pb2.BlobProto(shape={"dim": arr.shape}, data=_floats(arr), diff=diffs)


def arraylist_to_blobprotovector_str(arraylist: Iterable[Array]) -> bytes:
    return bytes(caffe_pb2.BlobProtoVector(blobs=map(array_to_blobproto, arraylist)).SerializeToString())


def blobprotovector_str_to_arraylist(serialized: bytes) -> list[Array]:
    return list(map(blobproto_to_array, caffe_pb2.BlobProtoVector.FromString(serialized).blobs))


def array_to_datum(arr: Array, label: int | None = None) -> Message:
    """Bytes stay bytes; any other type becomes floats."""
    if arr.ndim != 3:
        raise ValueError(f"a Datum holds channels, height and width, not an array of shape {arr.shape}")
    contents = {"data": arr.tobytes()} if arr.dtype == np.uint8 else {"float_data": _floats(arr)}
    channels, height, width = arr.shape
    return caffe_pb2.Datum(channels=channels, height=height, width=width, label=label, **contents)


def datum_to_array(datum: Message) -> Array:
    numbers = np.frombuffer(datum.data, np.uint8).copy() if datum.data else np.array(datum.float_data, np.float64)
    return numbers.reshape(datum.channels, datum.height, datum.width)


def _floats(array: Array) -> list[float]:
    return list(np.asarray(array, np.float64).reshape(-1).tolist())


class Transformer:
    """Prepares images for a net. `inputs` gives the shape of each input blob, batch axis included."""

    def __init__(self, inputs: Mapping[str, Sequence[int]]) -> None:
        self.inputs = inputs
        self.transpose: dict[str, Sequence[int]] = {}
        self.channel_swap: dict[str, Sequence[int]] = {}
        self.raw_scale: dict[str, float] = {}
        self.mean: dict[str, Array] = {}
        self.input_scale: dict[str, float] = {}

    def preprocess(self, in_: str, data: Array) -> Array:
        """Resize, transpose, swap channels, apply the raw scale, subtract the mean, apply the input scale."""
        size = self._item_shape(in_)[1:]
        image = np.array(data, np.float32)
        if image.shape[:2] != size:
            image = resize_image(image, size)
        if in_ in self.transpose:
            image = image.transpose(self.transpose[in_])
        if in_ in self.channel_swap:
            image = image[list(self.channel_swap[in_])]
        image *= self.raw_scale.get(in_, 1)
        image -= self.mean.get(in_, 0)
        image *= self.input_scale.get(in_, 1)
        return image

    def deprocess(self, in_: str, data: Array) -> Array:
        """Undo `preprocess`, but for the resizing."""
        shape = self._item_shape(in_)
        image = np.array(data).squeeze()
        if image.ndim < len(shape) and (in_ in self.transpose or in_ in self.mean):
            image = image.reshape(np.shape(data)[-len(shape) :])
        image = image.astype(np.result_type(image, np.float32))
        image /= self.input_scale.get(in_, 1)
        image += self.mean.get(in_, 0)
        image /= self.raw_scale.get(in_, 1)
        if in_ in self.channel_swap:
            image = image[np.argsort(self.channel_swap[in_])]
        return image.transpose(np.argsort(self.transpose[in_])) if in_ in self.transpose else image

    def set_transpose(self, in_: str, order: Sequence[int]) -> None:
        """(2, 0, 1) puts the channels of an image first."""
        if len(order) != len(self._item_shape(in_)):
            raise ValueError(f"the order {order} does not fit items of shape {self._item_shape(in_)}")
        self.transpose[in_] = order

    def set_channel_swap(self, in_: str, order: Sequence[int]) -> None:
        """(2, 1, 0) turns RGB into BGR."""
        if len(order) != self._item_shape(in_)[0]:
            raise ValueError(f"the order {order} does not fit {self._item_shape(in_)[0]} channels")
        self.channel_swap[in_] = order

    def set_raw_scale(self, in_: str, scale: float) -> None:
        self._item_shape(in_)
        self.raw_scale[in_] = scale

    def set_input_scale(self, in_: str, scale: float) -> None:
        self._item_shape(in_)
        self.input_scale[in_] = scale

    def set_mean(self, in_: str, mean: Array) -> None:
        """One number for each channel, or an image with its channels first, which is resized to fit."""
        shape, mean = self._item_shape(in_), np.asarray(mean)
        image = mean[:, None, None] if mean.ndim == 1 else mean[None] if mean.ndim == 2 else mean
        if image.ndim != 3 or (len(image) != shape[0] and (mean.ndim == 1 or len(image) != 1)):
            raise ValueError(f"a mean of shape {mean.shape} does not fit items of shape {shape}")
        if mean.ndim > 1 and image.shape[1:] != shape[1:]:
            image = resize_image(image.transpose(1, 2, 0), shape[1:]).transpose(2, 0, 1)
        self.mean[in_] = image

    def _item_shape(self, in_: str) -> tuple[int, ...]:
        if in_ not in self.inputs:
            known = ", ".join(map(quoted, self.inputs))
            raise Diagnostic("unknown-input", f"the transformer has no input {quoted(in_)}", help=f"it has {known}")
        return tuple(self.inputs[in_])[1:]


def load_image(filename: Any, color: bool = True) -> Array:
    """Height x width x 3 in RGB, or x 1 if not `color`, as float32 from 0 to 1."""
    from PIL import Image

    with Image.open(filename) as file:
        if file.mode.startswith("I"):
            # Older Pillows give 16-bit PNGs the mode of 32-bit integers too.
            white = 2**31 - 1 if (file.format, file.mode) == ("TIFF", "I") else 65535
            pixels = np.asarray(file)[..., None] / white
        elif file.mode == "F":
            pixels = np.asarray(file, np.float64)[..., None]
        else:
            mode = "L" if file.mode in ("1", "L", "LA") else "RGBA" if file.has_transparency_data else "RGB"
            pixels = np.atleast_3d(np.asarray(file.convert(mode))) / 255
    if color:
        pixels = pixels.repeat(3, axis=2) if pixels.shape[2] == 1 else pixels[..., :3]
    elif pixels.shape[2] > 1:
        # What is transparent counts as white.
        opacity = pixels[..., 3:] if pixels.shape[2] == 4 else 1
        pixels = ((pixels[..., :3] * opacity + (1 - opacity)) @ _LUMINANCE)[..., None]
    return np.ascontiguousarray(pixels, np.float32)


def resize_image(im: Array, new_dims: Sequence[int], interp_order: int = 1) -> Array:
    """Resize height x width x channels. As in pycaffe, images of 1 or 3 channels are smoothed before they shrink."""
    size = (int(new_dims[0]), int(new_dims[1]))
    if im.shape[:2] == size:
        return im.astype(np.float32)
    # SciPy takes longer to import than the rest of caffe.
    from scipy import ndimage

    zoom = np.ones(im.ndim)
    zoom[:2] = np.divide(size, im.shape[:2])
    if im.shape[-1] not in (1, 3):
        return np.asarray(ndimage.zoom(im, zoom, order=interp_order), np.float32)
    smooth = ndimage.gaussian_filter(im.astype(np.float64), np.maximum(0, (1 / zoom - 1) / 2), mode="mirror")
    resized = ndimage.zoom(smooth, zoom, order=interp_order, mode="mirror", grid_mode=True)
    return np.asarray(resized.clip(im.min(), im.max()), np.float32)


def oversample(images: Sequence[Array] | Array, crop_dims: Sequence[int] | Array) -> Array:
    """Ten crops of each image: the four corners and the centre, and then the same mirrored."""
    height, width = map(int, crop_dims)
    crops = []
    for image in images:
        down, right = image.shape[0] - height, image.shape[1] - width
        if min(down, right) < 0:
            raise ValueError(f"cannot crop {height} x {width} from an image of shape {image.shape}")
        corners = [(0, 0), (0, right), (down, 0), (down, right), (down // 2, right // 2)]
        plain = [image[top : top + height, left : left + width] for top, left in corners]
        crops += plain + [crop[:, ::-1] for crop in plain]
    return np.array(crops, np.float32)
