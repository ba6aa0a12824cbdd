"""The one way for tests to run nets in real Caffe: `run_in_caffe(real_caffe, [Experiment(...), ...])`.

Starting pycaffe takes a second and an experiment takes milliseconds, so pass many at once.
"""

import json
import os
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

DRIVER = Path(__file__).with_name("pycaffe_driver.py")


@dataclass(frozen=True)
class Experiment:
    """Params are named `layer/position`, which is also caffec's `Param.key`."""

    prototxt: str
    phase: str = "TRAIN"
    inputs: Mapping = field(default_factory=dict)
    params: Mapping = field(default_factory=dict)
    # Gradients of outputs. They replace a loss weight, where caffec's `Net.backward` adds to it.
    diffs: Mapping = field(default_factory=dict)
    # The blobs to give back, with their gradients; by default the outputs. The inputs' gradients always come back.
    observe: Sequence[str] = ()
    # Forward passes, after the last of which comes the backward pass, if any.
    passes: int = 1
    backward: bool = True

    def arrays(self):
        kinds = {"inputs": self.inputs, "params": self.params, "diffs": self.diffs}
        return {f"{kind}:{name}": np.float32(array) for kind, named in kinds.items() for name, array in named.items()}

    def settings(self):
        return {"phase": self.phase, "observe": list(self.observe), "passes": self.passes, "backward": self.backward}


@dataclass
class Outcome:
    """If Caffe aborted, `failure` is the end of its log and the rest is empty."""

    failure: str | None = None
    loss: float = 0.0
    blobs: dict = field(default_factory=dict)
    diffs: dict = field(default_factory=dict)
    # The params as the run left them, and their gradients.
    params: dict = field(default_factory=dict)
    gradients: dict = field(default_factory=dict)


def run_in_caffe(prefix, experiments, may_abort=True):
    """An `Outcome` for each experiment. `prefix` is the folder of a real Caffe, as the `real_caffe` fixture gives.

    It is several times quicker if Caffe can be trusted not to abort.
    """
    with tempfile.TemporaryDirectory() as scratch:
        folders = [Path(scratch, f"{index:06}") for index in range(len(experiments))]
        for folder, experiment in zip(folders, experiments, strict=True):
            folder.mkdir()
            (folder / "net.prototxt").write_text(experiment.prototxt)
            (folder / "settings.json").write_text(json.dumps(experiment.settings()))
            np.savez(folder / "given.npz", **experiment.arrays())
        # -I hides this repository's own `caffe` package. One BLAS thread makes sums repeat, and is safe to fork.
        environment = os.environ | {"GLOG_minloglevel": "2", "OPENBLAS_NUM_THREADS": "1", "OMP_NUM_THREADS": "1"}
        subprocess.run(
            [Path(prefix, "bin", "python"), "-I", DRIVER, scratch, "apart" if may_abort else "together"],
            env=environment,
            check=True,
        )
        return [_read_outcome(folder) for folder in folders]


def _read_outcome(folder):
    if not (folder / "results.npz").exists():
        return Outcome(failure=(folder / "log.txt").read_text(errors="replace")[-2000:] or "it crashed silently")
    with np.load(folder / "results.npz") as results:
        outcome = Outcome(loss=float(results["loss"]))
        for key in results.files:
            if key != "loss":
                kind, name = key.split(":", 1)
                getattr(outcome, kind)[name] = results[key]
    return outcome
