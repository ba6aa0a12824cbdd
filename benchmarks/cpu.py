"""caffec beside other programs on the CPU: `python -m benchmarks.cpu infer|train|start|share --corpus DIR --caffe DIR`.

Each program runs in a process of its own, in turn, over several rounds. Outputs are held to real Caffe's.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np

import caffec
from benchmarks import machine
from benchmarks.cpu_nets import NETS, Case, write_case

_ROOT = Path(__file__).resolve().parents[1]
_TOLERANCE = 1e-4
# Enough to show that a peer runs the same net.
_PEER_TOLERANCE = 1e-3
_PEERS = {"infer": ["OpenVINO", "ONNX Runtime", "OpenCV"], "train": ["PyTorch", "PyTorch channels-last"]}
_DEFAULT_NETS = {
    "infer": ["AlexNet", "GoogLeNet", "ResNet-50", "VGG-16", "SqueezeNet-1.1", "MobileNet-v1"],
    "train": ["AlexNet", "GoogLeNet", "ResNet-50", "SqueezeNet-1.1", "MobileNet-v1"],
    "start": ["ResNet-50", "ResNet-152"],
    "share": ["SqueezeNet-1.1", "ResNet-50"],
}


class Run(NamedTuple):
    seconds: float
    mean_seconds: float
    peak_bytes: int


def run_peer(args: argparse.Namespace, program: str, task: str, case: Case, seconds: float, **variables: str) -> Run:
    python = [str(args.caffe / "bin/python"), "-I"] if program == "Caffe" else [sys.executable, "-P"]
    threads = str(args.threads)
    environment = {"OPENBLAS_NUM_THREADS": threads, "GLOG_minloglevel": "2", **variables}
    environment["PYTHONPATH"] = os.pathsep.join(filter(None, [str(_ROOT), os.environ.get("PYTHONPATH")]))
    command = [*python, str(_ROOT / "benchmarks/peer.py"), program, task, threads, str(seconds)]
    done = subprocess.run(command, cwd=case.folder, env=os.environ | environment, capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(f"{program} failed:\n{done.stderr}")
    return Run(**json.loads(done.stdout.splitlines()[-1]))


def measure(args: argparse.Namespace, programs: list[str], case: Case) -> tuple[dict[str, list[Run]], float]:
    """Each program's runs, and caffec's error against Caffe, which is the last program."""
    runs: dict[str, list[Run]] = {program: [] for program in programs}
    outputs = {}
    for program in programs:
        runs[program].append(run_peer(args, program, args.task, case, args.seconds))
        if args.task == "train":
            run_peer(args, program, "loss", case, 0)
        outputs[program] = np.load(case.folder / "output.npy").ravel()
    expected = outputs[programs[-1]]
    errors = {program: np.abs(got - expected).max() / np.abs(expected).max() for program, got in outputs.items()}
    if not errors["caffec"] <= _TOLERANCE or not all(error <= _PEER_TOLERANCE for error in errors.values()):
        raise SystemExit(f"outputs on {case.folder.name} differ from Caffe's: {errors}")
    for _ in range(args.rounds - 1):
        # Caffe is far behind and slow to time, so it runs only once.
        for program in programs[:-1]:
            runs[program].append(run_peer(args, program, args.task, case, args.seconds))
    return runs, float(errors["caffec"])


def compare(args: argparse.Namespace, cases: dict[str, Case]) -> None:
    peers, peak = _PEERS[args.task], machine.peak_flops(args.threads)
    programs = ["caffec", *peers, "Caffe"]
    print(f"Peak {peak / 1e9:.0f} GFLOP/s. Median ms, and peak MiB in brackets.\n")
    header = ["Net", *programs, "Speed against the best peer", "Share of peak", "Error against Caffe"]
    print("| " + " | ".join(header) + " |\n" + "|---" * len(header) + "|")
    ratios = []
    for name, case in cases.items():
        runs, error = measure(args, programs, case)
        times = {program: statistics.median(run.seconds for run in each) for program, each in runs.items()}
        ratios.append(min(times[peer] for peer in peers) / times["caffec"])
        cells = [f"{1e3 * times[p]:.1f} ({max(run.peak_bytes for run in runs[p]) >> 20})" for p in programs]
        figures = [f"{ratios[-1]:.2f}", f"{case.flops / times['caffec'] / peak:.0%}", f"{error:.0e}"]
        print("| " + " | ".join([name, *cells, *figures]) + " |", flush=True)
    print(f"\nGeometric mean of the speed against the best peer: {statistics.geometric_mean(ratios):.2f}")


def start(args: argparse.Namespace, cases: dict[str, Case]) -> None:
    """A whole process, from files to the first result."""
    print("| Net | Empty code cache, s | Warm cache, s | From a plan, s (MiB) |\n|---|---|---|---|")
    for name, case in cases.items():
        cold: list[float] = []
        warm: list[float] = []
        planned: list[float] = []
        caffec.compile(case.folder / "net.prototxt", weights=case.folder / "weights.caffemodel", phase="TEST").save(
            case.folder / "net.plan"
        )
        for _ in range(args.rounds):
            with tempfile.TemporaryDirectory() as cache:
                for times, program in ((cold, "caffec"), (warm, "caffec"), (planned, "plan")):
                    began = time.perf_counter()
                    run = run_peer(args, program, "infer", case, 0, XDG_CACHE_HOME=cache)
                    times.append(time.perf_counter() - began)
        cells = " | ".join(f"{statistics.median(times):.2f}" for times in (cold, warm, planned))
        print(f"| {name} | {cells} ({run.peak_bytes >> 20}) |", flush=True)


def share(args: argparse.Namespace, cases: dict[str, Case]) -> None:
    """Two copies at once on the same cores. Means, since a median would hide the stalls."""
    print("| Net | Alone, ms | Beside a second copy, ms | Ratio |\n|---|---|---|---|")
    for name, case in cases.items():

        def slowest_of(copies: int, case: Case = case) -> float:
            with ThreadPoolExecutor(copies) as pool:
                runs = pool.map(lambda _: run_peer(args, "caffec", "infer", case, 3 * args.seconds), range(copies))
                return max(run.mean_seconds for run in runs)

        alone, shared = np.median([[slowest_of(1), slowest_of(2)] for _ in range(args.rounds)], axis=0)
        print(f"| {name} | {1e3 * alone:.1f} | {1e3 * shared:.1f} | {shared / alone:.2f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=_DEFAULT_NETS)
    parser.add_argument("--corpus", type=Path, required=True, help="the folder of published models")
    parser.add_argument("--caffe", type=Path, required=True, help="the folder of a real Caffe installation")
    parser.add_argument("--nets", nargs="+", choices=NETS)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=1, help="how long each program is timed in a round")
    args = parser.parse_args()
    args.caffe = args.caffe.resolve()
    training = args.task == "train"
    print(f"{machine.cpu_name()}, {args.threads} threads, float32, {args.rounds} rounds.")
    with tempfile.TemporaryDirectory() as folder:
        cases = {
            name: write_case(
                args.corpus / NETS[name], Path(folder, name), training, 16 if training else 1, args.task == "infer"
            )
            for name in args.nets or _DEFAULT_NETS[args.task]
        }
        {"start": start, "share": share}.get(args.task, compare)(args, cases)


if __name__ == "__main__":
    main()
