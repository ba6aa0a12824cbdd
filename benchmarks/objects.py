"""Object files in a C program beside `Model.run`: `python -m benchmarks.objects --corpus DIR`. It needs `cc`.

The two take turns, for a tenth of a second each. MobileNet-SSD is whole, with its DetectionOutput.
"""

import argparse
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

import caffec
from benchmarks import cpu_files, machine, peer
from benchmarks.cpu_nets import NETS
from caffec.cli.main import main as run_caffec

_NETS = ["LeNet", "MobileNet-v1", "MobileNet-SSD", "ShuffleNet-v2", "ResNet-50"]
_TURN_SECONDS = 0.1
# Long enough for the other side's workers to have gone to sleep.
_PAUSE_SECONDS = 0.005


def _median_seconds(run: Callable[[], object]) -> float:
    times, end = [], time.perf_counter() + _TURN_SECONDS
    while (start := time.perf_counter()) < end:
        run()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def _first_result_seconds(command: list[str], folder: Path) -> float:
    start = time.perf_counter()
    with subprocess.Popen(command, cwd=folder, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE) as program:
        assert program.stdout
        program.stdout.readline()
        return time.perf_counter() - start


def measure(args: argparse.Namespace, name: str, scratch: Path) -> str:
    case = cpu_files.prepare(args.corpus, args.files or scratch, name).folder
    net, weights = args.corpus / NETS[name] if name.endswith("SSD") else case / peer.NET, case / peer.WEIGHTS
    feed = dict(np.load(case / "inputs.npz"))
    (image,) = feed.values()
    image.tofile(scratch / "input.bin")
    precision = {"precision": "int8", "calibrate": feed} if args.int8 else {}
    caffec.compile(net, weights=weights, phase="TEST", **precision).save(scratch / "net.plan")
    words = ["export", scratch / "net.plan", "-o", scratch / "net.o", *args.export_flags, "--minloglevel=2"]
    if run_caffec(list(map(str, words))):
        raise SystemExit(f"could not export {name}")
    source = Path(__file__).with_suffix(".c")
    subprocess.run(["cc", "-O2", "-I.", source, "net.o", "-o", "program", "-lpthread", "-lm"], cwd=scratch, check=True)

    command, model = (
        ["./program", str(args.threads), str(_TURN_SECONDS)],
        caffec.load(scratch / "net.plan", threads=args.threads),
    )
    first = statistics.median(_first_result_seconds(command, scratch) for _ in range(args.rounds))
    (expected,) = model.run(feed).values()
    error = np.abs(np.fromfile(scratch / "output.bin", np.float32) - expected.ravel()).max()
    turns = []
    with subprocess.Popen(command, cwd=scratch, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0) as program:
        assert program.stdin and program.stdout
        program.stdout.readline()
        for _ in range(args.rounds):
            time.sleep(_PAUSE_SECONDS)
            program.stdin.write(b"\n")
            in_c = float(program.stdout.readline())
            time.sleep(_PAUSE_SECONDS)
            turns.append((in_c, _median_seconds(lambda: model.run(feed))))
    in_c, in_python = np.median(turns, axis=0)
    ratio = statistics.median(a / b for a, b in turns)
    sizes = f"{(scratch / 'net.o').stat().st_size / 1e6:.2f} | {weights.stat().st_size / 1e6:.2f}"
    times = f"{1e3 * in_c:.3g} | {1e3 * in_python:.3g} | {ratio:.2f} | {1e3 * first:.0f}"
    return f"| {name} | {times} | {sizes} | {error:.0e} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    cpu_files.add_arguments(parser)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=20)
    parser.add_argument("--int8", action="store_true", help="calibrated on the one input")
    parser.add_argument("export_flags", nargs="*", help="after --, more flags for `caffec export`")
    args = parser.parse_args()
    print(f"{machine.cpu_name()}, {args.threads} threads, {args.rounds} rounds.\n")
    columns = (
        "Net | In C, ms | `Model.run`, ms | Ratio | First result, ms | Object, MB | Weights, MB | Largest difference"
    )
    print(f"| {columns} |\n" + "|---" * (columns.count("|") + 1) + "|")
    with tempfile.TemporaryDirectory() as scratch:
        for name in args.nets or _NETS:
            print(measure(args, name, Path(scratch)), flush=True)


if __name__ == "__main__":
    main()
