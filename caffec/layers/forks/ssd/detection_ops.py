"""DetectionOutput in ops, with room for as many rows as it can ever give."""

import math

import numpy as np

from caffec import proto
from caffec.ir import ops
from caffec.ir.graph import Value
from caffec.layers.forks.ssd.blobs import count_priors
from caffec.layers.site import LayerSite
from caffec.proto import Message

# Candidates are numbered in float32.
_MAX_CANDIDATES = 2**24


def detections(site: LayerSite, offsets: Value, scores: Value, priors: Value, *_: Value) -> tuple[Value, Value]:
    param = site.message.detection_output_param
    images, count = offsets.shape[0], count_priors(site.layer, param, [offsets.shape, scores.shape, priors.shape])
    blanks = np.full((images, 7), -1.0)
    blanks[:, 0] = range(images)
    labels = [label for label in range(param.num_classes) if label != param.background_label_id]
    nms = param.nms_param
    top_k = min(nms.top_k, count) if nms.HasField("top_k") and nms.top_k >= 0 else count
    each = top_k if param.keep_top_k < 0 else min(top_k, param.keep_top_k)
    if not each * len(labels):
        return site.constant(blanks[None, None]), site.constant(images)
    if images * len(labels) * each > _MAX_CANDIDATES:
        advice = "set nms_param's top_k or keep_top_k, or use a smaller batch"
        raise site.error("too-many-boxes", f"may have to rank more than {_MAX_CANDIDATES} boxes", help=advice)

    # (image, label, prior), and (image, set of boxes, prior, corner).
    scores = _foreground(ops.transpose(ops.reshape(scores, (images, count, param.num_classes)), (0, 2, 1)), param)
    sets = ops.transpose(ops.reshape(offsets, (images, count, offsets.size // (images * count * 4), 4)), (0, 2, 1, 3))
    boxes = _decode(sets if param.share_location else _foreground(sets, param), priors, param)
    places = _suppress(boxes, scores, top_k, each, param)

    # From here on, an image's candidates lie along one axis: by label, and then by falling score.
    flat = (images, len(labels) * each)
    confidences = ops.reshape(ops.where(places >= 0, ops.gather(scores, places, 2), -math.inf), flat)
    corners = ops.broadcast(places, (*places.shape, 4), (0, 1, 2))
    chosen = ops.gather(_for_each_label(boxes, len(labels)), corners, 2)
    columns = [ops.iota_like(confidences, 0), _along(confidences, np.repeat(labels, each)), confidences]
    table = ops.concat([*(ops.reshape(x, (*flat, 1)) for x in columns), ops.reshape(chosen, (*flat, 4))], 2)
    rows, found = _compact(table, confidences, param.keep_top_k)
    # With no detection at all, the layer gives a row of -1 for each image.
    rows = ops.where(found > 0, rows, site.constant(np.resize(blanks, rows.shape)))
    return ops.reshape(rows, (1, 1, *rows.shape)), ops.where(found > 0, found, images)


def _foreground(by_label: Value, param: Message) -> Value:
    background, classes = param.background_label_id, param.num_classes
    if not 0 <= background < classes:
        return by_label
    ranges = (0, background), (background + 1, classes - background - 1)
    return ops.concat([ops.narrow(by_label, 1, start, size) for start, size in ranges if size], 1)


def _for_each_label(boxes: Value, labels: int) -> Value:
    images, sets, count, _ = boxes.shape
    if sets == labels:
        return boxes
    return ops.broadcast(ops.reshape(boxes, (images, count, 4)), (images, labels, count, 4), (0, 2, 3))


def _along(like: Value, numbers: np.ndarray) -> Value:
    """The same numbers for each image."""
    return ops.broadcast(like.graph.constant(numbers), like.shape, [1])


def _decode(offsets: Value, priors: Value, param: Message) -> Value:
    """Each corner is worked out as a plane of its own, which fills vectors."""
    images, sets, count, _ = offsets.shape
    table = ops.reshape(ops.narrow(priors, 0, 0, 1), (2, count, 4))

    def of_priors(row: int, column: int) -> Value:
        numbers = ops.reshape(ops.narrow(ops.narrow(table, 0, row, 1), 2, column, 1), (count,))
        return ops.broadcast(numbers, (images, sets, count, 1), [2])

    moves = ops.split(offsets, 3, [1] * 4)
    if not param.variance_encoded_in_target:
        moves = [move * of_priors(1, column) for column, move in enumerate(moves)]
    corners, code = [of_priors(0, column) for column in range(4)], proto.enum_name(param, "code_type")
    sizes = [corners[2] - corners[0], corners[3] - corners[1]]
    if code == "CENTER_SIZE":
        centres = [(corners[axis] + corners[axis + 2]) / 2 + moves[axis] * sizes[axis] for axis in (0, 1)]
        halves = [ops.exp(moves[axis + 2]) * sizes[axis] / 2 for axis in (0, 1)]
        boxes = [centres[0] - halves[0], centres[1] - halves[1], centres[0] + halves[0], centres[1] + halves[1]]
    else:
        boxes = [corners[n] + (moves[n] if code == "CORNER" else moves[n] * sizes[n % 2]) for n in range(4)]
    return ops.concat([ops.minimum(ops.maximum(each, 0), 1) if param.clip else each for each in boxes], 3)


def _suppress(boxes: Value, scores: Value, top_k: int, capacity: int, param: Message) -> Value:
    """The priors that survive, as (image, label, rank), and then -1."""
    (images, labels, count), sets, nms = scores.shape, boxes.shape[1], param.nms_param
    places = ops.nms(
        ops.reshape(boxes, (images * sets, count, 4)),
        ops.reshape(scores, (images * sets, labels // sets, count)),
        capacity,
        nms.nms_threshold,
        score_threshold=param.confidence_threshold if param.HasField("confidence_threshold") else -math.inf,
        top_k=top_k,
        eta=nms.eta,
    )
    return ops.reshape(places, (images, labels, capacity))


def _compact(table: Value, confidences: Value, keep_top_k: int) -> tuple[Value, Value]:
    """The rows of each image's best survivors, in the table's order and before all others; and how many they are."""
    images, count = confidences.shape
    positions = ops.iota_like(confidences, 1)
    if 0 <= keep_top_k < count:
        # A tie is to go to the earlier one, and `top_k` gives it to the later.
        backwards = ops.gather(confidences, _along(confidences, np.arange(count)[::-1]), 1)
        positions = count - 1 - ops.top_k(backwards, 1, keep_top_k)
        confidences = ops.gather(confidences, positions, 1)
    numbers = ops.reshape(ops.iota_like(positions, 0) * count + positions, (positions.size,))
    is_kept = ops.reshape(confidences > -math.inf, numbers.shape)
    order = ops.gather(numbers, ops.top_k(ops.where(is_kept, -numbers, -math.inf), 0, numbers.size), 0)
    rows = ops.gather(ops.reshape(table, (images * count, 7)), ops.broadcast(order, (order.size, 7), [0]), 0)
    return rows, ops.sum(is_kept)
