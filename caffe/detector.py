"""Classifying windows of images, as R-CNN does (Girshick et al., arXiv:1311.2524)."""

import os
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from caffe import io
from caffe._image_model import ImageModel
from caffec.formats.files import FilePath
from caffec.ir.types import Array


class Detector(ImageModel):
    """A window is (top, left, bottom, right). `context_pad` pixels around the net's input show its surroundings."""

    def __init__(
        self,
        model_file: FilePath,
        pretrained_file: FilePath,
        mean: Array | None = None,
        input_scale: float | None = None,
        raw_scale: float | None = None,
        channel_swap: Sequence[int] | None = None,
        context_pad: int | None = None,
    ) -> None:
        super().__init__(model_file, pretrained_file, mean, input_scale, raw_scale, channel_swap)
        self.configure_crop(context_pad)

    def configure_crop(self, context_pad: int | None) -> None:
        name = self.inputs[0]
        channels, height, width = self.blobs[name].shape[1:]
        self.context_pad = context_pad
        self.crop_dims = np.array((height, width, channels))
        # What lies outside the image is the colour that preprocessing turns into zeros.
        self.crop_mean = self.transformer.deprocess(name, np.zeros((channels, height, width), np.float32))

    def detect_windows(self, images_windows: Iterable[tuple[FilePath, Iterable[Array]]]) -> list[dict[str, Any]]:
        """For each window of each image file, a dict of `filename`, `window` and `prediction`."""
        found: list[dict[str, Any]] = []
        crops = []
        for filename, windows in images_windows:
            image = io.load_image(filename)
            for window in windows:
                found.append({"window": window, "filename": filename})
                crops.append(self.crop(image, window))
        if not crops:
            return []
        scores = self._score(crops)
        return [{**each, "prediction": score} for each, score in zip(found, scores, strict=True)]

    def detect_selective_search(self, image_fnames: Iterable[FilePath]) -> list[dict[str, Any]]:
        """`detect_windows` on the proposals of the package selective_search_ijcv_with_python, which needs MATLAB."""
        from selective_search_ijcv_with_python import get_windows

        paths = [os.path.abspath(name) for name in image_fnames]
        return self.detect_windows(zip(paths, get_windows(paths, cmd="selective_search_rcnn"), strict=True))

    def crop(self, im: Array, window: Array) -> Array:
        first, last = np.reshape(window, (2, 2))
        if not self.context_pad:
            return im[int(first[0]) : int(last[0]), int(first[1]) : int(last[1])]
        # The window grows about its centre until the context takes up its share of the net's input.
        size, half = self.crop_dims[:2], (last - first + 1) / 2
        reach = half * size / (size - 2 * self.context_pad)
        first, last = np.round(first + half - reach), np.round(first + half + reach)
        zoom = size / (last - first + 1)
        (top, left), (bottom, right) = inside = np.clip([first, last], 0, im.shape[:2]).astype(int)
        offset = np.round(np.maximum(-first, 0) * zoom).astype(int)
        extent = np.minimum(np.round((inside[1] - inside[0] + 1) * zoom).astype(int), size - offset)
        crop: Array = self.crop_mean.copy()
        warped = io.resize_image(im[top:bottom, left:right], extent.tolist())
        crop[offset[0] : offset[0] + extent[0], offset[1] : offset[1] + extent[1]] = warped
        return crop
