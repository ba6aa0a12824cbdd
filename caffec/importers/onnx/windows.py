"""The rules for convolution and pooling."""

import numpy as np

from caffec.compiler.rewrites.spelling import reductions, windows
from caffec.compiler.rewrites.spelling.views import Tensor
from caffec.importers.onnx.rules import Site, rule
from caffec.ir.types import Array, Shape
from caffec.ir.window import Window


def _unpadded_window(site: Site, kernel: Shape) -> Window:
    ones = [1] * len(kernel)
    window = Window(kernel, tuple(site.get("strides", ones)), (0,) * len(kernel), tuple(site.get("dilations", ones)))
    if not window.is_valid(site.x.ndim - 2):
        raise ValueError("its kernel, strides or dilations do not fit its input")
    return window


def _pads(site: Site, totals: Array, is_automatic: bool = False) -> tuple[Shape, Shape]:
    """Before and after the image. `totals` are what automatic padding has to share out."""
    mode, totals = site.require("auto_pad", "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"), np.maximum(totals, 0)
    if is_automatic or mode.startswith("SAME"):
        before = totals // 2 if mode == "SAME_UPPER" else totals - totals // 2
        return tuple(before.tolist()), tuple((totals - before).tolist())
    pads = site.get("pads") if mode == "NOTSET" and site.get("pads") else [0] * 2 * len(totals)
    return tuple(pads[: len(totals)]), tuple(pads[len(totals) :])


def _sliding(site: Site, kernel: Shape) -> tuple[Window, Shape, Shape]:
    """The window, the padding after the image, and the size of the result."""
    window, image = _unpadded_window(site, kernel), np.array(site.x.shape[2:])
    stride = np.array(window.stride)
    before, after = _pads(site, (-(-image // stride) - 1) * stride + window.extent - image)
    room = image + before + after - window.extent
    size = room // stride + 1
    if site.get("ceil_mode") and site.get("auto_pad") == "NOTSET":
        # Before opset 22, ONNX's inference keeps a last window that starts past the image. No engine does.
        size = np.minimum(-(-room // stride) + 1, -(-(image + before) // stride))
    if size.min() < 1:
        raise ValueError("its window is larger than its input")
    return Window(kernel, window.stride, before, window.dilation), after, tuple(size.tolist())


def _weights(site: Site, inputs: int, outputs: int) -> tuple[Array, Array | None]:
    bias = None if site.input(2) is None else site.constant(2)
    if site.x.shape[1] != inputs or outputs % site.get("group") or (bias is not None and bias.shape != (outputs,)):
        raise ValueError("its weights do not fit its input")
    return site.constant(1), bias


@rule("Conv")
def conv(site: Site) -> Tensor:
    (outputs, inputs, *kernel), groups = site.inputs[1].shape, site.get("group")
    window, _, size = _sliding(site, tuple(kernel))
    return windows.convolve(site.x, *_weights(site, inputs * groups, outputs), window, groups, size)


@rule("ConvTranspose")
def conv_transpose(site: Site) -> Tensor:
    (inputs, outputs, *kernel), groups = site.inputs[1].shape, site.get("group")
    window, image = _unpadded_window(site, tuple(kernel)), site.x.shape[2:]
    whole = np.add(window.deconvolved(image), site.get("output_padding", 0))
    wanted = site.get("output_shape", [])[-len(image) :]
    if not wanted and site.get("auto_pad").startswith("SAME"):
        wanted = np.minimum(np.multiply(image, window.stride), whole).tolist()
    before, after = _pads(site, whole - (wanted or whole), is_automatic=bool(wanted))
    window, size = (
        Window(window.kernel, window.stride, before, window.dilation),
        wanted or (whole - before - after).tolist(),
    )
    return windows.deconvolve(site.x, *_weights(site, inputs, outputs * groups), window, groups, tuple(size))


@rule("MaxPool", any_type=True)
def max_pool(site: Site) -> Tensor:
    window, _, size = _sliding(site, tuple(site.get("kernel_shape")))
    return windows.pool(site.x, window, size)


@rule("AveragePool")
def average_pool(site: Site) -> Tensor:
    (window, after, size), image = _sliding(site, tuple(site.get("kernel_shape"))), site.x.shape[2:]
    first, last = (0,) * len(image), image
    if site.get("count_include_pad"):
        first, last = tuple(np.negative(window.pad).tolist()), tuple(np.add(image, after).tolist())
    return windows.pool(site.x, window, size, windows.window_lengths(window, size, first, last))


@rule("GlobalAveragePool")
def global_average_pool(site: Site) -> Tensor:
    return reductions.mean(site.x, range(2, site.x.ndim))


@rule("GlobalMaxPool")
def global_max_pool(site: Site) -> Tensor:
    return reductions.largest(site.x, range(2, site.x.ndim))
