"""SSD's PriorBox, and FaceBoxes' layer of the same name. The boxes depend on shapes alone."""

import math

import numpy as np

from caffec.ir import ops
from caffec.ir.graph import Value
from caffec.ir.net import Layer
from caffec.ir.types import Array
from caffec.layers.base import Expansion, layer
from caffec.layers.forks.neighbours import nearest_convolutions, with_block
from caffec.layers.shape_checks import require_images
from caffec.layers.site import LayerSite
from caffec.proto import Message

_BLOCK = "prior_box_param"
_MIN_TABLE_CELLS = 512
_IS_X = np.array([1, 0, 1, 0])
# FaceBoxes repeats the square boxes of these sizes at each pair of these shifts, in pixels.
_DENSE_SHIFTS: dict[float, tuple[int, ...]] = {32: (-16, -8, 0, 8), 64: (-16, 0)}


@layer("PriorBox", bottoms=(1, 2), blocks=(_BLOCK,), any_size=True)
def prior_box(site: LayerSite, features: Value, image: Value | None = None) -> Expansion:
    param = site.message.prior_box_param
    require_images(site, features)
    _check_sizes(site)
    image_size = _pair(site, "img_size", "img_h", "img_w")
    if image_size is None:
        if image is None:
            raise site.error("wrong-bottom-count", "needs the image as a second bottom, or an img_size", "bottom")
        require_images(site, image)
        image_size = image.shape[2:]
    (rows, columns), (height, width) = features.shape[2:], image_size
    step_y, step_x = _pair(site, "step", "step_h", "step_w") or (height / max(rows, 1), width / max(columns, 1))
    cell = _cell(param, is_faceboxes(site.layer))
    site.layer.check_table(rows * columns * cell.size)

    shape = (rows, columns, *cell.shape)
    x = ops.broadcast(_centres(site, columns, _IS_X) * step_x, shape, [1, 3])
    y = ops.broadcast(_centres(site, rows, 1 - _IS_X) * step_y, shape, [0, 3])
    extents = ops.where(ops.broadcast(site.constant(_IS_X), shape, [3]), width, height)
    boxes = (x + y + ops.broadcast(site.constant(cell), shape, [2, 3])) / extents
    boxes = ops.minimum(ops.maximum(boxes, 0), 1) if param.clip else boxes
    variances = ops.broadcast(site.constant(np.broadcast_to(list(param.variance) or 0.1, 4)), shape, [3])
    return Expansion(ops.concat([ops.reshape(each, (1, 1, boxes.size)) for each in (boxes, variances)], 1))


def _centres(site: LayerSite, cells: int, coordinates: Array) -> Value:
    """Along one axis, in cells, in those of a box's coordinates. A longer table lets one program suit many sizes."""
    capacity = _MIN_TABLE_CELLS
    while capacity < cells:
        capacity *= 2
    table = np.outer(np.arange(capacity) + site.message.prior_box_param.offset, coordinates)
    return ops.narrow(site.constant(table), 0, 0, cells)


def _check_sizes(site: LayerSite) -> None:
    param = site.message.prior_box_param
    if not param.min_size:
        raise site.error("missing-field", "needs a min_size", _BLOCK)
    for field in ("min_size", "max_size", "aspect_ratio", "variance"):
        for position, number in enumerate(getattr(param, field)):
            if not 0 < number < math.inf:
                raise site.error(
                    "bad-prior", f"has {field} {number:g}, which must be positive", _BLOCK, field, position
                )
    ordered = all(small < large for small, large in zip(param.min_size, param.max_size, strict=False))
    if len(param.max_size) not in (0, len(param.min_size)) or not ordered:
        raise site.error("bad-prior", "needs a larger max_size for each min_size, or none", _BLOCK, "max_size")
    if len(param.variance) not in (0, 1, 4):
        raise site.error("bad-prior", f"gives {len(param.variance)} variances, not 1 or 4", _BLOCK, "variance")


def _pair(site: LayerSite, both: str, vertical: str, horizontal: str) -> tuple[float, ...] | None:
    param = site.message.prior_box_param
    given = [name for name in (both, vertical, horizontal) if param.HasField(name)]
    if not given:
        return None
    numbers = tuple(getattr(param, name) for name in given)
    if given not in ([both], [vertical, horizontal]) or not all(number > 0 for number in numbers):
        message = f"needs either a positive {both}, or a positive {vertical} and {horizontal}"
        raise site.error("bad-prior", message, _BLOCK, given[0])
    return numbers * 2 if given == [both] else numbers


def _sizes(param: Message, field: str) -> list[float]:
    """SSD reads its sizes into integers. OpenCV does not."""
    return [size if param.keep_fraction else size // 1 for size in getattr(param, field)]


def _ratios(param: Message) -> list[float]:
    """The aspect ratios other than 1."""
    ratios = [1.0]
    for ratio in param.aspect_ratio:
        if all(abs(ratio - known) >= 1e-6 for known in ratios):
            ratios += [ratio, 1 / ratio] if param.flip else [ratio]
    return ratios[1:]


def _cell(param: Message, faceboxes: bool) -> Array:
    """One cell's boxes as (left, top, right, bottom), in pixels from its centre."""

    def box(width: float, height: float, x: float = 0, y: float = 0) -> list[float]:
        return [x - width / 2, y - height / 2, x + width / 2, y + height / 2]

    boxes, max_sizes = [], _sizes(param, "max_size")
    for position, size in enumerate(_sizes(param, "min_size")):
        side, shifts = (size - 1, _DENSE_SHIFTS.get(size, (0,))) if faceboxes else (size, (0,))
        boxes += [box(side, side, x, y) for y in shifts for x in shifts]
        if max_sizes:
            side = math.sqrt(size * max_sizes[position])
            boxes.append(box(side, side))
        boxes += [box(size * math.sqrt(ratio), size / math.sqrt(ratio)) for ratio in _ratios(param)]
    return np.array(boxes)


def is_faceboxes(layer: Layer) -> bool:
    """Of any layer's net. One PriorBox with dense boxes shows the fork, all of whose squares are a pixel smaller."""
    return any(map(_is_dense, with_block(layer, _BLOCK) or [layer]))


def _is_dense(layer: Layer) -> bool:
    param = layer.message.prior_box_param
    if param.HasField("faceboxes"):
        return bool(param.faceboxes)
    # FaceBoxes sizes its top for 32, 64 and one more size, in squares. Any other net with those would crash it.
    dense_sizes = sorted(size for size in _sizes(param, "min_size") if size in _DENSE_SHIFTS)
    if len(param.min_size) != 3 or dense_sizes != list(_DENSE_SHIFTS) or param.aspect_ratio:
        return False
    plain, dense = (3 + len(param.max_size), 21 + len(param.max_size))
    predicted = _predicted_boxes(layer)
    if (plain in predicted) == (dense in predicted):
        message = (
            f"is ambiguous: it has {plain} boxes to a cell in SSD but {dense} in FaceBoxes, "
            "and no location head shows which"
        )
        advice = "add `faceboxes: true` or `faceboxes: false` to prior_box_param"
        raise layer.problem("ambiguous-layer", message, _BLOCK, "min_size", help=advice)
    return dense in predicted


def _predicted_boxes(layer: Layer) -> set[float]:
    """The boxes to a cell of each convolution that may be this layer's location head."""
    detectors = {
        each: getattr(each.message, block)
        for block in ("detection_output_param", "multibox_loss_param")
        for each in with_block(layer, block)
        if each.message.bottom
    }
    heads = [head for each in detectors for head in nearest_convolutions(each, 0)]
    convolutions = heads or with_block(layer, "convolution_param")
    beside = [each for each in convolutions if each.message.bottom[:1] == layer.message.bottom[:1]]
    sets = max([1, *(each.num_classes for each in detectors.values() if not each.share_location)])
    return {each.message.convolution_param.num_output / (4 * sets) for each in beside or heads}
