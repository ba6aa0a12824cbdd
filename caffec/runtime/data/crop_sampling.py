"""SSD's `batch_sampler`s: random crops of an image that stand in a given relation to its objects."""

import math
from typing import NamedTuple

import numpy as np

from caffec.ir.net import Layer
from caffec.ir.types import Array
from caffec.layers.forks.ssd.boxes import areas, intersections, share
from caffec.layers.forks.ssd.prior_box import is_faceboxes
from caffec.runtime.data.draws import Purpose, fractions
from caffec.runtime.data.stream import warn_ignored_at

_PATH = ("annotated_data_param", "batch_sampler")
_MEASURES = ("jaccard_overlap", "sample_coverage", "object_coverage")
_MAX_TRIALS = 100_000


class _Sampler(NamedTuple):
    # Its part of all the samplers' trials.
    trials: slice
    max_samples: int | None
    # A crop passes if this measure, with some object, lies within the bounds. With none, every crop passes.
    measure: str | None
    bounds: tuple[float, float]


class CropSampling:
    """The trials of all samplers are drawn and measured together."""

    def __init__(self, layer: Layer) -> None:
        self._layer = layer
        self._squares = is_faceboxes(layer)
        self._samplers: list[_Sampler] = []
        # For each trial: the lowest and highest scale, then the same of the aspect ratio.
        ranges: list[tuple[float, ...]] = []
        for index, param in enumerate(layer.message.annotated_data_param.batch_sampler):
            if not param.use_original_image:
                continue
            layer.check_limit(len(ranges) + param.max_trials, _MAX_TRIALS, "makes {} trials of a crop", *_PATH, index)
            trials = slice(len(ranges), len(ranges) + param.max_trials)
            ranges += [self._ranges(index)] * param.max_trials
            max_samples = param.max_sample if param.HasField("max_sample") else None
            self._samplers.append(_Sampler(trials, max_samples, *self._constraint(index)))
        self._limits = np.array(ranges).reshape(-1, 4).T
        # So it is with the empty `batch_sampler {}` of most test nets.
        self._is_whole = not self._squares and (self._limits[0] == 1).all()

    def _ranges(self, index: int) -> tuple[float, ...]:
        param = self._layer.message.annotated_data_param.batch_sampler[index].sampler
        if not 0 < param.min_scale <= param.max_scale <= 1:
            raise self._layer.problem("bad-value", "needs 0 < min_scale <= max_scale <= 1", *_PATH, index, "sampler")
        if not 0 < param.min_aspect_ratio <= param.max_aspect_ratio < math.inf:
            text = "needs 0 < min_aspect_ratio <= max_aspect_ratio"
            raise self._layer.problem("bad-value", text, *_PATH, index, "sampler")
        return param.min_scale, param.max_scale, param.min_aspect_ratio, param.max_aspect_ratio

    def _constraint(self, index: int) -> tuple[str | None, tuple[float, float]]:
        """In the fork, a crop that meets the first measure that is given passes, whatever the others say."""
        param = self._layer.message.annotated_data_param.batch_sampler[index].sample_constraint
        given = {field.name: value for field, value in param.ListFields()}
        measure = next((each for each in _MEASURES if f"min_{each}" in given or f"max_{each}" in given), None)
        bounds = given.pop(f"min_{measure}", -math.inf), given.pop(f"max_{measure}", math.inf)
        for field in given:
            warn_ignored_at(self._layer, *_PATH, index, "sample_constraint", field, help=f"only the {measure} counts")
        return measure, bounds

    def choose(self, objects: Array, height: int, width: int, number: int, seed: int) -> Array | None:
        """One of the crops that pass, in fractions of an image of this size. None is the whole image."""
        if self._is_whole:
            return None
        draws = fractions(seed, Purpose.SAMPLING, self._limits.size + 1, number)
        crops = self._crops(draws[1:].reshape(4, -1), height, width)
        shared, crop_areas, object_areas = intersections(objects, crops), areas(crops), areas(objects)[:, None]
        wholes = dict(zip(_MEASURES, (crop_areas + object_areas - shared, crop_areas, object_areas), strict=True))
        measured = {name: share(shared, wholes[name]) for name in {each.measure for each in self._samplers} if name}
        passed: list[int] = []
        for trials, max_samples, measure, (low, high) in self._samplers:
            places = np.arange(trials.start, trials.stop)
            if measure:
                values = measured[measure][:, trials]
                places = places[((values >= low) & (values <= high)).any(0)]
            passed += places[:max_samples].tolist()
        return crops[passed[int(draws[0] * len(passed))]] if passed else None

    def _crops(self, draws: Array, height: int, width: int) -> Array:
        scales, ratios = self._limits[::2] + draws[:2] * (self._limits[1::2] - self._limits[::2])
        if self._squares:
            sides = scales * min(height, width) / np.array([[width], [height]])
        else:
            stretches = np.sqrt(ratios).clip(scales, 1 / scales)
            sides = np.array([scales * stretches, scales / stretches])
        # Rounding can make a side a hair longer than the image's.
        sides = np.minimum(sides, 1)
        corners = draws[2:] * (1 - sides)
        return np.concatenate([corners, np.minimum(corners + sides, 1)]).T.astype(np.float32)
