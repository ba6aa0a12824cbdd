"""pycaffe's speed: against real Caffe on an image pyramid, and against `Model.run` on ResNet-50.

    python benchmarks/pycaffe.py --caffe CAFFE_FOLDER --corpus CORPUS_FOLDER [--rounds 5] [--profile]

Every measurement is a process of its own, and the contenders take turns.
"""

import argparse
import os
import random
import statistics
import subprocess
import sys
import time
from pathlib import Path

_DET1 = "kpzhang93__MTCNN_face_detection_alignment/det1"
_RESNET = "KaimingHe__deep-residual-networks/ResNet-50-deploy.prototxt"
_SIZES = 60

_PYRAMID = """
import sys
import numpy as np
import caffe

net = caffe.Net(sys.argv[1] + ".prototxt", caffe.TEST, weights=sys.argv[1] + ".caffemodel")
picture = np.random.RandomState(0).rand(1, 3, 480, 640).astype(np.float32)
total = 0.0
for size in sys.argv[2:]:
    height, width = map(int, size.split("x"))
    net.blobs["data"].reshape(1, 3, height, width)
    net.blobs["data"].data[...] = picture[:, :, :height, :width]
    total += net.forward()["prob1"][0, 1].mean()
print(total)
"""

_RESNET_PASSES = """
import statistics, sys, time
import numpy as np

x = np.random.RandomState(0).rand(1, 3, 224, 224).astype(np.float32)
if sys.argv[2] == "pycaffe":
    import caffe
    net = caffe.Net(sys.argv[1], caffe.TEST)
    run = lambda: net.forward(data=x)
else:
    import caffec
    model = caffec.load(sys.argv[1])
    run = lambda: model.run({"data": x})
seconds = []
for _ in range(13):
    start = time.perf_counter()
    run()
    seconds.append(time.perf_counter() - start)
print(statistics.median(seconds[3:]))
"""

_PROFILED = """
import cProfile, pstats
with cProfile.Profile() as profile:
    exec({script!r})
pstats.Stats(profile).sort_stats("cumulative").print_stats("caffe|frozen importlib._bootstrap>.*find_and_load", 45)
"""


def run_script(python: str | Path, script: str, *arguments: str | Path) -> tuple[float, str]:
    """The seconds that the process took, and what it printed. `-I` keeps each Python to its own `caffe`."""
    environment = {**os.environ, "GLOG_minloglevel": "2"}
    start = time.perf_counter()
    done = subprocess.run([python, "-I", "-c", script, *arguments], env=environment, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    return time.perf_counter() - start, done.stdout


def fresh_sizes(draw: random.Random, seen: set[str]) -> list[str]:
    """As in a pyramid, every scale from the net's window up to a VGA picture is equally likely."""
    sizes: list[str] = []
    while len(sizes) < _SIZES:
        height = round(12 * 40 ** draw.random())
        size = f"{height}x{draw.randint(height, height * 4 // 3)}"
        if size not in seen:
            seen.add(size)
            sizes.append(size)
    return sizes


def report(title: str, seconds: dict[str, list[float]]) -> None:
    print(title)
    for name, times in seconds.items():
        print(f"  {name:10} {statistics.median(times):.4f} s  ({min(times):.4f} to {max(times):.4f})")
    ours, other = map(statistics.median, seconds.values())
    print(f"  ratio      {ours / other:.2f}")


def pyramid(real_python: Path, corpus: Path, rounds: int, profile: bool) -> None:
    pythons = {"caffec": Path(sys.executable), "Caffe": real_python}
    seconds: dict[str, list[float]] = {name: [] for name in pythons}
    draw, seen = random.Random(0), set[str]()
    # The first round fills the code cache, and is not counted.
    for _ in range(rounds + 1):
        sizes, totals = fresh_sizes(draw, seen), []
        for name, python in pythons.items():
            elapsed, printed = run_script(python, _PYRAMID, corpus / _DET1, *sizes)
            seconds[name].append(elapsed)
            totals.append(float(printed))
        if abs(totals[0] - totals[1]) > 1e-3 * abs(totals[1]):
            sys.exit(f"the results differ: {totals}")
    report(f"MTCNN det1, {_SIZES} new sizes, whole process", {name: times[1:] for name, times in seconds.items()})
    if profile:
        print(
            run_script(sys.executable, _PROFILED.format(script=_PYRAMID), corpus / _DET1, *fresh_sizes(draw, seen))[1]
        )


def resnet(corpus: Path, rounds: int) -> None:
    seconds: dict[str, list[float]] = {"pycaffe": [], "Model.run": []}
    for _ in range(rounds):
        for name, times in seconds.items():
            times.append(float(run_script(sys.executable, _RESNET_PASSES, corpus / _RESNET, name)[1]))
    report("ResNet-50, one image, one pass", seconds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--caffe", type=Path, required=True, help="a real Caffe, whose bin/python imports pycaffe")
    parser.add_argument("--corpus", type=Path, required=True, help="the corpus of published models")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--profile", action="store_true", help="also show where caffec's time on the pyramid goes")
    flags = parser.parse_args()
    pyramid(flags.caffe / "bin" / "python", flags.corpus, flags.rounds, flags.profile)
    resnet(flags.corpus, flags.rounds)


if __name__ == "__main__":
    main()
