"""Everything that needs a GPU: conformance, the example, and speed beside PyTorch. From the repository's root:

python -m benchmarks.gpu --corpus FOLDER
"""

import argparse
import contextlib
import functools
import gc
import json
import statistics
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.gpu_nets import NETS, SOLVER, open_net
from caffec.api import nets
from caffec.backends import backends
from caffec.backends.cpu.cores import usable_cores
from caffec.cli.main import main as caffec
from caffec.diagnostics import Diagnostic
from caffec.ir.net import TEST, TRAIN, NetState
from caffec.ir.options import Options
from caffec.runtime.loading import load_weights
from caffec.runtime.opening import read_net

ROOT = Path(__file__).parents[1]
PARTS = ("conformance", "example", "speed", "jpegs")
# How many times as fast as PyTorch caffec aims to be. On the other nets, 1.
TARGETS = {"LeNet": 3.0, "ResNet-50": 1.2}
# The largest difference from PyTorch's outputs, relative to the largest output. bf16 has three bits fewer than tf32.
TOLERANCES = {"exact": 1e-3, "tf32": 5e-2, "bf16": 4e-1}
LEAST_ACCURACY = 0.85
# The tests spend their time compiling kernels, and each process takes GPU memory of its own.
MOST_WORKERS = 8

Record = dict[str, Any]


def conformance(args: argparse.Namespace) -> Record:
    """The table on the CUDA engines, and the backend's own tests, without those for the pretended GPU."""
    pretended = [f"--deselect=tests/cuda/test_conformance.py::{name}[" for name in ("test_case", "test_rejection")]
    tests = ["tests/conformance/test_cases.py", "tests/cuda", *pretended, "-k", "cuda32 or cuda64 or real_gpu"]
    workers = str(min(usable_cores(), MOST_WORKERS))
    done = subprocess.run([sys.executable, "-m", "pytest", "-q", "--tb=short", "-n", workers, *tests], cwd=ROOT)
    return {"passed": done.returncode == 0}


def example(args: argparse.Namespace) -> Record:
    data, build = "examples/fashion_mnist", "build/fashion_mnist"
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        Path("examples").symlink_to(ROOT / "examples")
        for part in ("train", "test"):
            files = [f"{data}/{part}-{name}-ubyte.gz" for name in ("images-idx3", "labels-idx1")]
            caffec(["convert_mnist_data", *files, f"{build}/{part}_lmdb"])
        flags = ["--gpu", "0", "--precision", args.precisions[-1], "--iterations", str(args.iterations)]
        if caffec(["train", "--solver", f"{data}/solver.prototxt", *flags]):
            return {"passed": False}
        # Scored by the reference engine, so that the GPU does not mark its own work.
        net = nets.open_net(read_net(f"{data}/train_test.prototxt"), NetState(TEST), Options(optimize=False))
        load_weights(net, f"{build}/net_iter_{args.iterations}.caffemodel", complete=True)
        accuracy = statistics.fmean(float(net.forward().blobs["accuracy"]) for _ in range(10))
        net.close()
    return {"passed": accuracy >= LEAST_ACCURACY, "accuracy": round(accuracy, 4)}


def milliseconds(step: Callable[[], object], seconds: float) -> float:
    """The median time of a step that waits for its own result, after tuning and capture."""
    for _ in range(3):
        step()
    times: list[float] = []
    while len(times) < 3 or sum(times) < seconds:
        start = time.perf_counter()
        step()
        times.append(time.perf_counter() - start)
    return round(statistics.median(times) * 1000, 4)


def speed(args: argparse.Namespace, name: str, phase: str, precision: str) -> Record:
    """Each side starts with the batch on the GPU, and ends each step with the loss or the output on the host."""
    from benchmarks.gpu_torch import Rival

    net, feed = open_net(args.corpus / NETS[name], phase, args.batch, Options("cuda", precision=precision))
    rival = Rival(net, feed, precision, args.torch_device)
    net.device.stage(list(feed.values()))
    record: Record = {}
    if phase == TRAIN:
        step = functools.partial(net.step, SOLVER.base_lr, 0, feed)
        record["caffec_ms"] = milliseconds(step, args.seconds)
        record["passed"] = bool(np.isfinite(step().loss))
    else:
        record["caffec_ms"] = milliseconds(lambda: net.forward(feed), args.seconds)
        (ours,), theirs = net.forward(feed).blobs.values(), rival.eager()
        record["difference"] = float(np.abs(ours - theirs).max() / np.abs(theirs).max())
        record["passed"] = record["difference"] <= TOLERANCES[precision]
    record["torch_ms"] = milliseconds(rival.as_run(), args.seconds)
    return with_verdict(record, TARGETS.get(name, 1.0))


def jpegs(args: argparse.Namespace) -> Record:
    """Training from an LMDB of JPEGs, where each side decodes, crops, mirrors and normalises with all the cores."""
    from benchmarks.gpu_torch import Rival, jpeg_batches

    precision = args.precisions[-1]
    with tempfile.TemporaryDirectory() as folder:
        database = Path(folder, "lmdb")
        options = Options("cuda", precision=precision)
        net, feed = open_net(args.corpus / NETS[args.jpeg_net], TRAIN, args.batch, options, database)
        rival = Rival(net, feed, precision, args.torch_device)
        with contextlib.closing(net):
            step = functools.partial(net.step, SOLVER.base_lr, 0)
            record: Record = {"caffec_ms": sustained_milliseconds(step, args.jpeg_steps)}
            record["passed"] = bool(np.isfinite(step().loss))
        batches, their_step = jpeg_batches(database, feed, args.torch_device), rival.as_run()

        def load_and_step() -> None:
            rival.feed(next(batches))
            their_step()

        with contextlib.closing(batches):
            record["torch_ms"] = sustained_milliseconds(load_and_step, args.jpeg_steps)
    return with_verdict(record, 1.0)


def sustained_milliseconds(step: Callable[[], object], steps: int) -> float:
    """A mean, after as many steps again: loaders start with batches in hand, and then give them in bursts."""
    for _ in range(2):
        start = time.perf_counter()
        for _ in range(steps):
            step()
    return round((time.perf_counter() - start) / steps * 1000, 4)


def with_verdict(record: Record, target: float) -> Record:
    ratio = record["torch_ms"] / record["caffec_ms"]
    return record | {"speed_up": round(ratio, 2), "target": target, "target_met": ratio >= target}


def attempt(task: Callable[[], Record]) -> Record:
    """Time on a GPU is scarce, so one failure does not end the run."""
    start = time.perf_counter()
    try:
        record = task()
    except Exception as error:
        traceback.print_exc()
        record = {"passed": False, "error": str(error)}
    gc.collect()
    return record | {"seconds": round(time.perf_counter() - start, 1)}


def parse(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--corpus", type=Path, help="the folder of published nets, which `speed` and `jpegs` need")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--nets", nargs="+", choices=list(NETS), default=list(NETS))
    parser.add_argument("--batch", type=int, default=64)
    parser.add_argument(
        "--precisions",
        nargs="+",
        choices=list(TOLERANCES),
        default=list(TOLERANCES),
        help="each meets its like in PyTorch; `example` and `jpegs` take the last",
    )
    parser.add_argument("--jpeg-net", choices=list(NETS), default="ResNet-50")
    parser.add_argument("--jpeg-steps", type=int, default=100, help="how many steps `jpegs` times")
    parser.add_argument("--seconds", type=float, default=1.0, help="how long to time each figure")
    parser.add_argument("--iterations", type=int, default=1000, help="how long to train the example")
    parser.add_argument("--torch-device", choices=("cuda", "cpu"), default="cuda")
    parser.add_argument("--output", type=Path, help="also write the results here, as JSON")
    args = parser.parse_args(argv)
    needed = [*(args.nets if "speed" in args.parts else ()), *([args.jpeg_net] if "jpegs" in args.parts else ())]
    if absent := [NETS[name] for name in needed if not (args.corpus and (args.corpus / NETS[name]).exists())]:
        parser.error(f"--corpus must name a folder that holds {absent[0]}")
    return args


def main(argv: list[str] | None = None) -> int:
    """Fails if a result is wrong. A missed speed target is only reported."""
    args = parse(argv)
    try:
        device = backends.get("cuda").open(Options("cuda")).describe()
    except Diagnostic as problem:
        print(problem, file=sys.stderr)
        return 1
    tasks = {
        each.__name__: functools.partial(each, args) for each in (conformance, example) if each.__name__ in args.parts
    }
    for name in args.nets if "speed" in args.parts else ():
        for title, phase in (("inference", TEST), ("training", TRAIN)):
            for precision in args.precisions:
                tasks[f"{name} {title} {precision}"] = functools.partial(speed, args, name, phase, precision)
    if "jpegs" in args.parts:
        tasks[f"{args.jpeg_net} from JPEGs {args.precisions[-1]}"] = functools.partial(jpegs, args)

    setting = {"gpu": device["Name"], "batch": args.batch, "torch": args.torch_device}
    results: dict[str, Record] = {}
    for title, task in tasks.items():
        results[title] = attempt(task)
        if args.output:
            args.output.write_text(json.dumps(setting | {"results": results}, indent=2))
    for title, record in {"setting": setting, **results}.items():
        print(f"{title:26}", "  ".join(f"{key}={value}" for key, value in record.items()))
    return 0 if all(record["passed"] for record in results.values()) else 1


if __name__ == "__main__":
    sys.exit(main())
