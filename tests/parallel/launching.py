"""Starting ranks as a user would, and watching what becomes of them."""

import contextlib
import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from tests.training import samples

ROOT = Path(__file__).parents[2]
SEEDED = 'base_lr: 0.004 lr_policy: "fixed" momentum: 0.9 weight_decay: 0.01 random_seed: 3'
ENDLESS = f"{SEEDED} max_iter: 100000000 display: 5"
LOOPBACK_TCP = {"MPIR_CVAR_NOLOCAL": "1", "MPIR_CVAR_CH4_NETMOD": "ofi", "FI_PROVIDER": "tcp", "FI_TCP_IFACE": "lo"}
_SHARED_MEMORY = {"MPIR_CVAR_CH4_NETMOD": "ofi", "FI_PROVIDER": "tcp", "FI_TCP_IFACE": "lo"}
_PATIENCE = 60


def mpiexec():
    pytest.importorskip("mpi4py", reason="MPI ranks need the extra `mpi`")
    path = Path(sys.executable).with_name("mpiexec")
    if not path.exists():
        pytest.skip("MPI ranks need the mpiexec of the extra `mpi`")
    return [str(path), "-hosts", "127.0.0.1", "-iface", "lo"]


def ranks(count, line, program=samples.CAFFEC):
    return [*mpiexec(), "-n", str(count), *program, *line.split()]


def python_layer(kind, bottoms, top, settings="", more=""):
    """One of tests/parallel/layers.py."""
    blobs = " ".join(f'bottom: "{name}"' for name in bottoms.split())
    return f"""layer {{ name: "{top}" type: "Python" {blobs} top: "{top}" {more}
        python_param {{ module: "tests.parallel.layers" layer: "{kind}" param_str: "{settings}" }} }}\n"""


def classifier(batch, width=4, middle=""):
    """With a width of 600, it is large enough for several buckets. `middle` makes the blob "middle" from "second"."""
    wide = (
        middle + samples.dense("wide", "middle" if middle else "second", width) + samples.dense("wider", "wide", width)
    )
    head = samples.dense("score", "wider", 4) + samples.HEAD.replace('"second"', '"score"')
    return samples.data("TRAIN", batch, "mirror: true") + samples.data("TEST", 5) + samples.BODY + wide + head


class Run:
    """A command whose processes are told from all others by a mark in their environment."""

    def __init__(self, command, environment=None):
        self._mark = f"CAFFEC_TEST_RUN={os.urandom(8).hex()}"
        settings = os.environ | _SHARED_MEMORY | (environment or {}) | dict([self._mark.split("=")])
        with open("run.log", "w") as log:
            self.process = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, env=settings | {"PYTHONPATH": str(ROOT)}
            )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for pid in self.processes():
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        self.process.wait()

    @property
    def log(self):
        return Path("run.log").read_text()

    def processes(self, containing=""):
        found = []
        for folder in Path("/proc").glob("[0-9]*"):
            with contextlib.suppress(OSError):
                text = (folder / "environ").read_bytes() + (folder / "cmdline").read_bytes()
                if self._mark.encode() in text and containing.encode() in text:
                    found.append(int(folder.name))
        return found

    def wait_for(self, pattern):
        self.wait_until(lambda: re.search(pattern, self.log) or self.process.poll() is not None)
        assert re.search(pattern, self.log), self.log

    def finish(self):
        """The exit status, once every process of the run has gone."""
        self.wait_until(lambda: self.process.poll() is not None and not self.processes())
        return self.process.returncode

    def wait_until(self, condition, seconds=_PATIENCE):
        deadline = time.monotonic() + seconds
        while not condition():
            assert time.monotonic() < deadline, self.log[-3000:]
            time.sleep(0.05)


def finished(command, environment=None, status=0):
    """The log."""
    with Run(command, environment) as run:
        assert run.finish() == status, run.log[-3000:]
    return run.log


def snapshots():
    return sorted(path.name for path in Path().glob("*.solverstate"))


def assert_like_one_process(fields, net, iterations):
    """`run_iter_N` against one process that trains `net`."""
    samples.write_solver(fields, net, "alone")
    assert samples.caffec("train -solver solver.prototxt -O0") == 0
    ours, theirs = (samples.stored_weights(f"{each}_iter_{iterations}.caffemodel") for each in ("run", "alone"))
    samples.assert_close(ours, theirs, 1e-4)
