"""`transform_param`: resize, add noise, crop, subtract the mean, mirror and scale, a batch at a time."""

import copy
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from caffec.backends.images import ByteImages
from caffec.diagnostics import Diagnostic
from caffec.formats.blobs import read_blob_file
from caffec.ir.net import TRAIN, Layer
from caffec.ir.types import Array, Shape, shape_text
from caffec.layers import layer_types
from caffec.log import logger
from caffec.runtime.data.datums import Images
from caffec.runtime.data.draws import Purpose, draw
from caffec.runtime.data.loader import Workers
from caffec.runtime.data.noise import Noise
from caffec.runtime.data.random_resize import RandomResize
from caffec.runtime.data.resizing import Resizing
from caffec.runtime.data.stream import blamed_on, warn_ignored, warn_ignored_at

BLOCK = "transform_param"
_SAFE_FOR_LABELS = {
    "scale",
    "mirror",
    "crop_size",
    "mean_file",
    "mean_value",
    "force_color",
    "force_gray",
    "scale_factors",
}
# A task is worth a thread, and still fits the cache through all its passes.
_VALUES_PER_TASK = 1 << 18
_FOR_BOXES = ("distort_param", "expand_param", "emit_constraint")
# A crop's top row and left column, and whether it is mirrored.
Place = tuple[int, int, bool]


def warn_misplaced(layer: Layer, block: str, *fields: str) -> None:
    """Fields that moved to transform_param still parse, but work only in the old `layers` format."""
    warn_ignored(layer, block, ("mean_file", "crop_size", "mirror", *fields), f"move it to {BLOCK}")


class Transform:
    def __init__(self, layer: Layer, dtype: np.dtype[Any]) -> None:
        param = layer.message.transform_param
        self._layer = layer
        self._dtype = dtype
        self._scale = self._dtype.type(param.scale)
        self._mirror = bool(param.mirror)
        self._checked: dict[Shape, Shape] = {}
        self.crop_size = int(param.crop_size)
        self._crop = (self.crop_size, self.crop_size) if self.crop_size else (int(param.crop_h), int(param.crop_w))
        if any(self._crop) and not all(self._crop):
            raise layer.problem("bad-crop", "needs crop_h and crop_w together", BLOCK)
        sizes = [param.resize_param] if param.HasField("resize_param") else param.resize_param__list
        self._resizings = [Resizing(layer, each) for each in sizes]
        self.resizing = self._resizings[0] if sizes else None
        self._noise = Noise(layer) if param.HasField("noise_param") else None
        if "annotated_data_param" not in layer_types.get(layer.type).blocks:
            warn_ignored(layer, BLOCK, _FOR_BOXES, "only AnnotatedData reads it")
            if sizes[1:]:
                warn_ignored_at(layer, BLOCK, "resize_param", 1, help="only AnnotatedData reads more than the first")
        self.mean_values = np.array(param.mean_value, self._dtype).reshape(-1, 1, 1)
        self.mean_image: Array | None = None
        if param.HasField("mean_file"):
            if param.mean_value:
                raise layer.problem("two-means", "has both mean_file and mean_value", BLOCK, "mean_file")
            logger.info("Loading mean file from: %s", param.mean_file)
            with blamed_on(layer, BLOCK, "mean_file"):
                mean = read_blob_file(param.mean_file).array
            if mean.ndim > 4 or not mean.size:
                text = f"has a mean file of shape {shape_text(mean.shape)}, which is not an image"
                raise layer.problem("mean-shape", text, BLOCK, "mean_file")
            self.mean_image = np.array(mean, self._dtype, ndmin=4)[0]
        self._resize = RandomResize(layer) if RandomResize.is_wanted(param) else None
        if self._resize and self.mean_image is not None:
            self.mean_image = self._resize.centre(self.mean_image)

    def for_boxes(self) -> list["Transform"]:
        """One for each `resize_param`, or this one if there is none. Boxes can follow what they do."""
        if self._resize:
            raise self._layer.problem("unsupported-field", "cannot resize images with boxes at random", BLOCK)
        transforms = [copy.copy(self) for _ in self._resizings]
        for transform, resizing in zip(transforms, self._resizings, strict=True):
            transform.resizing = resizing
        return transforms or [self]

    def for_labels(self) -> "Transform":
        """One that crops and mirrors each record as this one does, and leaves its values alone."""
        for field, _ in self._layer.message.transform_param.ListFields():
            if field.name not in _SAFE_FOR_LABELS:
                text = f"has {field.name}, which it cannot apply to label maps"
                raise self._layer.problem("unsupported-field", text, BLOCK, field.name)
        plain = copy.copy(self)
        plain.mean_image, plain.mean_values = None, self.mean_values[:0]
        plain._scale, plain._checked = self._dtype.type(1), {}
        return plain

    def check_mean_values(self, channels: int) -> None:
        if len(self.mean_values) not in (0, 1, channels):
            text = f"has {len(self.mean_values)} mean values for {channels} channels"
            raise self._layer.problem("mean-shape", text, BLOCK, "mean_value", help="give one, or one each")

    def output_shape(self, shape: Shape, name: str) -> Shape:
        """Check that the image called `name` can be transformed."""
        shape = (shape[0], *self.resizing.size(*shape[1:])) if self.resizing else shape
        return self._cropped_shape(self._resize.output_shape(shape, name) if self._resize else shape, name)

    def _cropped_shape(self, shape: Shape, name: str) -> Shape:
        channels, height, width = shape
        self.check_mean_values(channels)
        if self.mean_image is not None and self.mean_image.shape != shape:
            text = f"has a mean of shape {shape_text(self.mean_image.shape)}, but {name} is {shape_text(shape)}"
            help = "the mean file must have the size of the images before cropping"
            raise self._layer.problem("mean-shape", text, BLOCK, "mean_file", help=help)
        if self.crop_size > min(height, width):
            text = f"has a crop_size of {self.crop_size}, but {name} is only {height} by {width}"
            raise self._layer.problem("crop-too-large", text, BLOCK, "crop_size")
        if self._crop[0] > height or self._crop[1] > width:
            text = f"crops to {self._crop[0]} by {self._crop[1]}, but {name} is only {height} by {width}"
            raise self._layer.problem("crop-too-large", text, BLOCK, "crop_h")
        return (channels, *self._crop) if any(self._crop) else shape

    def mirrored(self, numbers: Array, seed: int) -> Array:
        """Which records to flip. Caffe flips at random in TEST too."""
        if not self._mirror:
            return np.zeros(len(numbers), bool)
        return draw(seed, Purpose.MIRROR, numbers, 2).astype(bool)

    def __call__(
        self, images: Images, numbers: Array, seed: int, workers: Workers, name: Callable[[int], str]
    ) -> Array:
        """`numbers` are the records' places in the stream. `name(i)` describes the i-th image in an error."""
        return self.assemble(self._prepared(images, numbers, seed, workers, name), numbers, seed, workers, name)[0]

    def as_bytes(
        self, images: Images, numbers: Array, seed: int, workers: Workers, name: Callable[[int], str]
    ) -> Array | ByteImages:
        """Like a call, but it leaves the arithmetic to the device if the images are bytes, and that sends less."""
        images = self._prepared(images, numbers, seed, workers, name)
        sizes = [image.shape for image in images]
        shape = (len(images), *self._common_shape(sizes, name))
        places = self._places(np.array(sizes)[:, 1:] - shape[2:], numbers, seed)
        mean = self.mean_image if self.mean_image is not None else self.mean_values
        mean = np.ascontiguousarray(mean if mean.size else np.zeros((1, 1, 1), self._dtype))
        spare_bytes = math.prod(shape) * self._dtype.itemsize - mean.nbytes
        is_whole = len(set(sizes)) == 1 and len(images) * math.prod(sizes[0]) < spare_bytes
        can_crop = self.mean_image is None and math.prod(shape) < spare_bytes
        if not (is_whole or can_crop) or any(image.dtype != np.uint8 for image in images):
            return self.assemble(images, numbers, seed, workers, name)[0]
        if not is_whole:
            corners = zip(images, places, strict=True)
            images = [image[:, top : top + shape[2], left : left + shape[3]] for image, (top, left, _) in corners]
            places = [(0, 0, flip) for _, _, flip in places]
        # Decoders give a pixel's channels side by side, and copying them as they lie is the fastest.
        interleaved = shape[1] > 1 and abs(images[0].strides[0]) == 1
        if interleaved:
            pixels = np.array([image.transpose(1, 2, 0) for image in images])
            planes = pixels.transpose(0, 3, 1, 2)
        else:
            planes = pixels = np.ascontiguousarray(images)

        def compute() -> Array:
            batch = np.empty(shape, self._dtype)
            self._fill(batch, planes, places)
            return batch

        table = np.array(places or [(0, 0, False)] * len(images), np.int32)
        return ByteImages(shape, pixels, interleaved, table, mean, float(self._scale), compute)

    def _prepared(
        self, images: Images, numbers: Array, seed: int, workers: Workers, name: Callable[[int], str]
    ) -> Images:
        if self.resizing or self._noise:
            given = images
            images = workers.map(lambda i: self.prepare(given[i], int(numbers[i]), seed, name(i)), range(len(given)))
        return self._resize(images, numbers, seed, workers, name) if self._resize else images

    def prepare(self, image: Array, number: int, seed: int, name: str) -> Array:
        """The first half, for one image of (channels, height, width): resizing and noise."""
        pixels = image.transpose(1, 2, 0)
        if self.resizing:
            pixels = self.resizing(pixels, number, seed)
        if self._noise:
            pixels = self._noise(pixels, number, seed, name)
        return pixels.transpose(2, 0, 1)

    def assemble(
        self, images: Images, numbers: Array, seed: int, workers: Workers, name: Callable[[int], str]
    ) -> tuple[Array, list[Place]]:
        """The second half: the batch, and where each image was cropped, unless all are taken as they are."""
        shapes = [images.shape[1:]] if isinstance(images, np.ndarray) else [image.shape for image in images]
        batch = np.empty((len(images), *self._common_shape(shapes, name)), self._dtype)
        places = self._places(np.array(shapes)[:, 1:] - batch.shape[2:], numbers, seed)
        per_task = max(1, _VALUES_PER_TASK // batch[0].size)
        parts = [slice(first, first + per_task) for first in range(0, len(batch), per_task)]
        workers.map(lambda part: self._fill(batch[part], images[part], places[part]), parts)
        return batch, places

    def _common_shape(self, shapes: list[Shape], name: Callable[[int], str]) -> Shape:
        for index, shape in enumerate(shapes):
            if shape not in self._checked:
                self._checked[shape] = self._cropped_shape(shape, name(index))
            common = self._checked[shapes[0]]
            if self._checked[shape] != common:
                same_channels = shape[0] == common[0]
                raise Diagnostic(
                    "mixed-sizes",
                    f"{name(index)} is {shape_text(shape)}, but {name(0)} in the same batch is {shape_text(shapes[0])}",
                    help="resize the images, set crop_size, or use batch_size 1"
                    if same_channels
                    else "for encoded records, set force_color or force_gray",
                )
        return common

    def _places(self, slack: Array, numbers: Array, seed: int) -> list[Place]:
        """Nothing, if every image is taken as it is."""
        if not any(self._crop) and not self._mirror:
            return []
        if self._layer.phase == TRAIN and any(self._crop):
            tops = draw(seed, Purpose.CROP_ROW, numbers, slack[:, 0] + 1)
            lefts = draw(seed, Purpose.CROP_COLUMN, numbers, slack[:, 1] + 1)
        else:
            tops, lefts = np.broadcast_to(slack // 2, (len(numbers), 2)).T
        return list(zip(tops.tolist(), lefts.tolist(), self.mirrored(numbers, seed).tolist(), strict=True))

    def _fill(self, targets: Array, images: Images, places: list[Place]) -> None:
        if places:
            height, width = targets.shape[2:]
            for target, image, (top, left, flip) in zip(targets, images, places, strict=True):
                window = np.s_[:, top : top + height, left : left + width]
                pixels = image[window]
                if self.mean_image is not None:
                    pixels = pixels - self.mean_image[window]
                target[...] = pixels[..., ::-1] if flip else pixels
        else:
            targets[...] = images
            if self.mean_image is not None:
                targets -= self.mean_image
        if len(self.mean_values):
            targets -= self.mean_values
        if self._scale != 1:
            targets *= self._scale
