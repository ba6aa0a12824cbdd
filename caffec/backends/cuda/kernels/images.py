"""Crops, mirrors and normalises a batch of bytes, to the same bits as the host would."""

from collections.abc import Sequence

import numpy as np

from caffec.backends.cuda.source import Launch, Source
from caffec.backends.cuda.tensor import Tensor
from caffec.backends.images import ByteImages


def transform(images: ByteImages, parts: Sequence[int], address: int) -> Launch:
    """From the addresses of its parts on the GPU."""
    pixels, places, mean = (Tensor.packed(at, x.shape, x.dtype.name) for at, x in zip(parts, images.parts, strict=True))
    pixels = pixels.with_axes([0, 3, 1, 2]) if images.interleaved else pixels
    repeated = np.broadcast_to(images.mean, pixels.shape[1:])
    mean = mean._replace(shape=repeated.shape, strides=tuple(stride // mean.itemsize for stride in repeated.strides))
    out = Tensor.packed(address, images.shape, mean.dtype)

    source = Source("transform", out.dtype)
    n, c, i, j = source.thread_per_position(out.shape)
    top, left, mirrored = (source.element("places", places, [n, str(field)]) for field in range(3))
    source.emit(
        f"const int row = {top} + {i};",
        f"const int column = {left} + ({mirrored} ? {source.integer('width', out.shape[3])} - 1 - {j} : {j});",
        f"const T pixel = {source.element('pixels', pixels, [n, c, 'row', 'column'])};",
        f"const T centred = pixel - {source.element('mean', mean, [c, 'row', 'column'])};",
        f"{source.pointer('out', out)}[index] = centred * {source.real('scale', images.scale)};",
    )
    return source.launch()
