"""`caffec compile`."""

from __future__ import annotations

import argparse
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from caffec.cli import flags, images
from caffec.cli.actions import Argument, Flag, action
from caffec.cli.outputs import refuse_to_overwrite
from caffec.diagnostics import Diagnostic, quoted, suggest
from caffec.ir.options import Options
from caffec.log import logger

if TYPE_CHECKING:
    from caffec.api.samples import SampleFiles

_FINAL, _ALL = "final", "all"


def shape(word: str) -> tuple[str, tuple[int, ...]]:
    name, _, sizes = word.rpartition("=")
    parts = sizes.replace("x", ",").split(",")
    if not name or not all(part.strip().isdecimal() for part in parts):
        raise argparse.ArgumentTypeError(f"write it as data=8,3,224,224, not {word}")
    return name, tuple(map(int, parts))


SHAPE = Flag("shape", None, "an input's shape; may be repeated", type=shape, repeat=True, metavar="NAME=N,C,H,W")
TARGET = Flag("target", "", "another machine to build for: x86_64-linux, aarch64-linux or x86_64-windows")
CALIBRATION = (
    Flag("calibrate", "", "for int8: a .npy or .npz of inputs, or a folder of those or of images", metavar="SAMPLES"),
    *images.PREPROCESSING,
)


@action(
    "compile",
    "compile a net or a solver to a plan",
    Argument("source", "a net or a solver prototxt"),
    Flag("backend", "cpu", "cpu or cuda; compiling for cuda needs no GPU"),
    flags.WEIGHTS,
    Flag("solver", "", "a solver to keep in the plan"),
    Flag("phase", "", "TRAIN or TEST; both if not given"),
    *flags.STATE,
    SHAPE,
    flags.OUTPUTS,
    *flags.CODE,
    *CALIBRATION,
    TARGET,
    Flag("dump-ir", None, "print the final IR, or the IR after a pass, or after all", bare=_FINAL, metavar="PASS"),
    Flag("output", "", "the plan to write; NAME.plan in the working directory if not given", short="o"),
)
def compile_plan(args: argparse.Namespace) -> None:
    from caffec.api import planning
    from caffec.compiler.pipeline import PASS_NAMES

    known = [*PASS_NAMES, _FINAL, _ALL]
    if args.dump_ir not in (None, *known):
        notes = ["known: " + ", ".join(known)]
        raise Diagnostic(
            "unknown-pass", f"unknown pass {quoted(args.dump_ir)}", notes=notes, help=suggest(args.dump_ir, known)
        )
    target = args.output or f"{Path(args.source).stem}.plan"
    refuse_to_overwrite([target], [args.source, args.solver, args.calibrate, *flags.names(args.weights)])

    def dump(name: str, text: Callable[[], str]) -> None:
        if args.dump_ir == _ALL:
            print(f"# after {name}")
        if args.dump_ir in (name, _ALL):
            print(text())

    options = flags.code_options(args, Options())
    plan = planning.compile(
        args.source,
        weights=args.weights,
        backend=args.backend,
        solver=args.solver or None,
        phase=args.phase,
        stages=args.stage,
        level=args.level,
        shapes=dict(args.shape),
        outputs=args.outputs,
        dtype=options.dtype,
        optimize=options.optimize,
        precision=options.precision,
        calibrate=samples(args, args.source),
        deterministic=options.deterministic,
        target=args.target,
        observe=dump,
    )
    plan.save(target)
    logger.info("Wrote %s, for %s on %s", target, " and ".join(plan.states), args.target or args.backend)
    if args.dump_ir == _FINAL:
        print(plan.listing, end="")


def samples(args: argparse.Namespace, source: str) -> SampleFiles | None:
    """What the `CALIBRATION` flags name."""
    from caffec.api.image_nets import data_layer, read_layers
    from caffec.api.samples import SampleFiles
    from caffec.runtime.data.preprocessing import find_images

    if Path(args.calibrate).is_dir() and args.calibrate and any(find_images([args.calibrate])):
        layer = data_layer(read_layers(source, args.level, args.stage))
        return SampleFiles(args.calibrate, images.preprocessing(args, layer))
    if given := [flag.name for flag in images.PREPROCESSING if getattr(args, flag.name)]:
        raise Diagnostic("usage", f"--{given[0]} is for --calibrate with a folder of images")
    return SampleFiles(args.calibrate) if args.calibrate else None
