"""Everyday jobs beside what they are measured against: `python -m benchmarks.jobs --corpus DIR --caffe DIR [JOB ...]`.

`job_scripts.py` has the jobs. Each measurement is a process of its own, and the two contenders take turns.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

from benchmarks import machine
from benchmarks.cpu_nets import NETS, write_case

_ROOT = Path(__file__).resolve().parents[1]
_CAFFE = "Caffe"


class Job(NamedTuple):
    title: str
    # The script's variants, of which one stands for real Caffe.
    ours: str = "caffec"
    other: str = _CAFFE


JOBS = {
    "python_loss": Job("MobileNet training with a Python layer before the loss", "with", "without"),
    "python_layers": Job("Five steps with 40 Python layers"),
    "detector": Job("20 steps of a two-stage detector, each at a new size"),
    "layer_by_layer": Job("ResNet-50, one layer at a time"),
    "hidden_blob": Job("VGG-16, `forward()` and reading `fc7`"),
    "tiny_net": Job("1,000 times `step(1)` of a tiny MLP"),
    "long_lstm": Job("An LSTM over 500 steps, from its file through five iterations"),
    "embedding": Job("Two steps of an Embed table of 200,000 by 256"),
    "photos": Job("MTCNN's first two nets on four photos of new sizes"),
    "argmax": Job("ArgMax over 19 planes of 1024 by 1024"),
    "gzip_hdf5": Job("Five batches of shuffled gzip HDF5, through a convolution"),
    "roi_pooling": Job("ROIPooling of 300 regions", other="cv2"),
    "psroi_pooling": Job("PSROIPooling of 300 regions", other="cv2"),
}


def measure(args: argparse.Namespace, name: str, variant: str, folder: Path) -> tuple[float, int]:
    """Seconds, and peak MiB."""
    python = [args.caffe / "bin/python", "-I"] if variant == _CAFFE else [sys.executable, "-P"]
    command = [*python, "-B", _ROOT / "benchmarks/job_scripts.py", name, variant, args.corpus]
    environment = {"PYTHONPATH": str(_ROOT)} | os.environ | {"GLOG_minloglevel": "2"}
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(f"{name} failed with {variant}:\n{done.stderr}")
    seconds, peak = json.loads(done.stdout.splitlines()[-1])
    return seconds, peak


def compare(args: argparse.Namespace, name: str, folder: Path) -> str:
    job = JOBS[name]
    if name == "python_loss":
        write_case(args.corpus / NETS["MobileNet-v1"], folder, training=True, batch=16)
    folder.mkdir(exist_ok=True)
    rounds = [[measure(args, name, variant, folder) for variant in (job.ours, job.other)] for _ in range(args.rounds)]
    ours, other = (
        [statistics.median(figures) for figures in zip(*runs, strict=True)] for runs in zip(*rounds, strict=True)
    )
    cells = [f"{1e3 * seconds:.1f} ({peak:.0f})" for seconds, peak in (ours, other)]
    ratios = f"{other[0] / ours[0]:.2f} | {ours[1] / other[1]:.2f}"
    return f"| {job.title} | {cells[0]} | {job.other} | {cells[1]} | {ratios} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", help=f"by default all: {' '.join(JOBS)}")
    parser.add_argument("--corpus", type=lambda text: Path(text).resolve(), required=True, help="published models")
    parser.add_argument("--caffe", type=lambda text: Path(text).resolve(), required=True, help="a real Caffe")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    print(f"{machine.cpu_name()}, {args.rounds} rounds. Median ms, and peak MiB in brackets.\n")
    print("| Job | caffec | Against | Its figures | Speed | Memory |\n" + "|---" * 6 + "|")
    for name in args.jobs or JOBS:
        with tempfile.TemporaryDirectory() as folder:
            print(compare(args, name, Path(folder, name)), flush=True)


if __name__ == "__main__":
    main()
