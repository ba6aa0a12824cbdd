"""Scores many snapshots of one net on the same batches, and ranks them."""

import math
import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from caffec.diagnostics import Diagnostic, printable, quoted, suggest, warn
from caffec.layers import layer_types
from caffec.log import logger
from caffec.runtime import progress
from caffec.runtime.loading import load_weights
from caffec.runtime.net import Net
from caffec.runtime.scoring import mean_result

_TOTAL_LOSS = "(loss)"
_DIRECTIONS = {"max:": True, "min:": False}


class Criterion(NamedTuple):
    output: str
    highest_first: bool


def find_snapshots(folder: str) -> list[str]:
    """The caffemodels in a folder, with numbers in their names in order."""
    names = [path.name for path in Path(folder).iterdir() if path.name.endswith((".caffemodel", ".caffemodel.h5"))]
    names = [name for name in names if not name.startswith(".")]
    if not names:
        raise Diagnostic("no-snapshots", f"the folder {quoted(folder)} has no .caffemodel file")
    names.sort(key=lambda name: re.sub("[0-9]+", lambda digits: digits[0].zfill(20), name))
    return [os.path.join(folder, name) for name in names]


def choose_criterion(net: Net, asked: str = "") -> Criterion:
    """By default the last accuracy with the least `top_k`, or else the loss."""
    writers = {top: layer for layer in net.graph.layers for top in layer.tops}
    scalars = {x: layer for x, layer in writers.items() if x in net.graph.outputs and _is_scalar(net, x)}
    if asked:
        name = asked[4:] if asked[:4] in _DIRECTIONS else asked
        if name not in scalars:
            advice = suggest(name, scalars) or f"choose from {', '.join(map(quoted, scalars)) or 'none'}"
            raise Diagnostic("unknown-blob", f"the net has no output {quoted(name)} of one number", help=advice)
        is_loss = layer_types.get(scalars[name].type).loss or any(scalars[name].loss_weights)
        return Criterion(name, _DIRECTIONS.get(asked[:4], not is_loss))
    accuracies = [name for name in reversed(scalars) if "accuracy_param" in layer_types.get(scalars[name].type).blocks]
    if accuracies:
        return Criterion(min(accuracies, key=lambda name: scalars[name].message.accuracy_param.top_k), True)
    if not _has_loss(net):
        raise Diagnostic("usage", "the net has no accuracy or loss to rank by", help="name an output with --rank_by")
    return Criterion(_TOTAL_LOSS, False)


def _is_scalar(net: Net, name: str) -> bool:
    return math.prod(net.info.blob_shapes[name]) == 1


def _has_loss(net: Net) -> bool:
    return any(any(layer.loss_weights) for layer in net.graph.layers)


def score_snapshots(net: Net, paths: Iterable[str], iterations: int) -> dict[str, dict[str, float]]:
    """By file, the mean of each output of one number, and the loss. A file that does not load is reported."""
    scores: dict[str, dict[str, float]] = {}
    names, start = [name for name in net.graph.outputs if _is_scalar(net, name)], progress.capture(net)
    for path in paths:
        try:
            load_weights(net, path, complete=True)
        except Diagnostic as problem:
            warn(problem)
            continue
        progress.resume(net, start)
        if mean := mean_result(net.forward(observe=names) for _ in range(iterations)):
            scores[path] = {name: mean.blobs[name].item() for name in names}
            scores[path] |= {_TOTAL_LOSS: mean.loss} if _has_loss(net) else {}
            logger.info("%s: %s", printable(path), ", ".join(f"{x} = {value:g}" for x, value in scores[path].items()))
    if not scores:
        raise Diagnostic("no-snapshots", "none of the snapshots fits the net")
    return scores


def ranking_table(scores: dict[str, dict[str, float]], criterion: Criterion) -> str:
    """The best first. Of equal ones the earlier wins, and NaN is last."""
    sign = -1 if criterion.highest_first else 1
    values = {path: sign * row[criterion.output] for path, row in scores.items()}
    ranked = sorted(scores, key=lambda path: (math.isnan(values[path]), values[path]))
    others = [name for name in scores[ranked[0]] if name not in (criterion.output, _TOTAL_LOSS)]
    columns = [criterion.output, *others]
    rows = [["rank", *map(printable, columns), "snapshot"]]
    for rank, path in enumerate(ranked, 1):
        rows.append([str(rank), *(f"{scores[path][name]:g}" for name in columns), printable(path)])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join([*map(str.rjust, row[:-1], widths), row[-1]]) for row in rows)
