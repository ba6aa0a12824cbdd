"""Shows training runs: as a plot with panels for losses, other outputs and the learning rate, or as CSV."""

import io
import math
import warnings
from collections.abc import Sequence
from typing import Any

from caffec.diagnostics import printable
from caffec.export.extras import require
from caffec.export.logs import LEARNING_RATE, Run, Series
from caffec.export.spreadsheet import csv_writer, path_cell

# Names are drawn as they are, and an SVG keeps them as text.
_STYLE = {"text.parse_math": False, "text.usetex": False, "svg.fonttype": "none", "svg.hashsalt": "caffec"}
_DASHES = ("-", "--", ":", "-.")
_PANELS = _LOSS, _OUTPUT, _RATE = "loss", "output", "learning rate"
# Losses or rates that span more than this ratio get a logarithmic axis.
_LINEAR_RANGE = 30
_MAX_MARKERS = 40


def tabulate_runs(runs: Sequence[Run]) -> bytes:
    """The content of a CSV file, with a row for each logged iteration of each run and a column for each curve."""
    columns = sorted({series for run in runs for series in run.curves})
    text = io.StringIO()
    writer = csv_writer(text)
    writer.writerow(["log", "run", "iteration", *map(_label, columns)])
    for number, run in enumerate(runs, 1):
        for iteration in sorted({iteration for points in run.curves.values() for iteration in points}):
            values = (run.curves.get(series, {}).get(iteration, "") for series in columns)
            writer.writerow([path_cell(run.title), number, iteration, *values])
    return text.getvalue().encode(errors="surrogateescape")


def _label(series: Series) -> str:
    return series.name if series == LEARNING_RATE else f"{series.source} {series.name}"


def _panel_of(series: Series) -> str:
    return _RATE if series == LEARNING_RATE else _LOSS if series.is_loss else _OUTPUT


def plot_runs(runs: Sequence[Run], format: str) -> bytes:
    """The content of a "png" or "svg" file."""
    matplotlib = require("matplotlib", "plot")
    kinds = sorted({_panel_of(series) for run in runs for series in run.curves}, key=_PANELS.index)
    content = io.BytesIO()
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from")
        figure = require("matplotlib.figure", "plot").Figure((9, 1 + 3 * len(kinds)), dpi=120, layout="constrained")
        panels = figure.subplots(len(kinds), sharex=True, squeeze=False)[:, 0]
        for panel, kind in zip(panels, kinds, strict=True):
            _fill(panel, runs, kind)
        panels[-1].set_xlabel("iteration")
        if len(runs) == 1:
            panels[0].set_title(printable(runs[0].title))
        figure.savefig(content, format=format, metadata={"Date": None} if format == "svg" else None)
    return content.getvalue()


def _fill(panel: Any, runs: Sequence[Run], kind: str) -> None:
    shown = sorted({series for run in runs for series in run.curves if _panel_of(series) == kind}, key=_test_first)
    lines, labels = [], []
    values: list[float] = []
    for number, run in enumerate(runs):
        for place, series in enumerate(shown):
            if series not in run.curves:
                continue
            iterations, points = zip(*sorted(run.curves[series].items()), strict=True)
            # One run has a colour for each series; several have one each.
            colour, dashes = (place, "-") if len(runs) == 1 else (number, _DASHES[place % len(_DASHES)])
            marker = "o" if len(points) <= (_MAX_MARKERS if series.source.startswith("test") else 1) else ""
            weight = {"linewidth": 1, "alpha": 0.6} if series.source == "train" else {"linewidth": 1.8, "zorder": 3}
            lines += panel.plot(iterations, points, color=f"C{colour}", ls=dashes, marker=marker, ms=3.5, **weight)
            labels.append(printable(f"{run.title}: " * (len(runs) > 1) + _label(series)))
            values += filter(math.isfinite, points)
    if kind != _OUTPUT and values and min(values) > 0 and max(values) > _LINEAR_RANGE * min(values):
        panel.set_yscale("log")
        panel.yaxis.set_major_formatter("{x:g}")
        panel.yaxis.set_minor_formatter("")
    accuracies = all("acc" in series.name.lower() or "top" in series.name.lower() for series in shown)
    panel.set_ylabel("accuracy" if kind == _OUTPUT and accuracies else kind)
    panel.grid(alpha=0.3)
    panel.spines[["top", "right"]].set_visible(False)
    # Labels given apart from their lines are kept even if they start with an underscore.
    panel.legend(lines, labels, loc="lower right" if kind == _OUTPUT else "upper right", fontsize="small")


def _test_first(series: Series) -> tuple[bool, Series]:
    return series.source == "train", series
