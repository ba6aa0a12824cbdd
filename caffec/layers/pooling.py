"""Pooling, and the pyramid of it that is SPP."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from caffec import proto
from caffec.ir import ops
from caffec.ir.graph import Value
from caffec.ir.opset import MAX_POOL_FLOOR
from caffec.ir.types import Shape, shape_text
from caffec.ir.window import Window
from caffec.layers import geometry
from caffec.layers.base import Expansion, layer
from caffec.layers.forks.ceil_mode import rounds_up
from caffec.layers.patches import Patches
from caffec.layers.shape_checks import require_images, require_output
from caffec.layers.site import LayerSite
from caffec.proto import Message
from caffec.proto.notation import LIST_SUFFIX

_BLOCK = "pooling_param"
_ONES, _ZEROS = (1, 1), (0, 0)
_WINDOW_FIELDS = ("kernel_size", "stride", "pad")


@dataclass(frozen=True)
class _Pooled:
    result: Value
    backward: Callable[[Value], Value]
    # For MAX, where in its plane each maximum was.
    places: Value | None = None


@layer(
    "Pooling",
    tops=(1, 2),
    blocks=(_BLOCK,),
    geometry=geometry.pooled,
    any_size=True,
    gives_places=lambda layer: len(layer.tops) > 1,
)
def pooling(site: LayerSite, x: Value) -> Expansion:
    param = site.message.pooling_param
    if x.rank > 4 or _per_axis_fields(param, *_WINDOW_FIELDS):
        return pool_any_axes(site, x)
    method = proto.enum_name(param, "pool")
    require_images(site, x)
    window = _read_window(site, x, method)
    if param.global_pooling:
        pooled = _pool_globally(site, x, method)
    else:
        size = _pooled_size(window, x.shape[2:], round_up=rounds_up(site))
        require_output(site, x, window, size, _BLOCK)
        if _ends_outside(window, x.shape[2:], size):
            message = f"has a last window outside its input {shape_text(x.shape)}; it gives 0, where Caffe gives junk"
            site.warn("empty-window", message, _BLOCK, help="`round_mode: FLOOR` drops that window")
        pooled = _pool(site, x, method, window, size)
    if site.top_count == 1:
        return Expansion(pooled.result, pooled.backward)
    if pooled.places is None:
        raise site.error("wrong-top-count", f"has a second top, which MAX pooling has but {method} has not", "top", 1)
    return Expansion([pooled.result, pooled.places], lambda dy, _: pooled.backward(dy))


def pool_any_axes(site: LayerSite, x: Value) -> Expansion:
    """Pooling in the forks that take any number of axes after the channels."""
    param, axes = site.message.pooling_param, x.rank - 2
    method = proto.enum_name(param, "pool")
    site.axis(2, x, "bottom")
    if method == "STOCHASTIC" or site.top_count > 1:
        raise site.error("bad-rank", "can sample, or give a mask, only with BVLC's window over two axes", "bottom")
    if param.global_pooling:
        pooled = _pool_globally(site, ops.reshape(x, (*x.shape[:2], math.prod(x.shape[2:]), 1)), method)
        y = ops.reshape(pooled.result, x.shape[:2] + (1,) * axes)
        return Expansion(y, lambda dy: ops.reshape(pooled.backward(ops.reshape(dy, pooled.result.shape)), x.shape))
    kernel, stride, pad = (_per_axis(site, field, axes) for field in _WINDOW_FIELDS)
    window = Window(kernel, stride, pad, (1,) * axes)
    return pool_window(site, x, method, window, _pooled_size(window, x.shape[2:], rounds_up(site)), _BLOCK)


def pool_window(site: LayerSite, x: Value, method: str, window: Window, size: Shape, block: str) -> Expansion:
    """MAX or AVE over any number of axes: the last two, then each before them. The first of ties still wins."""
    _check_pad(site, window.kernel, window.pad, block)
    require_output(site, x, window, size, block)
    y, stages, earlier = x, [], max(len(size) - 2, 0)
    for axes in [slice(earlier, len(size)), *(slice(axis, axis + 1) for axis in reversed(range(earlier)))]:
        y, stage = _pool_axes(site, y, method, window, size, axes)
        stages.append(stage)

    def backward(dy: Value) -> Value:
        for stage in reversed(stages):
            dy = stage(dy)
        return dy

    return Expansion(y, backward)


def _pool_axes(
    site: LayerSite, x: Value, method: str, window: Window, size: Shape, axes: slice
) -> tuple[Value, Callable[[Value], Value]]:
    """Over the last two spatial axes, or over any one."""
    before, plane, after = x.shape[1 : 2 + axes.start], x.shape[2:][axes], x.shape[2 + axes.stop :]
    rest = (math.prod(after),) if len(plane) == 1 else ()
    kernel, stride = (each[axes] + (1,) * len(rest) for each in (window.kernel, window.stride))
    flat = Window(kernel, stride, window.pad[axes] + (0,) * len(rest), _ONES)
    images = ops.reshape(x, (x.shape[0], math.prod(before), *plane, *rest))
    pooled = _pool(site, images, method, flat, size[axes] + rest)
    y = ops.reshape(pooled.result, (x.shape[0], *before, *size[axes], *after))
    return y, lambda dy: ops.reshape(pooled.backward(ops.reshape(dy, pooled.result.shape)), x.shape)


def _per_axis_fields(param: Message, *fields: str) -> dict[str, Shape]:
    """What is given under the names that forks have for these fields: as lists, in Intel Caffe and in video-caffe."""
    found = {}
    for field in fields:
        shape = field.removesuffix("_size") + "_shape"
        found[field] = tuple(getattr(param, field + LIST_SUFFIX))
        found |= {f"{field}_3d": tuple(getattr(param, f"{field}_3d")), shape: tuple(getattr(param, shape).dim)}
    return {name: values for name, values in found.items() if values}


def _per_axis(site: LayerSite, field: str, axes: int) -> Shape:
    param, stem = site.message.pooling_param, field.removesuffix("_size")
    given = _per_axis_fields(param, field)
    given |= {each: (getattr(param, each),) for each in (field, f"{stem}_h", f"{stem}_w") if param.HasField(each)}
    name, values = next(iter(given.items()), (field, (getattr(param, field),)))
    is_planar = name.endswith(("_h", "_w"))
    if len(given) > 1 or is_planar or len(values) not in (1, axes) or min(values) < (field != "pad"):
        message = f"needs one {field}, or one for each of its {axes} spatial axes" + ", of 1 or more" * (field != "pad")
        raise site.error("bad-window", message, _BLOCK, name)
    return values * (axes // len(values))


def _check_pad(site: LayerSite, kernel: Shape, pad: Shape, block: str) -> None:
    if any(p >= k for p, k in zip(pad, kernel, strict=True)):
        message = f"has pad {shape_text(pad)}, which must be less than its kernel {shape_text(kernel)}"
        raise site.error("pad-too-large", message, block, "pad" if getattr(site.message, block).pad else "pad_h")


@layer("SPP", blocks=("spp_param",), any_size=True)
def spatial_pyramid(site: LayerSite, x: Value) -> Expansion:
    param = site.message.spp_param
    method = proto.enum_name(param, "pool")
    require_images(site, x)
    if param.pyramid_height == 0:
        raise site.error("missing-field", "needs a pyramid_height of 1 or more", "spp_param", "pyramid_height")
    levels = [_pool_globally(site, x, method)]
    if param.pyramid_height == 1:
        # Caffe flattens only taller pyramids.
        return Expansion(levels[0].result, levels[0].backward)
    for level in range(1, param.pyramid_height):
        window = _pyramid_window(site, x, bins=2**level)
        levels.append(_pool(site, x, method, window, _pooled_size(window, x.shape[2:], round_up=True)))
    widths = [math.prod(each.result.shape[1:]) for each in levels]
    rows = [ops.reshape(each.result, (x.shape[0], width)) for each, width in zip(levels, widths, strict=True)]

    def backward(dy: Value) -> Value:
        parts = zip(levels, ops.split(dy, 1, widths), strict=True)
        return ops.add_all(each.backward(ops.reshape(part, each.result.shape)) for each, part in parts)

    return Expansion(ops.concat(rows, 1), backward)


def _pyramid_window(site: LayerSite, x: Value, bins: int) -> Window:
    kernel = tuple(math.ceil(size / bins) for size in x.shape[2:])
    pad = tuple((k * bins - size + 1) // 2 for k, size in zip(kernel, x.shape[2:], strict=True))
    if any(p >= k for p, k in zip(pad, kernel, strict=True)):
        message = f"cannot cut its input {shape_text(x.shape)} into {bins} by {bins} bins"
        advice = "use a larger input or a lower pyramid"
        raise site.error("pad-too-large", message, "spp_param", "pyramid_height", help=advice)
    return Window(kernel, kernel, pad, _ONES)


def _read_window(site: LayerSite, x: Value, method: str) -> Window:
    param = site.message.pooling_param
    stride, pad = _pair(site, "stride", "stride", minimum=1), _pair(site, "pad", "pad", minimum=0)
    if param.global_pooling:
        sized = any(param.HasField(name) for name in ("kernel_size", "kernel_h", "kernel_w"))
        if sized or stride != _ONES or pad != _ZEROS:
            message = "pools globally, so it takes no kernel size, stride or pad"
            raise site.error("conflicting-fields", message, _BLOCK, "global_pooling")
        return Window(x.shape[2:], stride, pad, _ONES)
    kernel = _pair(site, "kernel_size", "kernel", minimum=1)
    _check_pad(site, kernel, pad, _BLOCK)
    if method == "STOCHASTIC" and pad != _ZEROS:
        raise site.error("bad-window", "has a pad, which only MAX and AVE pooling take", _BLOCK, "pool")
    return Window(kernel, stride, pad, _ONES)


def _pair(site: LayerSite, field: str, stem: str, minimum: int) -> Shape:
    param = site.message.pooling_param
    given = [name for name in (f"{stem}_h", f"{stem}_w") if param.HasField(name)]
    advice = f"set either {field}, or both {stem}_h and {stem}_w"
    if given and (len(given) == 1 or param.HasField(field)):
        message = f"sets {given[0]} " + (f"beside {field}" if param.HasField(field) else "alone")
        raise site.error("bad-window", message, _BLOCK, given[0], help=advice)
    names = given or [field, field]
    sizes = tuple(getattr(param, name) for name in names)
    if min(sizes) < minimum:
        message = f"has {field} {shape_text(sizes)}"
        raise site.error("bad-window", message, _BLOCK, names[0], help=f"{advice}, to {minimum} or more")
    return sizes


def _pooled_size(window: Window, size: Shape, round_up: bool) -> Shape:
    counts = []
    for n, k, s, p in zip(size, window.kernel, window.stride, window.pad, strict=True):
        count = (n + 2 * p - k + (s - 1 if round_up else 0)) // s + 1
        # Padding on either axis makes Caffe drop, on both, a last window that starts beyond the image.
        counts.append(count - 1 if any(window.pad) and (count - 1) * s >= n + p else count)
    return tuple(counts)


def _ends_outside(window: Window, size: Shape, positions: Shape) -> bool:
    axes = zip(size, positions, window.stride, window.pad, strict=True)
    return any((count - 1) * s >= n + p for n, count, s, p in axes)


def _pool(site: LayerSite, x: Value, method: str, window: Window, size: Shape) -> _Pooled:
    plane = x.shape[2:]
    if method == "MAX":
        maxima, places = ops.max_pool(x, window, size)
        return _Pooled(maxima, lambda dy: ops.max_pool_grad(dy, places, window, plane), places)
    if method == "AVE":
        return _Pooled(ops.ave_pool(x, window, size), lambda dy: ops.ave_pool_grad(dy, window, plane))
    return _sample(site, x, window, size) if site.training else _expect_sample(x, window, size)


def _pool_globally(site: LayerSite, x: Value, method: str) -> _Pooled:
    """By reductions: a window as large as the image would need a new kernel for each image size."""
    plane, top_shape = x.shape[2:], (*x.shape[:2], 1, 1)
    if 0 in plane:
        raise site.error("empty-output", f"has no pixels to pool in its input {shape_text(x.shape)}", "bottom")
    if method == "STOCHASTIC":
        return _pool(site, x, method, Window(plane, _ONES, _ZEROS, _ONES), _ONES)
    if method == "MAX":
        x = ops.maximum(MAX_POOL_FLOOR, x)

    def spread(per_plane: Value) -> Value:
        return ops.broadcast(ops.reshape(per_plane, x.shape[:2]), x.shape, [0, 1])

    area = math.prod(plane)
    if method == "AVE":
        return _Pooled(ops.reshape(ops.sum(x, [2, 3]) / area, top_shape), lambda dy: spread(dy / area))
    first = ops.arg_max(ops.reshape(x, (*x.shape[:2], area)), 2)
    return _Pooled(
        ops.reshape(ops.max(x, [2, 3]), top_shape),
        lambda dy: ops.reshape(ops.scatter(ops.reshape(dy, first.shape), first, 2, area), x.shape),
        ops.reshape(first, top_shape),
    )


def _sample(site: LayerSite, x: Value, window: Window, size: Shape) -> _Pooled:
    """One pixel of each window, drawn in proportion to its value. An all-zero window gives its first."""
    planes, taps, positions = math.prod(x.shape[:2]), math.prod(window.kernel), math.prod(size)
    site.layer.check_size((planes, taps, positions))
    patches = Patches(site, window, x.shape[2:], size)
    seen = patches.read(x, planes)
    inside = ops.reshape(patches.read(ops.full_like(x, 1, x.shape[2:]), 1), (taps, positions))
    # A race: of values divided by exponential draws, each is the largest in proportion to its size.
    speeds = seen / -ops.log(site.uniform(seen.shape))
    winners = ops.arg_max(ops.where(ops.broadcast(inside, seen.shape, [1, 2]), speeds, -math.inf), 1)

    def backward(dy: Value) -> Value:
        chosen = ops.scatter(ops.reshape(dy, winners.shape), winners, 1, taps)
        return ops.reshape(patches.read_grad(chosen, planes), x.shape)

    return _Pooled(ops.reshape(ops.gather(seen, winners, 1), (*x.shape[:2], *size)), backward)


def _expect_sample(x: Value, window: Window, size: Shape) -> _Pooled:
    """The mean of what `_sample` draws: the sum of squares over the sum."""
    mean = ops.ave_pool(x, window, size)
    inverse = ops.where(mean > 0, 1 / mean, 0)
    y = ops.ave_pool(x * x, window, size) * inverse

    def backward(dy: Value) -> Value:
        share, plane = dy * inverse, x.shape[2:]
        return 2 * x * ops.ave_pool_grad(share, window, plane) - ops.ave_pool_grad(share * y, window, plane)

    return _Pooled(y, backward)
