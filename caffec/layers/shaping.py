"""Layers that move elements about without changing them."""

import itertools
import math

from caffec.ir import ops
from caffec.ir.graph import Value
from caffec.ir.types import Shape, shape_text
from caffec.layers import geometry
from caffec.layers.base import Expansion, all_bottoms, layer
from caffec.layers.site import LayerSite


def _always(bottoms: int, tops: int) -> bool:
    return True


def _axis_or_old_field(site: LayerSite, x: Value, block: str, old_field: str) -> int:
    param = getattr(site.message, block)
    if param.HasField("axis") and param.HasField(old_field):
        raise site.error("conflicting-fields", f"sets both axis and {old_field}", block, old_field)
    field = old_field if param.HasField(old_field) else "axis"
    return site.axis(getattr(param, field), x, block, field)


@layer(
    "Split", tops=(1, None), blocks=("split_param",), shares_storage=_always, geometry=geometry.pointwise, any_size=True
)
def split(site: LayerSite, x: Value) -> Expansion:
    return Expansion([x] * site.top_count, lambda *dys: ops.add_all(dys))


@layer(
    "Concat",
    bottoms=(1, None),
    blocks=("concat_param",),
    shares_storage=lambda bottoms, tops: bottoms == 1,
    geometry=geometry.pointwise,
    any_size=True,
)
def concat(site: LayerSite, *bottoms: Value) -> Expansion:
    first = bottoms[0]
    axis = _axis_or_old_field(site, first, "concat_param", "concat_dim")
    for index, x in enumerate(bottoms):
        if x.rank != first.rank or any(x.shape[a] != first.shape[a] for a in ops.other_axes(x, [axis])):
            message = f"cannot join {shape_text(first.shape)} and {shape_text(x.shape)} along axis {axis}"
            raise site.error("shape-mismatch", message, "bottom", index)
    sizes = [x.shape[axis] for x in bottoms]
    return Expansion(ops.concat(bottoms, axis), lambda dy: ops.split(dy, axis, sizes))


@layer(
    "Slice",
    tops=(1, None),
    blocks=("slice_param",),
    shares_storage=lambda bottoms, tops: tops == 1,
    geometry=geometry.pointwise,
    any_size=True,
)
def slice_(site: LayerSite, x: Value) -> Expansion:
    axis = _axis_or_old_field(site, x, "slice_param", "slice_dim")
    sizes = _slice_sizes(site, x.shape[axis])
    return Expansion(ops.split(x, axis, sizes), lambda *dys: ops.concat(dys, axis))


def _slice_sizes(site: LayerSite, size: int) -> list[int]:
    points, tops = list(site.message.slice_param.slice_point), site.top_count
    if not points:
        if size % tops:
            message = f"cannot cut an axis of {size} into {tops} equal parts"
            raise site.error("bad-slice", message, "slice_param", help="say where to cut with slice_point")
        return [size // tops] * tops
    if len(points) != tops - 1:
        message = f"has {len(points)} slice points for {tops} tops"
        raise site.error("bad-slice", message, "slice_param", "slice_point", help="give one fewer than there are tops")
    for index, (previous, point) in enumerate(itertools.pairwise([0, *points])):
        if not previous < point <= size:
            message = f"cannot cut an axis of {size} at {point} after {previous}"
            advice = "slice points are rising positions along the axis, not sizes"
            raise site.error("bad-slice", message, "slice_param", "slice_point", index, help=advice)
    return [stop - start for start, stop in itertools.pairwise([0, *points, size])]


def _reshaped(x: Value, shape: Shape) -> Expansion:
    return Expansion(ops.reshape(x, shape), lambda dy: ops.reshape(dy, x.shape))


@layer("Flatten", blocks=("flatten_param",), shares_storage=_always, any_size=True)
def flatten(site: LayerSite, x: Value) -> Expansion:
    param = site.message.flatten_param
    first = site.axis(param.axis, x, "flatten_param", "axis")
    stop = site.axis(param.end_axis, x, "flatten_param", "end_axis") + 1
    if stop < first:
        raise site.error("bad-axis", "has its end_axis before its axis", "flatten_param", "end_axis")
    return _reshaped(x, (*x.shape[:first], math.prod(x.shape[first:stop]), *x.shape[stop:]))


@layer("Reshape", blocks=("reshape_param",), shares_storage=_always, any_size=True)
def reshape(site: LayerSite, x: Value) -> Expansion:
    param = site.message.reshape_param
    # The axis counts the gaps between axes, so -1 is after the last.
    start = param.axis if param.axis >= 0 else x.rank + param.axis + 1
    stop = x.rank if param.num_axes == -1 else start + param.num_axes
    if not 0 <= start <= stop <= x.rank:
        message = f"has axis {param.axis} and num_axes {param.num_axes} for a blob of shape {shape_text(x.shape)}"
        raise site.error("bad-axis", message, "reshape_param", "num_axes" if 0 <= start <= x.rank else "axis")
    shape = [*x.shape[:start], *_new_axes(site, x.shape[start:]), *x.shape[stop:]]
    if -1 in shape:
        known = [size for size in shape if size != -1]
        # An empty batch that is carried over says nothing about the other axes.
        count = math.prod(size or 1 for size in x.shape) if 0 in known else x.size
        shape[shape.index(-1)] = count // math.prod(size or 1 for size in known)
    if math.prod(shape) != x.size:
        message = f"cannot reshape {shape_text(x.shape)} with dims {shape_text(tuple(param.shape.dim))}"
        raise site.error("shape-mismatch", message, "reshape_param", "shape", help="the element count must stay")
    return _reshaped(x, tuple(shape))


def _new_axes(site: LayerSite, old: Shape) -> list[int]:
    dims = list(site.message.reshape_param.shape.dim)
    for index, dim in enumerate(dims):
        if dim < -1 or (dim == -1 and -1 in dims[:index]):
            message, advice = f"has dim {dim} here", "a dim is a size, 0 to copy one, or once -1 to infer one"
            raise site.error("bad-shape", message, "reshape_param", "shape", "dim", index, help=advice)
        if dim == 0 and index >= len(old):
            message = "has dim 0 where its bottom has no axis to copy"
            raise site.error("bad-shape", message, "reshape_param", "shape", "dim", index)
    return [dim or old[index] for index, dim in enumerate(dims)]


@layer("Tile", blocks=("tile_param",), any_size=True)
def tile(site: LayerSite, x: Value) -> Expansion:
    param = site.message.tile_param
    axis = site.axis(param.axis, x, "tile_param", "axis")
    if param.tiles < 1:
        raise site.error("missing-field", "needs tiles of 1 or more", "tile_param", "tiles")
    blocks = ops.reshape(x, (math.prod(x.shape[:axis]), math.prod(x.shape[axis:])))
    tiles = ops.broadcast(blocks, (blocks.shape[0], param.tiles, blocks.shape[1]), [0, 2])
    y = ops.reshape(tiles, (*x.shape[:axis], param.tiles * x.shape[axis], *x.shape[axis + 1 :]))
    return Expansion(y, lambda dy: ops.reshape(ops.sum(ops.reshape(dy, tiles.shape), [1]), x.shape))


@layer("BatchReindex", bottoms=2, any_size=True, backward_reads=all_bottoms)
def batch_reindex(site: LayerSite, x: Value, indices: Value) -> Expansion:
    if x.rank == 0 or indices.rank != 1:
        message = f"needs a batch and a list of indices, not {shape_text(x.shape)} and {shape_text(indices.shape)}"
        raise site.error("shape-mismatch", message, "bottom", 1)
    site.check_indices(indices, x.shape[0], "batch index")
    places = ops.broadcast(indices, (*indices.shape, *x.shape[1:]), [0])
    return Expansion(ops.gather(x, places, 0), lambda dy: ops.scatter(dy, places, 0, x.shape[0]))


@layer("Silence", bottoms=(1, None), tops=0, any_size=True)
def silence(site: LayerSite, *bottoms: Value) -> Expansion:
    return Expansion()
