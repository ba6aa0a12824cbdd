"""caffec beside other programs on the CPU: `python -m benchmarks.cpu TASK --corpus DIR`.

Each program has a process of its own, and they take short turns, so that all meet the machine in the same state.
Outputs are held to real Caffe's if it runs, and otherwise to those of the reference engine in float64.
"""

import argparse
import contextlib
import os
import shutil
import statistics
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks import cpu_files, machine
from benchmarks.cpu_nets import CLASSICS, DEPLOYED, Case
from benchmarks.peer_process import OURS, ProgramError, Turn, run_once, started
from caffec.backends.cpu.native.host import host_target
from caffec.ir.types import Array

_TOLERANCE = 1e-4
# Enough to show that a peer runs the same net.
_PEER_TOLERANCE = 1e-3
# It is far behind, and slow to time.
_CAFFE_ROUNDS = 3


class Task(NamedTuple):
    # The TASK of peer.py.
    mode: str
    nets: list[str]
    # The first is compared with the others.
    programs: list[str]
    rounds: int = 15
    seconds: float = 0.2
    batch: int = 1


_ENGINES = ["caffec", "OpenVINO", "ONNX Runtime", "MNN", "OpenCV"]
_TASKS = {
    "infer": Task("infer", CLASSICS, _ENGINES),
    "deployed": Task("infer", list(DEPLOYED), _ENGINES),
    "int8": Task("int8", CLASSICS[1:], ["caffec int8", "caffec", "OpenVINO", "ONNX Runtime"]),
    "train": Task(
        "train",
        [name for name in CLASSICS if name != "VGG-16"],
        ["caffec", "PyTorch", "PyTorch channels-last"],
        batch=16,
    ),
    "start": Task("infer", ["ResNet-50", "ResNet-152"], ["caffec"], 3),
    "share": Task("infer", ["SqueezeNet-1.1", "ResNet-50"], ["caffec"], 3, 3),
}


@dataclass
class Result:
    outputs: list[Array]
    turns: list[Turn] = field(default_factory=list)

    @property
    def seconds(self) -> float:
        return statistics.median(turn.seconds for turn in self.turns)

    def speed_against(self, other: "Result") -> float:
        return statistics.median(b.seconds / a.seconds for a, b in zip(self.turns, other.turns, strict=False))


def reference_outputs(args: argparse.Namespace, case: Case) -> list[Array]:
    path = case.folder / "reference.npz"
    if not path.exists():
        run_once(args, "reference", "loss" if args.mode == "train" else args.mode, case)
        with cpu_files.writing(path) as partial:
            shutil.copy(args.scratch / "outputs.npz", partial)
    return list(np.load(path).values())


def measure(args: argparse.Namespace, case: Case, problems: list[str]) -> dict[str, Result]:
    """A program that fails has no result."""
    results, running = {}, {}
    with contextlib.ExitStack() as stack:
        for program in args.programs:
            try:
                if program == "caffec int8":
                    # Apart, so that the peak memory is not that of calibrating.
                    run_once(args, "compile", args.mode, case)
                take_turn = stack.enter_context(started(args, program, args.mode, case))
                if args.mode == "train":
                    run_once(args, program, "loss", case)
                results[program] = Result(list(np.load(args.scratch / "outputs.npz").values()))
                running[program] = take_turn
            except ProgramError as error:
                problems.append(str(error))
        for number in range(args.rounds):
            for program, take_turn in running.items():
                if program != "Caffe" or number < _CAFFE_ROUNDS:
                    results[program].turns.append(take_turn(args.seconds))
    return results


def _error(outputs: list[Array], expected: list[Array], mode: str) -> float:
    """That of the worst output, relative to its norm."""
    order = 2 if mode == "int8" else np.inf
    pairs = zip(outputs, expected, strict=True)
    return float(np.max([np.linalg.norm(got - want, order) / np.linalg.norm(want, order) for got, want in pairs]))


def _ratios(args: argparse.Namespace, results: dict[str, Result], errors: dict[str, float]) -> dict[str, float]:
    """How the first program compares, by column."""
    first, *others = args.programs
    ratios: dict[str, float] = {}
    if first not in results:
        return ratios
    if peers := [program for program in others if program in results and program not in OURS]:
        best = min(peers, key=lambda peer: results[first].speed_against(results[peer]))
        ratios["Speed against the best peer"] = results[first].speed_against(results[best])
        if args.mode == "int8":
            ratios["Error against that peer's"] = errors[first] / errors[best]
    if "baseline" in results:
        ratios["Speed against the baseline"] = results[first].speed_against(results["baseline"])
    return ratios


def _cell(result: Result, error: float, mode: str) -> str:
    shown = f"{error:.2%}" if mode == "int8" else f"{error:.0e}"
    milliseconds = np.format_float_positional(1e3 * result.seconds, 3, fractional=False, trim="-")
    return f"{milliseconds} ({result.turns[-1].peak_bytes >> 20}; {shown})"


def compare(args: argparse.Namespace, cases: dict[str, Case]) -> None:
    peak, first = machine.peak_flops(args.threads), args.programs[0]
    print(f"Peak {peak / 1e9:.0f} GFLOP/s in float32. Median ms; in brackets peak MiB, and the error against ", end="")
    print("Caffe." if "Caffe" in args.programs else "the reference.")
    columns: dict[str, list[float]] = {}
    if set(args.programs[1:]) - set(OURS):
        columns["Speed against the best peer"] = []
        if args.mode == "int8":
            columns["Error against that peer's"] = []
    if args.baseline:
        columns["Speed against the baseline"] = []
    if args.mode == "int8":
        blobs = ", ".join(f"{' and '.join(case.outputs)} of {name}" for name, case in cases.items())
        print(f"Errors are relative L2 over held-out inputs, before any Softmax: {blobs}. `caffec` is in float32.")
    header = ["Net", *args.programs, *columns, "Share of peak"]
    print("\n| " + " | ".join(header) + " |\n" + "|---" * len(header) + "|")
    problems: list[str] = []
    for name, case in cases.items():
        results = measure(args, case, problems)
        expected = results["Caffe"].outputs if "Caffe" in results else reference_outputs(args, case)
        errors = {program: _error(result.outputs, expected, args.mode) for program, result in results.items()}
        for program, error in errors.items():
            is_quantised = args.mode == "int8" and program not in ("caffec", "baseline")
            if not is_quantised and not error <= (_TOLERANCE if program in OURS else _PEER_TOLERANCE):
                problems.append(f"{program} is wrong on {name}, by {error:.1e}")
        ratios = _ratios(args, results, errors)
        for column, ratio in ratios.items():
            columns[column].append(ratio)
        cells = [_cell(results[p], errors[p], args.mode) if p in results else "fails" for p in args.programs]
        cells += [f"{ratios[column]:.2f}" if column in ratios else "" for column in columns]
        cells.append(f"{case.flops / results[first].seconds / peak:.0%}" if first in results else "")
        print("| " + " | ".join([name, *cells]) + " |", flush=True)
    for column, figures in columns.items():
        if figures:
            spread = f"from {min(figures):.2f} to {max(figures):.2f}"
            print(f"\n{column}: geometric mean {statistics.geometric_mean(figures):.2f} of {len(figures)}, {spread}.")
    if problems:
        raise SystemExit("\n".join(problems))


def start(args: argparse.Namespace, cases: dict[str, Case]) -> None:
    """A whole process, from files to the first result."""
    print("| Net | Empty code cache, s | Warm cache, s | From a plan, s (MiB) |\n|---|---|---|---|")
    for name, case in cases.items():
        cold: list[float] = []
        warm: list[float] = []
        planned: list[float] = []
        run_once(args, "compile", "infer", case)
        for _ in range(args.rounds):
            with tempfile.TemporaryDirectory() as cache:
                for times, program in ((cold, "caffec"), (warm, "caffec"), (planned, "plan")):
                    began = time.perf_counter()
                    run = run_once(args, program, "infer", case, XDG_CACHE_HOME=cache)
                    times.append(time.perf_counter() - began)
        cells = " | ".join(f"{statistics.median(times):.2f}" for times in (cold, warm, planned))
        print(f"| {name} | {cells} ({run.peak_bytes >> 20}) |", flush=True)


def share(args: argparse.Namespace, cases: dict[str, Case]) -> None:
    """Two copies at once on the same cores. Means, since a median would hide the stalls."""

    def slowest_of(*copies: Callable[[float], Turn]) -> float:
        with ThreadPoolExecutor(len(copies)) as pool:
            return max(turn.mean_seconds for turn in pool.map(lambda take_turn: take_turn(args.seconds), copies))

    print("| Net | Alone, ms | Beside a second copy, ms | Ratio |\n|---|---|---|---|")
    for name, case in cases.items():
        with started(args, "caffec", "infer", case) as first, started(args, "caffec", "infer", case) as second:
            times = [[slowest_of(first), slowest_of(first, second)] for _ in range(args.rounds)]
        alone, shared = np.median(times, axis=0)
        print(f"| {name} | {1e3 * alone:.1f} | {1e3 * shared:.1f} | {shared / alone:.2f} |", flush=True)


def _parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=_TASKS)
    cpu_files.add_arguments(parser)
    parser.add_argument("--caffe", type=cpu_files.absolute, help="the folder of a real Caffe, to run it too")
    parser.add_argument("--baseline", type=cpu_files.absolute, help="another checkout of caffec, to run it too")
    parser.add_argument("--programs", nargs="+", help="some of the task's; the first is compared with the others")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--batch", type=int, help="for `train`; 16 unless given")
    parser.add_argument("--rounds", type=int, help="0 only prepares the files")
    parser.add_argument("--seconds", type=float, help="how long each program is timed in a round")
    args = parser.parse_args()
    task = _TASKS[args.task]
    if unknown := set(args.programs or ()) - set(task.programs):
        parser.error(f"{args.task} has no program {min(unknown)!r}: choose from {task.programs}")
    if args.baseline and not (args.baseline / "caffec/__init__.py").exists():
        parser.error(f"{args.baseline} is not a checkout of caffec")
    if args.caffe and args.task == "int8":
        parser.error("Caffe has no int8")
    if args.seconds is not None and args.seconds <= 0:
        parser.error("--seconds must be positive")
    if args.batch is not None and (args.task != "train" or args.batch < 1):
        parser.error("--batch is for `train`, and must be positive")
    args.batch = args.batch or task.batch
    extras = [program for program, folder in (("baseline", args.baseline), ("Caffe", args.caffe)) if folder]
    args.programs = [*(args.programs or task.programs), *extras]
    args.mode, args.nets, args.seconds = task.mode, args.nets or task.nets, args.seconds or task.seconds
    args.rounds = task.rounds if args.rounds is None else args.rounds
    return args


def main() -> None:
    args = _parse_arguments()
    # For this process, which quantises, and for those that it starts.
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    print(f"{machine.cpu_name()} as {host_target().name}, {args.threads} threads, {args.task}, {args.rounds} rounds.")
    with tempfile.TemporaryDirectory() as scratch:
        args.scratch = Path(scratch)
        cases = {
            name: cpu_files.prepare(args.corpus, args.files or args.scratch, name, args.mode, args.programs, args.batch)
            for name in args.nets
        }
        if args.rounds:
            {"start": start, "share": share}.get(args.task, compare)(args, cases)
        else:
            for case in cases.values():
                reference_outputs(args, case)


if __name__ == "__main__":
    main()
