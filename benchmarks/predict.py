"""`caffec predict` beside a loop that only decodes and runs: `python -m benchmarks.predict --corpus DIR [--files N]`.

Both sides are whole processes, which take turns, and the best time of each counts. The loop is timed one image at a
time and, where the net allows, in batches.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import cv2

_PHOTO = "kpzhang93__MTCNN_face_detection_alignment/test1.jpg"
_LOOP = """
import glob, sys
import cv2, numpy, caffec
net, weights, folder, batch = sys.argv[1:]
model = caffec.load(net, weights=weights)
[(name, (_, _, height, width))] = model.inputs.items()
paths = sorted(glob.glob(folder + "/*"))
for start in range(0, len(paths), int(batch)):
    images = [cv2.resize(cv2.imread(path), (width, height)) for path in paths[start : start + int(batch)]]
    model.run({name: (numpy.array(images).transpose(0, 3, 1, 2) - numpy.float32(127)) * numpy.float32(1 / 128)})
"""


class Case(NamedTuple):
    net: str
    weights: str
    # Of the files.
    width: int
    height: int
    batches: tuple[int, ...]


_FACES = "Linzaer__Ultra-Light-Fast-Generic-Face-Detector-1MB/slim-320"
_CIFAR = "everpeace__caffe/cifar10_quick"
CASES = {
    "faces": Case(f"{_FACES}.prototxt", f"{_FACES}.caffemodel", 450, 344, (1,)),
    "cifar": Case(f"{_CIFAR}.prototxt", f"{_CIFAR}_iter_5000.caffemodel", 32, 32, (1, 32)),
}


def measure(*words: object) -> tuple[float, int]:
    """Seconds, and peak MiB."""
    start = time.perf_counter()
    process = subprocess.Popen([sys.executable, *map(str, words)], env=os.environ | {"GLOG_minloglevel": "2"})
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"failed: {words}")
    return time.perf_counter() - start, usage.ru_maxrss >> 10


def run(case: Case, corpus: Path, files: int, repeats: int, scratch: Path) -> str:
    photo = cv2.imencode(".jpg", cv2.resize(cv2.imread(str(corpus / _PHOTO)), (case.width, case.height)))[1].tobytes()
    few, all_files = scratch / "few", scratch / "all"
    for folder, count in ((few, files // 10), (all_files, files)):
        folder.mkdir()
        for number in range(count):
            (folder / f"{number:06}.jpg").write_bytes(photo)
    net, weights = corpus / case.net, corpus / case.weights
    predict = ["-m", "caffec", "predict", net, "--weights", weights, "--mean=127", "--scale=1/128", "-o"]
    # The first run fills the cache of kernels.
    _, few_memory = [measure(*predict, scratch / "out.csv", few) for _ in range(2)][-1]
    ours, loops = [], []
    for _ in range(repeats):
        ours.append(measure(*predict, scratch / "out.csv", all_files))
        loops += [measure("-c", _LOOP, net, weights, all_files, batch)[0] for batch in case.batches]
    (seconds, memory), loop = min(ours), min(loops)
    return f"{files / seconds:.0f} | {files / loop:.0f} | {loop / seconds:.0%} | {few_memory} | {memory}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--corpus", type=Path, required=True)
    parser.add_argument("--files", type=int, default=10_000)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--net", choices=CASES, action="append")
    args = parser.parse_args()
    print("| Net | `predict`, files/s | The loop | Ratio | MiB for a tenth | MiB for all |\n|---|---|---|---|---|---|")
    for name in args.net or CASES:
        with tempfile.TemporaryDirectory() as scratch:
            print(f"| {name} | {run(CASES[name], args.corpus, args.files, args.repeats, Path(scratch))} |", flush=True)


if __name__ == "__main__":
    main()
