"""A running `peer.py`. It is stopped between its turns, since the idle threads of some engines spin for a long time."""

import argparse
import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from benchmarks.cpu_nets import Case

_ROOT = Path(__file__).resolve().parents[1]
# caffec's own contenders, and the program of peer.py that runs each.
OURS = {"caffec": "caffec", "caffec int8": "plan", "baseline": "caffec"}


class Turn(NamedTuple):
    seconds: float
    mean_seconds: float
    peak_bytes: int


class ProgramError(Exception):
    pass


@contextlib.contextmanager
def started(
    args: argparse.Namespace, program: str, mode: str, case: Case, **variables: str
) -> Iterator[Callable[[float], Turn]]:
    """Once it has saved its outputs, gives a function that times it for so many seconds."""
    python = [str(args.caffe / "bin/python"), "-I"] if program == "Caffe" else [sys.executable, "-P"]
    threads, checkout = str(args.threads), args.baseline if program == "baseline" else _ROOT
    environment = os.environ | {"OPENBLAS_NUM_THREADS": threads, "GLOG_minloglevel": "2", **variables}
    environment["PYTHONPATH"] = os.pathsep.join(filter(None, [str(checkout), os.environ.get("PYTHONPATH")]))
    command = [*python, str(_ROOT / "benchmarks/peer.py"), OURS.get(program, program), mode, threads, str(args.scratch)]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with (
        tempfile.TemporaryFile("w+") as log,
        subprocess.Popen(command, cwd=case.folder, env=environment, stderr=log, **pipes) as process,
    ):

        def take_turn(seconds: float) -> Turn:
            process.send_signal(signal.SIGCONT)
            with contextlib.suppress(BrokenPipeError):
                os.write(process.stdin.fileno(), f"{seconds}\n".encode())
            # Some engines print too.
            for line in process.stdout:
                if line.startswith('{"seconds"'):
                    process.send_signal(signal.SIGSTOP)
                    return Turn(**json.loads(line))
            log.seek(0)
            raise ProgramError(f"{program} failed on {case.folder.name} with status {process.wait()}:\n{log.read()}")

        try:
            take_turn(0)
            yield take_turn
        finally:
            process.stdin.close()
            process.send_signal(signal.SIGCONT)


def run_once(args: argparse.Namespace, program: str, mode: str, case: Case, **variables: str) -> Turn:
    """For its outputs and its peak memory."""
    with started(args, program, mode, case, **variables) as take_turn:
        return take_turn(0)
