"""`caffec run`: what can be done with a plan."""

from __future__ import annotations

import argparse
import contextlib
import os
from collections.abc import Sequence
from typing import TYPE_CHECKING

from caffec.cli import flags, measure, train
from caffec.cli.actions import Argument, Flag, action
from caffec.diagnostics import Diagnostic, printable, quoted
from caffec.log import logger

if TYPE_CHECKING:
    from caffec.formats.plan import Plan
    from caffec.ir.types import Array

# The flags that not every job takes.
_JOBS = {
    "train": ("solver", "snapshot", "iterations"),
    "test": ("iterations", "phase", "rank_by"),
    "time": ("iterations", "phase", "kernels"),
    "forward": ("phase", "input", "output", "blobs"),
}


@action(
    "run",
    "train, test, time or apply a plan",
    Argument("plan", "a file from `caffec compile`"),
    Argument("job", "train, test, time or forward", choices=tuple(_JOBS)),
    Flag("solver", "", "train: the solver; if not given, the plan's own or else a default"),
    flags.WEIGHTS,
    flags.SNAPSHOT,
    Flag("iterations", None, "train: stop and snapshot here; test, time: batches (50)", type=flags.count),
    flags.PHASE,
    Flag("input", None, "forward: a .npy for one input, or a .npz by name", repeat=True, metavar="[NAME=]FILE"),
    Flag("output", "", "forward: the .npy or .npz to write; if not given, print", short="o"),
    Flag("blobs", (), "forward: the blobs to give in place of the outputs, between commas", type=flags.names),
    flags.KERNELS,
    flags.RANK_BY,
    *flags.RUNNING,
    *flags.SIGNALS,
    flags.RANK_TIMEOUT,
)
def run(args: argparse.Namespace) -> None:
    from caffec.api.planning import read_plan

    for name in sorted(set().union(*_JOBS.values()) - set(_JOBS[args.job])):
        if getattr(args, name):
            raise Diagnostic("usage", f"`run PLAN {args.job}` does not take --{name}")
    if args.job == "train":
        # Each rank reads the plan once it has joined the others, so that they learn of its failure.
        train.train_plan(args)
        return
    jobs = {"test": measure.score_plan, "time": measure.time_plan, "forward": _forward}
    jobs[args.job](args, read_plan(args.plan))


def _forward(args: argparse.Namespace, plan: Plan) -> None:
    from caffec.api.model import Model
    from caffec.api.nets import open_trained
    from caffec.runtime.opening import phase_name

    options = flags.run_options(args, plan.options)
    model = Model(open_trained(plan, phase_name(args.phase or "TEST"), options, args.weights), plan)
    with contextlib.closing(model):
        if model.inputs and not args.input:
            message = f"the input {quoted(next(iter(model.inputs)))} was not given"
            raise Diagnostic("missing-input", message, help="add --input FILE.npy")
        outputs = model.run(read_inputs(args.input, list(model.inputs)), args.blobs or None)
    if args.output:
        _write_outputs(args.output, outputs)
        logger.info("Wrote %s to %s", ", ".join(outputs), args.output)
        return
    for name, array in outputs.items():
        print(f"{printable(name)} {array.shape} =\n{array}")


def read_inputs(words: Sequence[str], inputs: Sequence[str]) -> dict[str, Array]:
    from caffec.formats.arrays import read_arrays

    arrays: dict[str, Array] = {}
    for word in words:
        name, path = word.split("=", 1) if "=" in word and not os.path.exists(word) else ("", word)
        found = {key or name: array for key, array in read_arrays(path).items()}
        if "" in found:
            if len(inputs) != 1:
                message = f"the net has {len(inputs)} inputs, so {quoted(path)} needs a name"
                raise Diagnostic("usage", message, help="write --input NAME=FILE")
            found = {inputs[0]: found[""]}
        arrays.update(found)
    return arrays


def _write_outputs(path: str, outputs: dict[str, Array]) -> None:
    import io
    import zipfile

    import numpy as np

    from caffec.formats.archives import zip_entry
    from caffec.formats.atomic import replacing

    single = path.endswith(".npy")
    if single and len(outputs) != 1:
        message = f"a .npy holds one array, but there are {len(outputs)}: {', '.join(map(quoted, outputs))}"
        raise Diagnostic("usage", message, help="write a .npz, or choose one with --blobs")
    with replacing(path) as temporary, open(temporary, "wb") as file:
        if single:
            # Given a real file, NumPy writes through C's stdio, and misses a full disk under the last buffer.
            content = io.BytesIO()
            np.save(content, next(iter(outputs.values())))
            file.write(content.getbuffer())
            return
        # Not np.savez, whose own arguments would clash with a blob named "file".
        with zipfile.ZipFile(file, "w") as archive:
            for name, array in outputs.items():
                with archive.open(zip_entry(f"{name}.npy"), "w", force_zip64=True) as entry:
                    np.save(entry, array)
