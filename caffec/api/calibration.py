"""Chooses a net's int8 scales from sample inputs, and the layers that had better stay in floating point."""

import contextlib
import dataclasses
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from caffec.diagnostics import Diagnostic, quoted
from caffec.ir.net import LayerGraph
from caffec.ir.options import InputScale, Options
from caffec.ir.types import Array
from caffec.layers import layer_types
from caffec.runtime.net import Net

Batch = Mapping[str, Array]

# Errors are the L2 norm of the difference from float32, over that of float32. A layer usually has about 1%.
MAX_LAYER_ERROR = 0.05
MAX_NET_ERROR = 0.08
_BATCHES_FOR_LAYERS = 4
_BATCHES_FOR_NET = 32
_BINS = 2048
# The shares of a blob's whole range that are tried. Clipping its tails leaves finer steps for the rest.
_CLIPS = np.linspace(0.3, 1, 36)
# Peaks matter more than their squares say, and other inputs will have higher ones.
_CLIPPING_PENALTY = 16
_REPORTED_LAYERS = 5


@dataclass(frozen=True)
class Calibration:
    scales: tuple[InputScale, ...]
    # Of the net's last products, the worst.
    error: float
    # Each layer's own error, worst first: of those in int8, and of those that stay in float32 because of it.
    quantised: Sequence[tuple[str, float]]
    spared: Sequence[tuple[str, float]]
    candidates: int

    def report(self) -> list[str]:
        def listed(layers: Sequence[tuple[str, float]]) -> str:
            return ", ".join(f"{quoted(name)} {error:.1%}" for name, error in layers)

        count = f"{len(self.quantised)} of {self.candidates} layers run in int8"
        lines = [f"{count}, and the result is {self.error:.1%} from float32's"]
        if self.quantised:
            lines.append(f"Largest errors of single layers: {listed(self.quantised[:_REPORTED_LAYERS])}")
        if self.spared:
            lines.append(f"Left in float32 for accuracy: {listed(self.spared)}")
        if faster := self.candidates - len(self.quantised) - len(self.spared):
            lines.append(f"Left in float32 because 8 bits would be no faster on this CPU: {faster}")
        return lines


def calibrate(exact: Net, open_net: Callable[[Options], Net], batches: Sequence[Batch]) -> Calibration:
    """`open_net` gives the same net with other options. Only layers that were tried in int8 get a scale."""
    layers = exact.graph.layers
    candidates = [i for i, x in enumerate(layers) if layer_types.get(x.type).filter_block and len(x.bottoms) == 1]
    if not candidates:
        raise Diagnostic("nothing-to-quantise", "the net has no convolution or InnerProduct to run in int8")
    whole, heads = range(candidates[-1] + 1), _heads(exact.graph, candidates)
    scales = dict(zip(candidates, _choose_scales(exact, candidates, batches), strict=True))

    def quantised() -> contextlib.closing[Net]:
        return contextlib.closing(
            open_net(dataclasses.replace(exact.options, precision="int8", scales=(*scales.values(),)))
        )

    with quantised() as net:
        errors = _layer_errors(exact, net, candidates, heads, batches[:_BATCHES_FOR_LAYERS])
    ranked = sorted((index for index in candidates if errors[index]), key=lambda index: -errors[index])
    spared = sum(errors[index] > MAX_LAYER_ERROR for index in ranked)
    tops = [layers[index].tops[0] for index in heads]
    expected = [exact.forward(batch, whole, tops).blobs for batch in batches[:_BATCHES_FOR_NET]]
    while True:
        scales = {index: scales[index] for index in sorted(ranked[spared:])}
        with quantised() as net:
            found = [net.forward(batch, whole, tops).blobs for batch in batches[:_BATCHES_FOR_NET]]
        error = max(_error([each[top] for each in found], [each[top] for each in expected]) for top in tops)
        if error <= MAX_NET_ERROR or spared == len(ranked):
            break
        spared += math.ceil((len(ranked) - spared) / 8)
    named = [(layers[index].name, errors[index]) for index in ranked]
    return Calibration((*scales.values(),), error, named[spared:], named[:spared], len(candidates))


def _heads(net: LayerGraph, candidates: Sequence[int]) -> list[int]:
    """The candidates whose results reach no other."""
    heads, upstream = [], set[str]()
    for index, layer in reversed(list(enumerate(net.layers))):
        reaches = not upstream.isdisjoint(layer.tops)
        if index in candidates and not reaches:
            heads.append(index)
        if index in candidates or reaches:
            upstream.update(layer.bottoms)
    return heads


def _bottoms(net: Net, candidates: Sequence[int], batch: Batch) -> list[Array]:
    names = [net.graph.layers[index].bottoms[0] for index in candidates]
    blobs = net.forward(batch, range(candidates[-1]), dict.fromkeys(names)).blobs
    return [blobs[name] for name in names]


def _choose_scales(net: Net, candidates: Sequence[int], batches: Sequence[Batch]) -> list[InputScale]:
    ranges = np.zeros((len(candidates), 2))
    means: dict[int, list[Array]] = {index: [] for index in candidates}
    for batch in batches:
        for ends, index, x in zip(ranges, candidates, _bottoms(net, candidates, batch), strict=True):
            ends[:] = np.minimum(ends[0], x.min(initial=0)), np.maximum(ends[1], x.max(initial=0))
            if not np.isfinite(ends).all():
                advice = "check the samples' mean and scale, and the weights"
                raise net.graph.layers[index].problem("not-finite", "is given NaN or infinity", help=advice)
            if x.size and x.ndim > 1:
                means[index].append(x.mean((0, *range(2, x.ndim)), np.float64))
    ranges[ranges[:, 0] == ranges[:, 1]] = 0, 1
    counts = np.zeros((len(candidates), _BINS + 1))
    for batch in batches:
        for row, (low, high), x in zip(counts, ranges.tolist(), _bottoms(net, candidates, batch), strict=True):
            # Zero is exact at any scale.
            places = (x[x != 0].astype(np.float64) - low) * (_BINS / (high - low)) + 0.5
            row += np.bincount(places.astype(np.intp).clip(0, _BINS), minlength=len(row))
    found = zip(candidates, ranges.tolist(), counts, strict=True)
    return [InputScale(index, *_best_scale(low, high, row), _mean(means[index])) for index, (low, high), row in found]


def _mean(batches: Sequence[Array]) -> tuple[float, ...]:
    """To a few digits, since it is stored as text."""
    return tuple(float(f"{mean:.3g}") for mean in np.mean(batches, 0)) if len(set(map(len, batches))) == 1 else ()


def _best_scale(low: float, high: float, counts: Array) -> tuple[float, int]:
    """The scale and zero point with the least squared error on a histogram."""
    values, best = np.linspace(low, high, len(counts)), (math.inf, 1.0, 0)
    for clip in _CLIPS[::-1]:
        scale = float(np.float32(clip * (high - low) / 255))
        zero_point = round(-low * clip / scale)
        clipped = values - values.clip(-zero_point * scale, (255 - zero_point) * scale)
        error = float(counts @ (_CLIPPING_PENALTY * clipped**2 + scale**2 / 12))
        best = min(best, (error, scale, zero_point), key=lambda each: each[0])
    return best[1:]


def _layer_errors(
    exact: Net, net: Net, candidates: Sequence[int], heads: Sequence[int], batches: Sequence[Batch]
) -> dict[int, float]:
    """Each is given exact inputs, and judged after the normalisation and the activation that follow it."""
    layers, errors = exact.graph.layers, {}
    inputs = [_bottoms(exact, candidates, batch) for batch in batches]
    for place, index in enumerate(candidates):
        stop = index + 1
        while index not in heads and stop not in candidates and _continues(exact, stop):
            stop += 1
        feeds, top = [{layers[index].bottoms[0]: each[place]} for each in inputs], layers[stop - 1].tops[0]
        errors[index] = _error(
            *([each.forward(feed, range(index, stop), [top]).blobs[top] for feed in feeds] for each in (net, exact))
        )
    return errors


def _continues(net: Net, index: int) -> bool:
    layer, before = net.graph.layers[index], net.graph.layers[index - 1]
    keeps_shape = net.info.top_shapes[index] == net.info.bottom_shapes[index]
    return list(layer.bottoms) == list(before.tops) and keeps_shape and index not in net.hosts.layers


def _error(found: Iterable[Array], expected: Sequence[Array]) -> float:
    squares = sum(np.square(a - b, dtype=np.float64).sum() for a, b in zip(found, expected, strict=True))
    if not squares:
        return 0
    with np.errstate(divide="ignore", invalid="ignore"):
        error = np.sqrt(squares / sum(np.square(b, dtype=np.float64).sum() for b in expected))
    return float(np.nan_to_num(error, nan=math.inf, posinf=math.inf))
