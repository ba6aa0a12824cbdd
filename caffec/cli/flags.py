"""Flags that several commands share, and how they become `Options`."""

import argparse
import dataclasses
import functools

from caffec.cli.actions import Flag
from caffec.diagnostics import Diagnostic, quoted, warn
from caffec.ir.options import PRECISION_NAMES, Options

_EFFECTS = ("stop", "snapshot", "none")
_CAFFES_FLAGS = {
    *("gpu", "solver", "model", "phase", "level", "stage", "snapshot", "weights", "iterations"),
    *("sigint_effect", "sighup_effect"),
}


def count(word: str) -> int:
    if int(word) < 1:
        raise argparse.ArgumentTypeError(f"must be 1 or more, not {word}")
    return int(word)


def names(word: str) -> tuple[str, ...]:
    return tuple(name for name in word.split(",") if name)


WEIGHTS = Flag("weights", "", "weights to load; of several, between commas, the later ones win")
PHASE = Flag("phase", "", "TRAIN or TEST")
GPU = Flag("gpu", "", "run on the GPU with this number; training takes several, as 0,1 or all", metavar="IDS")
RANK_BY = Flag("rank_by", "", "the output that ranks a folder of --weights", metavar="[min:|max:]BLOB")
SNAPSHOT = Flag("snapshot", "", "the solver state to resume from, or `latest`, which starts afresh if there is none")
KERNELS = Flag("kernels", False, "also print each kernel's time, GFLOP/s and bytes moved")
OUTPUTS = Flag("outputs", (), "cut the net after these blobs, between commas", type=names, metavar="BLOBS")
STATE = (
    Flag("level", None, "the net's level", type=int),
    Flag("stage", (), "the net's stages, between commas", type=names),
)
CODE = (
    Flag("dtype", None, "the type of all numbers; float32 if not given", choices=("float32", "float64")),
    Flag("optimize", None, "-O0 turns off every optimisation", type=int, choices=range(4), short="O", metavar="N"),
    Flag(
        "precision", None, "rounds the inputs of products: int8 on a CPU, the others on a GPU", choices=PRECISION_NAMES
    ),
    Flag("deterministic", False, "make GPU runs repeat bit for bit, as CPU runs always do"),
)
RUNNING = (GPU, Flag("threads", None, "CPU threads; if not given, OMP_NUM_THREADS or all cores", type=count), *CODE)
SIGNALS = (
    Flag("sigint_effect", "stop", "what Ctrl-C does to training", choices=_EFFECTS),
    Flag("sighup_effect", "snapshot", "what a hang-up does to training", choices=_EFFECTS),
)
RANK_TIMEOUT = Flag("rank_timeout", 60, "seconds of silence after which a rank's machine counts as lost", type=count)


def with_caffes_others(*own: Flag) -> tuple[Flag, ...]:
    """Caffe is one program, so each of its commands accepts the flags of the others, and scripts rely on that."""
    others = sorted(_CAFFES_FLAGS - {flag.name for flag in own})
    return (*own, *(Flag(name, None, argparse.SUPPRESS, type=functools.partial(_ignore, name)) for name in others))


def _ignore(name: str, word: str) -> None:
    warn(Diagnostic("ignored-flag", f"this command ignores --{name}, as it does in Caffe"))


def gpu_ids(word: str) -> list[int]:
    if word.strip() == "all":
        from caffec.backends.cuda.gpu import gpu_count

        return list(range(gpu_count()))
    parts = [part.strip() for part in names(word)]
    if not all(part.isdecimal() for part in parts):
        raise Diagnostic("usage", f"{quoted(word)} is not a GPU's number", help="write --gpu 0, or leave it out")
    ids = list(map(int, parts))
    if len(set(ids)) < len(ids):
        raise Diagnostic("usage", f"{quoted(word)} names a GPU twice")
    return ids


def code_options(args: argparse.Namespace, base: Options) -> Options:
    """`base`, changed by those of the `CODE` flags that were given."""
    return dataclasses.replace(
        base,
        dtype=args.dtype or base.dtype,
        optimize=base.optimize if args.optimize is None else args.optimize > 0,
        precision=args.precision or base.precision,
        deterministic=args.deterministic or base.deterministic,
    )


def run_options(args: argparse.Namespace, base: Options | None = None) -> Options:
    """`base`, changed by those of the `RUNNING` flags that were given."""
    from caffec.formats.plan import check_weights_may_change

    options = dataclasses.replace(code_options(args, base or Options()), threads=args.threads)
    if options.scales is not None and vars(args).get("weights"):
        check_weights_may_change(options)
    ids = gpu_ids(args.gpu)
    if len(ids) > 1:
        raise Diagnostic("usage", "this command runs on one GPU", help=f"write --gpu {ids[0]}")
    return dataclasses.replace(options, backend="cuda", gpu=ids[0]) if ids else options
