"""Trains Caffe's own LeNet on Fashion-MNIST with caffec and with real Caffe, in turn: `python -m benchmarks.lenet`.

Both read the same unchanged files, and LMDBs made by real Caffe. Real Caffe then scores both snapshots.
"""

import argparse
import datetime
import gzip
import os
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks import machine

# Where Caffe's own files expect to be.
_HOME = Path("examples/mnist")
_NET, _SOLVER = str(_HOME / "lenet_train_test.prototxt"), str(_HOME / "lenet_solver.prototxt")


def run(folder: Path, *command: object) -> str:
    environment = {name: value for name, value in os.environ.items() if not name.startswith("GLOG_")}
    done = subprocess.run(list(map(str, command)), cwd=folder, env=environment, capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(f"{command} failed:\n{done.stderr}")
    return done.stderr


def prepare(args: argparse.Namespace, folder: Path) -> None:
    (folder / _HOME).mkdir(parents=True)
    for name in (_NET, _SOLVER):
        shutil.copyfile(args.corpus / "BVLC__caffe/mnist" / Path(name).name, folder / name)
    for stem, part in (("train", "train"), ("t10k", "test")):
        names = [f"{stem}-images-idx3-ubyte", f"{stem}-labels-idx1-ubyte"]
        for name in names:
            (folder / name).write_bytes(gzip.decompress((args.data / f"{name}.gz").read_bytes()))
        run(folder, args.caffe / "bin/convert_mnist_data", *names, _HOME / f"mnist_{part}_lmdb")
    # Real Caffe has no flag to stop early, and its CPU build refuses `solver_mode: GPU`.
    solver = (folder / _SOLVER).read_text().replace("solver_mode: GPU", "solver_mode: CPU")
    solver = solver.replace("max_iter: 10000", f"max_iter: {args.iterations}").replace('/lenet"', '/caffe"')
    (folder / "caffe_solver.prototxt").write_text(solver)


def rate(log: str, iterations: int) -> float:
    """Iterations a second, from the start of solving to its end, with the test passes that fall between."""

    def moment(message: str) -> datetime.datetime:
        return datetime.datetime.strptime(re.findall(rf"(\d\d:\d\d:\d\d\.\d+) .*\] {message}", log)[0], "%H:%M:%S.%f")

    elapsed = (moment("Optimization Done") - moment("Solving ")) % datetime.timedelta(days=1)
    return iterations / elapsed.total_seconds()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--corpus", type=Path, required=True, help="the folder of published models")
    parser.add_argument("--caffe", type=Path, required=True, help="the folder of a real Caffe installation")
    parser.add_argument("--data", type=Path, required=True, help="the folder of Fashion-MNIST's four .gz files")
    parser.add_argument("--iterations", type=int, default=2000)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    args.caffe = args.caffe.resolve()
    caffe, caffec = args.caffe / "bin/caffe", [sys.executable, "-m", "caffec"]
    commands = {
        "lenet": [*caffec, "run", "lenet.plan", "train", "--solver", _SOLVER, "--iterations", args.iterations],
        "caffe": [caffe, "train", "-solver", "caffe_solver.prototxt"],
    }
    rates: dict[str, list[float]] = {prefix: [] for prefix in commands}
    walls: dict[str, list[float]] = {prefix: [] for prefix in commands}
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        prepare(args, folder)
        run(folder, *caffec, "compile", _NET, "--backend", "cpu", "-o", "lenet.plan")
        for _ in range(args.rounds):
            for prefix, command in commands.items():
                start = time.perf_counter()
                rates[prefix].append(rate(run(folder, *command), args.iterations))
                walls[prefix].append(time.perf_counter() - start)
        print(f"{machine.cpu_name()}, medians of {args.rounds} rounds.\n")
        print("| Program | Iterations/s | Whole process, s | Accuracy by `caffe test` |\n|---|---|---|---|")
        for program, prefix in (("caffec", "lenet"), ("Caffe", "caffe")):
            weights = _HOME / f"{prefix}_iter_{args.iterations}.caffemodel"
            log = run(folder, caffe, "test", "-model", _NET, "-weights", weights, "-iterations", 100)
            speed, wall = statistics.median(rates[prefix]), statistics.median(walls[prefix])
            print(f"| {program} | {speed:.1f} | {wall:.1f} | {re.findall(r'] accuracy = (.*)', log)[-1]} |")
    print(f"\nSpeed against Caffe: {statistics.median(rates['lenet']) / statistics.median(rates['caffe']):.2f}")


if __name__ == "__main__":
    main()
