"""Exports nets, links them into C programs, and runs those."""

import contextlib
import io
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest

import caffec
from caffec.cli.main import main
from caffec.runtime.loading import save_weights
from tests.compiler.nets import build, conv, dense, given, layer, normal

STRICT = ["-Wall", "-Wextra", "-Werror", "-pedantic"]
CANNOT_CREATE = 42

# Its second convolution is for Winograd's algorithm, and the third is depthwise.
CLASSIFIER = (
    given("data", 1, 3, 80, 80)
    + conv("c1", "data", 32)
    + layer("r1", "ReLU", "c1", "c1")
    + layer("p1", "Pooling", "c1", fields="pooling_param { kernel_size: 3 stride: 2 }")
    + conv("c2", "p1", 32)
    + conv("c3", "c2", 32).replace("num_output", "group: 32 num_output")
    + layer("p2", "Pooling", "c3", fields="pooling_param { pool: AVE kernel_size: 8 stride: 8 }")
    + dense("fit", "p2", 10)
)
DETECTOR = (
    given("data", 2, 3, 12, 12)
    + conv("loc", "data", 4)
    + conv("conf", "data", 3)
    + "".join(
        layer(f"{x}_last", "Permute", x, fields="permute_param { order: [0, 2, 3, 1] }")
        + layer(f"{x}_flat", "Flatten", f"{x}_last")
        for x in ("loc", "conf")
    )
    + layer("priors", "PriorBox", "loc data", fields="prior_box_param { min_size: 4 variance: 0.1 }")
    + layer(
        "found",
        "DetectionOutput",
        "loc_flat conf_flat priors",
        fields="""detection_output_param { num_classes: 3 code_type: CENTER_SIZE confidence_threshold: 2.5
        keep_top_k: 40 nms_param { nms_threshold: 0.3 top_k: 30 } }""",
    )
)


class Platform(NamedTuple):
    compiler: str = "cc"
    link_flags: tuple[str, ...] = ("-lpthread", "-lm")
    # What a program's command line begins with.
    runner: tuple[str, ...] = ()
    target: str = ""

    def link(self, *files, flags=("-std=c99",)):
        command = [tool(self.compiler), *STRICT, *flags, "-I.", *files, "-o", "program.exe", *self.link_flags]
        done = subprocess.run(command, capture_output=True, text=True)
        # A linker's warning, such as one of an executable stack, is a fault too.
        assert (done.returncode, done.stderr) == (0, "")


HERE = Platform()


def tool(name):
    if sys.platform != "linux" or not shutil.which(name):
        pytest.skip(f"needs Linux and {name}")
    return name


def source(name):
    return str(Path(__file__).with_name(name))


def write_net(text, stem="net"):
    """With random weights. Gives the words that name both files to a command."""
    Path(f"{stem}.prototxt").write_text(text)
    with contextlib.closing(build(text)) as net:
        save_weights(net, f"{stem}.caffemodel")
        return [f"{stem}.prototxt", *(["--weights", f"{stem}.caffemodel"] if net.info.params else [])]


def load(files, **keywords):
    return caffec.load(files[0], weights=files[2:] or None, **keywords)


def export(*words, output="net.o"):
    assert main(["export", *map(str, words), "-o", output]) == 0


def feeds_for(model, runs=2):
    shapes = model.inputs.items()
    return [{name: normal(*shape, seed=run + 7 * n) for n, (name, shape) in enumerate(shapes)} for run in range(runs)]


def start(feeds, platform=HERE, threads=2):
    Path("in.bin").write_bytes(b"".join(np.float32(x).tobytes() for feed in feeds for x in feed.values()))
    command = [*platform.runner, "./program.exe", str(threads), str(len(feeds))]
    return subprocess.run(command, stdin=subprocess.DEVNULL, stderr=subprocess.DEVNULL, timeout=300).returncode


def run(feeds, outputs, platform=HERE, threads=2):
    """The program that `driver.c` was linked to. For each feed, its outputs by name, or the status of a failed run."""
    assert start(feeds, platform, threads) == 0
    file, results = io.BytesIO(Path("out.bin").read_bytes()), []

    def integer():
        return int.from_bytes(file.read(4), "little")

    for _ in feeds:
        status, blobs = integer(), {name: np.frombuffer(file.read(4 * integer()), np.float32) for name in outputs}
        assert not (status and any(map(len, blobs.values())))
        results.append(status or blobs)
    assert not file.read()
    return results


def assert_like_model(model, feeds, platform=HERE, tolerance=0, threads=2):
    for feed, found in zip(feeds, run(feeds, model.outputs, platform, threads), strict=True):
        for name, expected in model.run(feed).items():
            assert found[name].size == expected.size > 0
            np.testing.assert_allclose(found[name], expected.ravel(), rtol=0, atol=tolerance * np.abs(expected).max())


def link_driver(*words, platform=HERE):
    export(*words, *(["--target", platform.target] if platform.target else []))
    platform.link(source("driver.c"), "net.o")
