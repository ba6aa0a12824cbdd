"""Which priors of an image MultiBoxLoss learns from: those matched to objects, and those that mining adds."""

import numpy as np

from caffec.ir.types import Array
from caffec.layers.forks.ssd.boxes import areas, overlaps

# In place of an object's number.
UNMATCHED, IGNORED = -1, -2
_MIN_OVERLAP = 1e-6
_MIN_NMS_AREA = 1e-5


def match(objects: Array, boxes: Array, ignored: Array, threshold: float | None) -> tuple[Array, Array]:
    """For each box: its object, and its largest overlap with any.

    Every object gets the best box that is left for it. With a `threshold`, so does each other box that overlaps it
    that much. An object of no area overlaps nothing, and so is never matched.
    """
    matches = np.where(ignored, IGNORED, UNMATCHED)
    if not (len(objects) and len(boxes)):
        return matches, np.zeros(len(boxes), np.float32)
    table = overlaps(objects.astype(np.float32), boxes.astype(np.float32))
    table[~(table > _MIN_OVERLAP) | ignored] = 0
    best = table.max(0)
    if threshold is not None:
        close = np.flatnonzero((best >= threshold) & (best > 0))
        matches[close] = table[:, close].argmax(0)
    _match_bipartite(table, matches)
    return matches, best


def _match_bipartite(table: Array, matches: Array) -> None:
    """Take pairs by falling overlap, and of equal ones the first box and then the first object. It spoils `table`."""
    choices = table.argmax(1)
    offers = table[np.arange(len(table)), choices]
    while (highest := offers.max()) > 0:
        tied = np.flatnonzero(offers == highest)
        winner = tied[choices[tied].argmin()]
        box = choices[winner]
        matches[box], table[:, box], offers[winner] = winner, 0, 0
        for loser in np.flatnonzero((choices == box) & (offers > 0)):
            choices[loser] = table[loser].argmax()
            offers[loser] = table[loser, choices[loser]]


def hardest(losses: Array, count: int) -> Array:
    """The places of the largest losses, largest first, and the earliest of equal ones."""
    places = np.arange(len(losses))
    if 0 < count < len(losses):
        # Written so that a NaN stays in, and the loss shows that the net has diverged.
        places = np.flatnonzero(~(losses < np.partition(losses, -count)[-count]))
    return places[np.argsort(-np.nan_to_num(losses[places], nan=np.inf), kind="stable")[:count]]


def suppress(boxes: Array, threshold: float, count: int) -> Array:
    """The places of the first `count` boxes that overlap no earlier survivor by more than the threshold."""
    boxes = boxes.astype(np.float32)
    remaining = np.flatnonzero(~(areas(boxes) < _MIN_NMS_AREA))
    kept: list[int] = []
    while len(remaining) and len(kept) < count:
        kept.append(remaining[0])
        remaining = remaining[1:][~(overlaps(boxes[remaining[:1]], boxes[remaining[1:]])[0] > threshold)]
    return np.array(kept, np.intp)
