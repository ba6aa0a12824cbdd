"""OpenCV's `Model`, `ClassificationModel` and `DetectionModel`: a net with the preprocessing of its frames."""

from collections.abc import Sequence
from typing import Any, Self

import numpy as np

from caffec.diagnostics import Diagnostic
from caffec.dnn.net import Net, readNet
from caffec.formats.files import FilePath
from caffec.ir.types import Array

Scalar = float | Sequence[float]

# Faster R-CNN's second input, and the scale that OpenCV puts in it for any frame.
_IMAGE_INFO, _IMAGE_SCALE = "im_info", 1.6


class Model:
    def __init__(self, model: Net | FilePath = "", config: FilePath = "", *, network: Net | None = None) -> None:
        self._net = network or (model if isinstance(model, Net) else readNet(model, config))
        self._outputs: Sequence[str] = self._net.getUnconnectedOutLayersNames()
        self._takes_info = self._net.getLayer(0).outputNameToIndex(_IMAGE_INFO) >= 0
        shape = self._net.declared_shape()
        self.setInputParams(size=shape[:1:-1] if len(shape) == 4 else (0, 0))

    def setInputParams(
        self,
        scale: Scalar = 1.0,
        size: Sequence[int] = (0, 0),
        mean: Scalar = 0,
        swapRB: bool = False,
        crop: bool = False,
    ) -> None:
        """As in OpenCV, what is left out goes back to its default."""
        self.setInputScale(scale).setInputSize(size).setInputMean(mean).setInputSwapRB(swapRB).setInputCrop(crop)

    def setInputSize(self, size: Sequence[int] | int = 0, height: int | None = None, *, width: int = 0) -> Self:
        """(width, height), as a pair or apart."""
        pair: Any = size if height is None else (width or size, height)
        self._size = (int(pair[0]), int(pair[1]))
        return self

    def setInputMean(self, mean: Scalar) -> Self:
        """A single number is the first channel's alone."""
        self._mean = tuple(np.ravel(mean).tolist())
        return self

    def setInputScale(self, scale: Scalar) -> Self:
        """A single number is every channel's."""
        factors = np.ravel(scale).tolist()
        self._scale = tuple(factors if any(factors[1:]) else factors[:1] * 4)
        return self

    def setInputSwapRB(self, swapRB: bool) -> Self:
        self._swaps = bool(swapRB)
        return self

    def setInputCrop(self, crop: bool) -> Self:
        self._crops = bool(crop)
        return self

    def setOutputNames(self, outNames: Sequence[str]) -> Self:
        self._outputs = tuple(outNames)
        return self

    def setPreferableBackend(self, backendId: int) -> Self:
        return self

    def setPreferableTarget(self, targetId: int) -> Self:
        self._net.setPreferableTarget(targetId)
        return self

    def enableWinograd(self, useWinograd: bool) -> Self:
        self._net.enableWinograd(useWinograd)
        return self

    def predict(self, frame: Array) -> tuple[Array, ...]:
        """The net's outputs for one image."""
        import cv2

        if not all(self._size):
            raise Diagnostic("usage", "the model has no input size", help="give it to setInputSize or setInputParams")
        if frame is None or not np.size(frame):
            raise Diagnostic("bad-input", "the frame is empty", help="cv2.imread gives None if it cannot read a file")
        settings = cv2.dnn.Image2BlobParams(self._scale, self._size, self._mean, self._swaps)
        settings.paddingmode = cv2.dnn.DNN_PMODE_CROP_CENTER if self._crops else cv2.dnn.DNN_PMODE_NULL
        self._net.setInput(cv2.dnn.blobFromImageWithParams(frame, settings))
        if self._takes_info:
            self._net.setInput(np.array([[*self._size[::-1], _IMAGE_SCALE]]), _IMAGE_INFO)
        return tuple(self._net.forward(self._outputs))


class ClassificationModel(Model):
    _softmax = False

    def setEnableSoftmaxPostProcessing(self, enable: bool) -> Self:
        self._softmax = bool(enable)
        return self

    def getEnableSoftmaxPostProcessing(self) -> bool:
        return self._softmax

    def classify(self, frame: Array) -> tuple[int, float]:
        """The best class, and its score."""
        scores, *others = self.predict(frame)
        if others:
            message = f"a classifier has one output, but this net has {len(self._outputs)}"
            raise Diagnostic("usage", message, help="choose one with setOutputNames")
        best = scores.max()
        return int(scores.argmax()), float(1 / np.exp(scores - best).sum() if self._softmax else best)


class DetectionModel(Model):
    _across_classes = False

    def setNmsAcrossClasses(self, value: bool) -> Self:
        self._across_classes = bool(value)
        return self

    def getNmsAcrossClasses(self) -> bool:
        return self._across_classes

    def detect(self, frame: Array, confThreshold: float = 0.5, nmsThreshold: float = 0) -> tuple[Any, Any, Any]:
        """Classes, scores and boxes of (left, top, width, height). As in OpenCV, NMS is DetectionOutput's alone."""
        if not self._net.getLayer(self._net.getLayerNames()[-1]).detects:
            raise Diagnostic("usage", "DetectionModel needs a net that ends in DetectionOutput", help="use Model")
        rows = np.concatenate([output.reshape(-1, 7) for output in self.predict(frame)])
        rows = rows[rows[:, 2] >= np.float32(confThreshold)]
        if not len(rows):
            return (), (), ()
        size = np.array(self._size if self._takes_info else frame.shape[1::-1], np.float32)
        corners = rows[:, 3:].astype(np.int32).reshape(-1, 2, 2)
        # A box that would be tiny in pixels is in fractions of the frame.
        is_fraction = (corners[:, 1] - corners[:, 0] <= 1).any(1)
        corners[is_fraction] = rows[is_fraction, 3:].reshape(-1, 2, 2) * size
        starts = corners[:, 0].clip(0, size - 1)
        extents = np.minimum(corners[:, 1] - corners[:, 0] + 1, size - starts).clip(1)
        return rows[:, 1].astype(np.int32), rows[:, 2], np.hstack([starts, extents]).astype(np.int32)
