"""`python -m tests.platforms.training FOLDER` trains, resumes and exports the example there, through the commands."""

import json
import os
import re
import sys
from pathlib import Path

import caffec
from caffec.cli.main import main

EXAMPLE = Path(__file__).resolve().parents[2] / "examples/fashion_mnist"
SOLVER = """net: "net.prototxt" snapshot_prefix: "{0}" snapshot_format: {0} snapshot: 4 random_seed: 1
max_iter: 8 base_lr: 0.02 lr_policy: "fixed" momentum: 0.9 display: 1"""


def succeed(*words):
    assert main(list(map(str, words))) == 0, words


def losses(folder, *flags):
    os.mkdir(folder)
    succeed("train", "--log_dir", folder, "--threads", 2, *flags)
    [log] = Path(folder).glob("*.log.INFO.*")
    return [float(loss) for loss in re.findall(r"Iteration \d+.*, loss = (\S+)", log.read_text("utf-8"))]


def run():
    succeed("convert_mnist_data", EXAMPLE / "test-images-idx3-ubyte.gz", EXAMPLE / "test-labels-idx1-ubyte.gz", "db")
    net = re.sub(r"build/\w+/\w+", "db", (EXAMPLE / "train_test.prototxt").read_text("utf-8"))
    Path("net.prototxt").write_bytes(net.replace("batch_size: 64", "batch_size: 16").encode())
    results = {"package": caffec.__file__}
    for kind, suffix in (("BINARYPROTO", ""), ("HDF5", ".h5")):
        Path("solver.prototxt").write_text(SOLVER.format(kind), "utf-8")
        solver, state = ("--solver", "solver.prototxt"), f"{kind}_iter_4.solverstate{suffix}"
        whole = losses(f"{kind} whole", *solver)
        results[kind] = {"whole": whole, "resumed": losses(f"{kind} resumed", *solver, "--snapshot", state)}
    succeed("export", EXAMPLE / "deploy.prototxt", "--weights", "BINARYPROTO_iter_8.caffemodel", "-o", "net.o")
    Path("results.json").write_text(json.dumps(results), "utf-8")


if __name__ == "__main__":
    os.chdir(sys.argv[1])
    run()
