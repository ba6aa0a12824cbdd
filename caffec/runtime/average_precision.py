"""Mean average precision over a test, from the rows that SSD's DetectionEvaluate gives for each batch."""

import functools
from collections.abc import Callable

import numpy as np

from caffec.ir.net import LayerGraph
from caffec.ir.types import Array, Shape
from caffec.layers.forks.ssd.detection_evaluate import RESULT_WIDTH
from caffec.log import logger


def _eleven_points(precisions: Array, recalls: Array) -> float:
    """VOC 2007's. As in the fork, a recall of 7 in 10 is a float32, and falls just short of 0.7."""
    return sum(float(precisions[recalls >= tenth / 10].max(initial=0)) for tenth in range(11)) / 11


def _integral(precisions: Array, recalls: Array) -> float:
    return float(precisions @ np.diff(recalls, prepend=0))


def _max_integral(precisions: Array, recalls: Array) -> float:
    """VOC 2012's, but that the fork gives a rise in recall the precision from just before it if that is higher."""
    best = np.maximum.accumulate(precisions[::-1])[::-1]
    return _integral(np.concatenate([best[:1], best[:-1]]), recalls)


# Each takes the precision and the recall after each detection, by falling score.
AP_VERSIONS: dict[str, Callable[[Array, Array], float]] = {
    "11point": _eleven_points,
    "MaxIntegral": _max_integral,
    "Integral": _integral,
}


def holds_results(shape: Shape) -> bool:
    return len(shape) == 4 and shape[3] == RESULT_WIDTH


def evaluated_outputs(net: LayerGraph) -> list[str]:
    evaluators = [layer for layer in net.layers if layer.message.HasField("detection_evaluate_param")]
    return [name for name in net.outputs if any(name in layer.tops for layer in evaluators)]


class Detections:
    """The rows of one output."""

    def __init__(self) -> None:
        self._batches = [np.empty((0, RESULT_WIDTH), np.float32)]

    def add(self, blob: Array) -> None:
        self._batches.append(blob.reshape(-1, RESULT_WIDTH).astype(np.float32))

    @functools.cached_property
    def _classes(self) -> dict[int, tuple[int, Array]]:
        """For each label: its number of objects, and whether each detection is true, by falling score."""
        rows = np.concatenate(self._batches)
        counts, found = rows[rows[:, 0] == -1], rows[(rows[:, 0] != -1) & rows[:, 3:].any(1)]
        found = found[np.argsort(-found[:, 2], kind="stable")]
        return {
            int(label): (
                int(counts[counts[:, 1] == label, 2].sum(dtype=np.float64)),
                found[found[:, 1] == label, 3] > 0,
            )
            for label in np.unique(counts[:, 1])
        }

    def mean_precision(self, version: str, show_classes: bool = False) -> float:
        """Call it after the last batch. A class with no objects or no detections counts as 0."""
        total = 0.0
        for label, (objects, is_true) in self._classes.items():
            if not len(is_true):
                logger.warning("Missing true_pos for label: %d", label)
                continue
            hits = np.cumsum(is_true)
            recalls = (hits.astype(np.float32) / np.float32(max(objects, 1))).astype(np.float64)
            precision = AP_VERSIONS[version](hits / np.arange(1, len(hits) + 1), recalls) if objects else 0.0
            if show_classes:
                logger.info("class%d: %g", label, precision)
            total += precision
        return total / max(len(self._classes), 1)
