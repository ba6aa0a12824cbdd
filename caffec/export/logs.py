"""Reads the curves of training runs from the logs of caffec or Caffe."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path, PureWindowsPath
from typing import NamedTuple

from caffec.diagnostics import Diagnostic, quoted, unreadable_file

_NUMBER = r"(?P<value>[-+]?(?:\d+\.?\d*(?:e[-+]?\d+)?|nan|inf))"
_LOSS = re.compile(rf"Iteration (?P<iteration>\d+)(?: \([^)]*\))?, loss = {_NUMBER}")
_RATE = re.compile(rf"Iteration (?P<iteration>\d+), lr = {_NUMBER}")
_TESTING = re.compile(r"Iteration (?P<iteration>\d+), Testing net(?: \(#(?P<net>\d+)\))?")
_OUTPUT = re.compile(rf"(?P<phase>Train|Test) net output #\d+: (?P<name>.*) = {_NUMBER}(?P<weight> \(\* .* loss\))?$")
# Before outputs had names.
_SCORE = re.compile(rf"(?P<phase>Test) (?P<name>score #\d+): {_NUMBER}(?P<weight>)$")
_SNAPSHOT = re.compile(r"Snapshotting solver state to (?:binary proto file |HDF5 file )?(?P<path>.*)")
_RESUMING = re.compile(r"(?:Resuming|Restoring previous solver status) from (?P<path>.*)")


class Series(NamedTuple):
    # "solver", "train", "test", or "test #1" and so on for further test nets.
    source: str
    name: str
    is_loss: bool


TRAINING_LOSS = Series("train", "loss", True)
LEARNING_RATE = Series("solver", "learning rate", False)


@dataclass(eq=False)
class Run:
    title: str
    # Each series' values, by iteration.
    curves: dict[Series, dict[int, float]] = field(default_factory=lambda: defaultdict(dict))
    # The file names of the solver states that it wrote, and of the one that it started from.
    snapshots: set[str] = field(default_factory=set)
    resumed_from: str | None = None

    @property
    def start(self) -> int:
        return min(min(points) for points in self.curves.values())

    def extend(self, sequel: "Run") -> None:
        """What this run did after the point of resumption was lost with it."""
        start = sequel.start
        for series in dict.fromkeys([*self.curves, *sequel.curves]):
            kept = {iteration: value for iteration, value in self.curves[series].items() if iteration < start}
            self.curves[series] = kept | sequel.curves.get(series, {})
        self.curves = defaultdict(dict, {series: points for series, points in self.curves.items() if points})
        self.snapshots |= sequel.snapshots


def read_runs(paths: Sequence[str]) -> list[Run]:
    """A process that resumed a snapshot is joined to the run that wrote it."""
    names = [Path(path).name for path in paths]
    titles = names if len(set(names)) == len(names) else paths
    parts = [part for path, title in zip(paths, titles, strict=True) for part in _read_log(path, title)]
    runs: list[Run] = []
    for part in sorted(parts, key=lambda part: part.start):
        writers = [run for run in runs if part.resumed_from in run.snapshots]
        # Runs often share a snapshot prefix. The nearest log before this one is then meant.
        earlier = [run for run in writers if parts.index(run) < parts.index(part)]
        if writers:
            max(earlier or writers, key=parts.index).extend(part)
        else:
            runs.append(part)
    return sorted(runs, key=parts.index)


def _read_log(path: str, title: str) -> list[Run]:
    try:
        with open(path, encoding="utf-8", errors="replace") as file:
            parts = _parse(file, title)
    except (OSError, ValueError) as error:
        raise unreadable_file(path, error) from None
    if not parts:
        advice = "training logs to stderr, so save it with `2> train.log`, as UTF-8, and set the solver's display"
        raise Diagnostic("no-curves", f"{quoted(path)} has no line with a loss or a test output", help=advice)
    return parts


def _parse(lines: Iterable[str], title: str) -> list[Run]:
    """One run for each process that wrote to the log."""
    runs, iteration, test_net = [Run(title)], 0, 0
    # An output with many elements is logged as many lines of one name. It is no curve.
    seen: set[Series] = set()
    vectors: set[Series] = set()
    for line in map(str.rstrip, lines):
        if match := _RESUMING.search(line):
            runs.append(Run(title, resumed_from=PureWindowsPath(match["path"]).name))
        elif match := _SNAPSHOT.search(line):
            runs[-1].snapshots.add(PureWindowsPath(match["path"]).name)
        elif match := _LOSS.search(line) or _TESTING.search(line):
            if int(match["iteration"]) < iteration and runs[-1].curves:
                runs.append(Run(title))
            iteration, seen = int(match["iteration"]), set()
            if match.re is _LOSS:
                runs[-1].curves[TRAINING_LOSS][iteration] = float(match["value"])
            else:
                test_net = int(match["net"] or 0)
        elif match := _RATE.search(line):
            runs[-1].curves[LEARNING_RATE][int(match["iteration"])] = float(match["value"])
        elif match := _OUTPUT.search(line) or _SCORE.search(line):
            source = "train" if match["phase"] == "Train" else f"test #{test_net}" if test_net else "test"
            series = Series(source, match["name"], bool(match["weight"]))
            (vectors if series in seen else seen).add(series)
            # The training losses are already there, as their sum.
            if not (source == "train" and series.is_loss):
                runs[-1].curves[series][iteration] = float(match["value"])
    for run in runs:
        for series in vectors - {TRAINING_LOSS}:
            run.curves.pop(series, None)
    return [run for run in runs if run.curves]
