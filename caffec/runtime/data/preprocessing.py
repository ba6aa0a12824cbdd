"""From image files to a net's input: finding them, and the size, channel order, mean and scale that it expects."""

from __future__ import annotations

import math
import os
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from caffec.diagnostics import Diagnostic, quoted, unreadable_file, warn
from caffec.formats.arrays import read_arrays
from caffec.formats.blobs import read_blob_file
from caffec.formats.files import FilePath
from caffec.ir.net import Layer
from caffec.ir.types import Array, Shape, shape_text
from caffec.runtime.data.images import Color, decode_image, read_file, resize
from caffec.runtime.data.stream import blamed_on
from caffec.runtime.data.transform import BLOCK

CHANNEL_ORDERS = ("BGR", "RGB")
IMAGE_SUFFIXES = (
    *(".avif", ".bmp", ".gif", ".jfif", ".jp2", ".jpe", ".jpeg", ".jpg", ".pbm", ".pgm", ".png", ".pnm", ".ppm"),
    *(".tif", ".tiff", ".webp"),
)

# A number, one for each channel, an array of (channels, height, width), or a .binaryproto or .npy file of either.
Mean = float | Sequence[float] | Array | FilePath
Size = tuple[int, int]


def find_images(paths: Iterable[FilePath]) -> Iterator[str]:
    """Each path that is not a folder, and by name the images in each folder and below, leaving out hidden ones."""
    for path in (os.fspath(each) for each in paths):
        yield from _walk(path, ()) if os.path.isdir(path) else [path]


def _walk(folder: str, above: tuple[str, ...]) -> Iterator[str]:
    place = os.path.realpath(folder)
    if place in above:
        return
    try:
        with os.scandir(folder) as listing:
            entries = sorted((each.name, each.is_dir()) for each in listing if not each.name.startswith("."))
    except OSError as error:
        warn(unreadable_file(folder, error))
        return
    for name, is_folder in entries:
        if is_folder:
            yield from _walk(os.path.join(folder, name), (*above, place))
        elif name.lower().endswith(IMAGE_SUFFIXES):
            yield os.path.join(folder, name)


@dataclass(frozen=True, eq=False)
class Preprocessing:
    """An input is (pixels - mean) * scale, of pixels from 0 to 255. Mean and scale are in the net's channel order."""

    # Each has the axes (channels, height, width), which may be of size 1.
    mean: Array
    scale: Array
    channel_order: str = "BGR"
    # The size of the training images, if it is known, and that of the crop which the net was given of them.
    image_size: Size | None = None
    crop_size: Size | None = None
    # For "mean" and "scale": the data layer that they were taken from, if any.
    sources: dict[str, str] = field(default_factory=dict)

    @classmethod
    def choose(
        cls,
        data_layer: Layer | None = None,
        mean: Mean | None = None,
        scale: float | Sequence[float] | None = None,
        channel_order: str | None = None,
    ) -> Preprocessing:
        """What is given, and for the rest what the data layer does in phase TEST."""
        order = (channel_order or "BGR").upper()
        if order not in CHANNEL_ORDERS:
            raise Diagnostic("bad-option", f"{quoted(order)} is not a channel order", help='give "BGR" or "RGB"')
        sources: dict[str, str] = {}
        image_size = crop_size = None
        if data_layer and data_layer.message.HasField(BLOCK):
            param, source = data_layer.message.transform_param, f"{BLOCK} of layer {quoted(data_layer.name)}"
            if mean is None and (param.mean_file or param.mean_value):
                mean, sources["mean"] = _layer_mean(data_layer), source
            if scale is None and param.HasField("scale"):
                scale, sources["scale"] = param.scale, source
            crop_size = (param.crop_size, param.crop_size) if param.crop_size else None
        means = _read_mean(mean) if isinstance(mean, str | os.PathLike) else _planes(mean, 0, "mean")
        if data_layer:
            image_size = _declared_size(data_layer) or (means.shape[1:] if means[0].size > 1 else None)
        return cls(means, _planes(scale, 1, "scale"), order, image_size, crop_size, sources)

    def for_input(self, shape: Shape) -> ImageReader:
        """`shape` is (channels, height, width)."""
        return ImageReader(self, shape)


def _layer_mean(layer: Layer) -> Mean:
    param = layer.message.transform_param
    if not param.mean_file:
        return list(param.mean_value)
    try:
        with blamed_on(layer, BLOCK, "mean_file"):
            return _read_mean(param.mean_file)
    except Diagnostic as problem:
        problem.notes += ("--mean gives another file, or the mean of each channel",)
        raise


def _declared_size(layer: Layer) -> Size | None:
    """That of the layer's images before any crop, if its settings give one."""
    message = layer.message
    resizes = [block for each, block in message.transform_param.ListFields() if each.name == "resize_param"]
    sizes = [(block.height, block.width) for block in (*resizes, message.memory_data_param)]
    sizes.append((message.image_data_param.new_height, message.image_data_param.new_width))
    return next(filter(all, sizes), None)


def _read_mean(path: FilePath) -> Array:
    name = f"mean in {quoted(os.fspath(path))}"
    if not os.fspath(path).lower().endswith(".npy"):
        return _planes(read_blob_file(path).array, 0, name)
    return _planes(read_arrays(path).get("", ()), 0, name)


def _planes(numbers: object, default: float, name: str) -> Array:
    try:
        array = np.array(default if numbers is None else numbers, np.float32, ndmin=1)
    except (TypeError, ValueError):
        raise Diagnostic("bad-option", f"the {name} is not an array of numbers") from None
    if not array.size or not np.isfinite(array).all() or math.prod(array.shape[:-3]) > 1:
        raise Diagnostic("bad-option", f"the {name} is not one image, or a finite number for each channel")
    return array.reshape(-1, 1, 1) if array.size <= 3 or array.ndim == 1 else array.reshape((1, *array.shape)[-3:])


class ImageBatch(NamedTuple):
    # A row for each file that could be read.
    inputs: Array
    # Each file in order, with its height and width, or with why it could not be read.
    files: list[tuple[str, Size | Diagnostic]]


class ImageReader:
    """Makes inputs of one shape. Images are stretched to it, or to the size that the net's crops were taken from."""

    def __init__(self, settings: Preprocessing, shape: Shape) -> None:
        if len(shape) != 3 or shape[0] not in (1, 3) or not all(shape):
            message = f"an input whose items are {shape_text(shape)} is not an image of 1 or 3 channels"
            raise Diagnostic("not-an-image", message, help="give the image's shape, as in --shape data=1,3,224,224")
        channels, height, width = self.shape = shape
        for name, array in (("mean", settings.mean), ("scale", settings.scale)):
            if len(array) not in (1, channels):
                message = f"the {name} has {len(array)} channels, but the net's input has {channels}"
                raise Diagnostic("mean-shape", message, help="give one number, or one for each channel")
        self._settings = settings
        self._size: Size = (height, width)
        if settings.image_size and settings.crop_size == self._size and min(settings.image_size) >= height:
            self._size = settings.image_size
        top, left = (self._size[0] - height) // 2, (self._size[1] - width) // 2
        self._window = np.s_[:, top : top + height, left : left + width]
        fits = settings.mean.shape[1:] == self._size
        # A mean image of another size says nothing about these pixels, so only its channels' means are used.
        self._mean = settings.mean[self._window] if fits else settings.mean.mean((1, 2), keepdims=True)

    def describe(self) -> list[str]:
        """A line for each thing that is done to an image."""
        settings, (channels, *size) = self._settings, self.shape
        crop = f", then the middle {shape_text(tuple(size))}" if self._size != tuple(size) else ""
        mean = ("an image whose channels average " if self._mean[0].size > 1 else "") + _listed(self._mean)
        values = {"mean": mean, "scale": _listed(settings.scale)}
        sources = {name: f", from {source}" for name, source in settings.sources.items()}
        return [
            f"Size: stretched to {shape_text(self._size)}{crop}",
            f"Channel order: {settings.channel_order if channels == 3 else 'gray'}",
            *(f"{name.capitalize()}: {value}{sources.get(name, '')}" for name, value in values.items()),
        ]

    def read(self, paths: Sequence[str]) -> ImageBatch:
        inputs, count = np.empty((len(paths), *self.shape), np.float32), 0
        files: list[tuple[str, Size | Diagnostic]] = []
        for path in paths:
            try:
                pixels = read_image(path, Color.GRAY if self.shape[0] == 1 else Color.BGR)
            except Diagnostic as problem:
                if problem.code == "no-opencv":
                    raise
                files.append((path, problem.with_traceback(None)))
                continue
            files.append((path, (pixels.shape[0], pixels.shape[1])))
            if pixels.shape[:2] != self._size:
                pixels = resize(pixels, *self._size)
            planes = pixels.transpose(2, 0, 1)[self._window]
            inputs[count] = planes[::-1] if self._settings.channel_order == "RGB" else planes
            count += 1
        inputs = inputs[:count]
        inputs -= self._mean
        inputs *= self._settings.scale
        return ImageBatch(inputs, files)

    def batches(self, paths: Sequence[str], size: int) -> Iterator[ImageBatch]:
        """A thread reads the next batch while the caller works on this one."""
        with ThreadPoolExecutor(1, "caffec-prefetch") as pool:
            pending = pool.submit(self.read, paths[:size])
            for start in range(size, len(paths), size):
                ready, pending = pending, pool.submit(self.read, paths[start : start + size])
                yield ready.result()
            yield pending.result()


def read_image(path: str, color: Color = Color.BGR) -> Array:
    return decode_image(read_file(path, "image"), quoted(path), color)


def _listed(planes: Array) -> str:
    return ", ".join(f"{number:g}" for number in planes.mean((1, 2)))
