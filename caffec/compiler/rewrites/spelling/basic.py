"""Single layers of BVLC's, with the shapes that they give. None names the batch size, so a net takes any other."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from caffec.compiler.rewrites.spelling.draft import Blob, unary
from caffec.compiler.rewrites.spelling.refusals import first_of
from caffec.ir.types import Array, Shape
from caffec.ir.window import Window

POINTWISE = Window((1, 1), (1, 1), (0, 0), (1, 1))


def resized(shape: Shape, axis: int, size: int) -> Shape:
    return (*shape[:axis], size, *shape[axis + 1 :])


def reshape(x: Blob, shape: Shape) -> Blob:
    while x.recipe[:1] == ("reshape",) and x.shape != shape:
        x = x.recipe[1]
    if x.shape == shape:
        return x
    keeps_batch = shape[:1] == x.shape[:1]
    dims = [0 if keeps_batch else -1, *shape[1:]] if shape else []
    spellings = [lambda: unary("Reshape", x, shape, reshape_param={"shape": {"dim": dims}})]
    if keeps_batch and len(shape) == 2 < x.ndim:
        spellings.insert(0, lambda: unary("Flatten", x, shape))
    y = first_of(*spellings)
    y.recipe = "reshape", x
    return y


def around(x: Blob, start: int, stop: int) -> Blob:
    """As images whose rows are the axes from `start` up to `stop`."""
    before, inner, after = x.shape[:start], x.shape[start:stop], x.shape[stop:]
    return reshape(x, (math.prod(before[:1]), math.prod(before[1:]), math.prod(inner), math.prod(after)))


def concat(parts: Sequence[Blob], axis: int) -> Blob:
    if len(parts) == 1:
        return parts[0]
    shape = resized(parts[0].shape, axis, sum(x.shape[axis] for x in parts))
    return parts[0].draft.add("Concat", parts, [shape], concat_param={"axis": axis})[0]


def tile(x: Blob, axis: int, count: int) -> Blob:
    if count == 1:
        return x
    shape = resized(x.shape, axis, x.shape[axis] * count)
    return first_of(
        lambda: unary("Tile", x, shape, tile_param={"axis": axis, "tiles": count}), lambda: concat([x] * count, axis)
    )


def split(x: Blob, axis: int, points: Sequence[int]) -> dict[tuple[int, int], Blob]:
    """The pieces between the points, by their bounds. Those of an earlier Slice serve if it made them all."""
    bounds = list(itertools.pairwise(sorted({0, *points, x.shape[axis]})))
    if len(bounds) == 1:
        return {bounds[0]: x}
    known, keys = x.draft.known, [(x, axis, each) for each in bounds]
    if not all(key in known for key in keys):
        shapes = [resized(x.shape, axis, stop - start) for start, stop in bounds]
        settings = {"axis": axis, "slice_point": [start for start, _ in bounds[1:]]}
        known.update(zip(keys, x.draft.add("Slice", [x], shapes, slice_param=settings), strict=True))
    return {each: known[key] for each, key in zip(bounds, keys, strict=True)}


def window_fields(window: Window) -> dict[str, Any]:
    """The fields that Convolution and Pooling share, for two axes."""
    fields: dict[str, Any] = {}
    groups = [("kernel_size", window.kernel, 0), ("stride", window.stride, 1), ("pad", window.pad, 0)]
    for name, (down, across), default in groups:
        stem = name.removesuffix("_size")
        if down != across:
            fields |= {f"{stem}_h": down, f"{stem}_w": across}
        elif down != default:
            fields[name] = down
    return fields


def pooling(x: Blob, method: str, window: Window, size: Shape, **more: Any) -> Blob:
    is_global = window.kernel == x.shape[2:] and not any(window.pad)
    fields = {"global_pooling": True} if is_global else window_fields(window) | more
    return unary("Pooling", x, (*x.shape[:2], *size), pooling_param={"pool": method, **fields})


def convolution(
    x: Blob,
    weights: Array,
    window: Window,
    groups: int = 1,
    bias: Array | None = None,
    transposed: bool = False,
    learns: bool = False,
) -> Blob:
    if len(window.kernel) == 2:
        fields = {name: n if name.endswith(("_h", "_w")) else [n] for name, n in window_fields(window).items()}
    else:
        fields = {"kernel_size": window.kernel, "stride": window.stride, "pad": window.pad}
    if set(window.dilation) != {1}:
        fields["dilation"] = window.dilation if len(set(window.dilation)) > 1 else window.dilation[:1]
    outputs = weights.shape[1] * groups if transposed else len(weights)
    fields |= {"num_output": outputs, "bias_term": bias is not None} | ({"group": groups} if groups > 1 else {})
    size = window.deconvolved(x.shape[2:]) if transposed else window.convolved(x.shape[2:])
    arrays = [weights] if bias is None else [weights, bias]
    layer_type = "Deconvolution" if transposed else "Convolution"
    return unary(layer_type, x, (x.shape[0], outputs, *size), *arrays, learns=learns, convolution_param=fields)


def depthwise(x: Blob, taps: Array, stride: Shape, pad: Shape = (0, 0), transposed: bool = False) -> Blob:
    """The same fixed filter for each channel."""
    weights = np.broadcast_to(taps, (x.shape[1], 1, *taps.shape))
    return convolution(x, weights, Window(taps.shape, stride, pad, (1, 1)), x.shape[1], transposed=transposed)


def mix(x: Blob, axis: int, matrix: Array, learns: bool = False) -> Blob:
    """The product of a matrix (outputs, inputs) with each line along the axis."""
    shape = resized(x.shape, axis, len(matrix))

    def by_inner_product() -> Blob:
        # It flattens its bottom by itself.
        is_flat = x.recipe[:1] == ("reshape",) and x.recipe[1].shape[:axis] == x.shape[:axis]
        source = x.recipe[1] if is_flat and x.recipe[1].ndim > axis else x
        settings = {"num_output": len(matrix), "bias_term": False} | ({"axis": axis} if axis != 1 else {})
        return unary("InnerProduct", source, shape, matrix, learns=learns, inner_product_param=settings)

    def by_convolution() -> Blob:
        lines = (math.prod(x.shape[:axis]), x.shape[axis], math.prod(x.shape[axis + 1 :]), 1)
        images = x if (axis, x.ndim) == (1, 4) else reshape(x, lines)
        return reshape(convolution(images, matrix[:, :, None, None], POINTWISE, learns=learns), shape)

    return first_of(by_inner_product, by_convolution) if axis == x.ndim - 1 else by_convolution()
