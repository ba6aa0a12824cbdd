"""What `Classifier` and `Detector` have in common."""

from collections.abc import Iterable, Sequence

import numpy as np

from caffe import TEST
from caffe._net import Net
from caffe.io import Transformer
from caffec.formats.files import FilePath
from caffec.ir.types import Array


class ImageModel(Net):
    """A trained net with a `transformer` for its first input."""

    def __init__(
        self,
        model_file: FilePath,
        pretrained_file: FilePath,
        mean: Array | None,
        input_scale: float | None,
        raw_scale: float | None,
        channel_swap: Sequence[int] | None,
    ) -> None:
        super().__init__(model_file, TEST, weights=pretrained_file)
        name = self.inputs[0]
        self.transformer = Transformer({name: self.blobs[name].shape})
        self.transformer.set_transpose(name, (2, 0, 1))
        if mean is not None:
            self.transformer.set_mean(name, mean)
        if input_scale is not None:
            self.transformer.set_input_scale(name, input_scale)
        if raw_scale is not None:
            self.transformer.set_raw_scale(name, raw_scale)
        if channel_swap is not None:
            self.transformer.set_channel_swap(name, channel_swap)

    def _score(self, images: Iterable[Array]) -> Array:
        name = self.inputs[0]
        prepared = np.array([self.transformer.preprocess(name, image) for image in images])
        return self.forward_all(None, **{name: prepared})[self.outputs[0]]
