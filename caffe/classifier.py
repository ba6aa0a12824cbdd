"""Classifying whole images."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from caffe import io
from caffe._image_model import ImageModel
from caffec.formats.files import FilePath
from caffec.ir.types import Array

_CROPS, _CENTRE = 10, 4


class Classifier(ImageModel):
    """Images are resized to `image_dims`, by default the net's input size, and then cropped to the latter."""

    def __init__(
        self,
        model_file: FilePath,
        pretrained_file: FilePath,
        image_dims: Sequence[int] | None = None,
        mean: Array | None = None,
        input_scale: float | None = None,
        raw_scale: float | None = None,
        channel_swap: Sequence[int] | None = None,
    ) -> None:
        super().__init__(model_file, pretrained_file, mean, input_scale, raw_scale, channel_swap)
        self.crop_dims = np.array(self.blobs[self.inputs[0]].shape[2:])
        self.image_dims: Any = self.crop_dims if image_dims is None or not len(image_dims) else image_dims

    def predict(self, inputs: Iterable[Array], oversample: bool = True) -> Array:
        """A row of scores for each image: the mean over ten crops, or those of the centre alone."""
        crops = io.oversample([io.resize_image(image, self.image_dims) for image in inputs], self.crop_dims)
        if not oversample:
            return self._score(crops[_CENTRE::_CROPS])
        return np.asarray(self._score(crops).reshape(len(crops) // _CROPS, _CROPS, -1).mean(axis=1))
