"""`caffec export`."""

from __future__ import annotations

import argparse
import contextlib
import importlib.util
from pathlib import Path
from typing import TYPE_CHECKING

from caffec.cli import flags
from caffec.cli.actions import Argument, Flag, action
from caffec.cli.compile import SHAPE
from caffec.cli.outputs import refuse_to_overwrite, suffix_of
from caffec.diagnostics import Diagnostic, quoted, warn
from caffec.ir.net import TEST
from caffec.ir.options import Options
from caffec.log import logger

if TYPE_CHECKING:
    from caffec.compiler.rewrites.spelling import Vocabulary
    from caffec.export.onnx import Export
    from caffec.runtime.net import Net


def layers_flag(default: str) -> Flag:
    return Flag("layers", default, "the layer types to write: bvlc, all, or types between commas, as in bvlc,Permute")


@action(
    "export",
    "write a trained net as ONNX, or as Caffe files with BatchNorm and Scale folded",
    Argument("net", "a net's prototxt"),
    flags.WEIGHTS,
    Flag("output", "", "OUT.onnx; or OUT.prototxt or OUT.caffemodel, to write both", short="o", required=True),
    layers_flag("all"),
    Flag("free-size", None, "leave ONNX's height and width free; if not given, only in plain nets", type=bool),
    *flags.STATE,
    SHAPE,
    flags.OUTPUTS,
)
def export(args: argparse.Namespace) -> None:
    from caffec.api.nets import open_plan
    from caffec.api.planning import draft_plan
    from caffec.compiler.rewrites.spelling import Vocabulary
    from caffec.runtime.loading import assign_weights, read_weight_files

    as_onnx = suffix_of(args.output, ".onnx", ".prototxt", ".caffemodel") == ".onnx"
    if as_onnx and args.layers != "all":
        raise Diagnostic("usage", "--layers is for Caffe files, not for ONNX")
    if args.free_size and not as_onnx:
        raise Diagnostic("usage", "--free-size is for ONNX, not for Caffe files")
    vocabulary, output = Vocabulary.of(flags.names(args.layers)), Path(args.output)
    targets = [output] if as_onnx else [output.with_suffix(".prototxt"), output.with_suffix(".caffemodel")]
    refuse_to_overwrite(targets, [args.net, args.weights, *map(str.strip, flags.names(args.weights))])
    plan = draft_plan(
        args.net,
        Options(),
        phase=TEST,
        stages=args.stage,
        level=args.level,
        shapes=dict(args.shape),
        outputs=args.outputs,
    )
    with contextlib.closing(open_plan(plan, TEST, plan.options)) as net:
        if net.info.params and not args.weights:
            raise Diagnostic("no-weights", "an export needs trained weights", help="add --weights MODEL.caffemodel")
        assign_weights(net, read_weight_files(args.weights), complete=True)
        if as_onnx:
            _write_onnx(net, output, False if args.shape and args.free_size is None else args.free_size)
        else:
            _write_caffe(net, vocabulary, *targets)


def _write_onnx(net: Net, path: Path, free_size: bool | None) -> None:
    from caffec.export.extras import require
    from caffec.export.onnx import check_export, export_onnx
    from caffec.formats.atomic import replacing

    require("onnx", "onnx")
    export = export_onnx(net)
    if export.fixed_because:
        warn(Diagnostic("fixed-batch", f"the export has no free batch axis: {export.fixed_because}"))
    if free_size or importlib.util.find_spec("onnxruntime"):
        freed = None if free_size is False else _with_free_size(net, export, is_required=bool(free_size))
        export, error = freed or (export, check_export(net, export))
        logger.info("ONNX Runtime gives caffec's outputs to within %.1e", error)
    else:
        advice = 'pip install "caffec[onnx]"'
        warn(Diagnostic("unchecked-export", "without ONNX Runtime the export is not checked", help=advice))
    with replacing(path) as temporary:
        temporary.write_bytes(export.model().SerializeToString())
    inputs, outputs = (", ".join(map(quoted, names)) for names in (export.inputs, export.outputs))
    logger.info("Wrote %s, with inputs %s and outputs %s", path, inputs, outputs)


def _with_free_size(net: Net, fixed: Export, is_required: bool) -> tuple[Export, float] | None:
    """The export and its error, checked at several sizes."""
    from caffec.export.onnx import SizeIsFixed, check_export, export_any_size

    try:
        export = export_any_size(net, fixed.batch)
        if not (export.is_plain or is_required):
            logger.info("The height and width are fixed, as OpenCV 4 needs for this net; --free-size frees them")
            return None
        error = check_export(net, export)
    except (SizeIsFixed, Diagnostic) as obstacle:
        if not is_required:
            return None
        if isinstance(obstacle, Diagnostic):
            raise
        message = f"the export can have no free height and width: {obstacle}"
        raise Diagnostic("fixed-size", message, help="choose them with --shape") from None
    logger.info("The height and width are free")
    return export, error


def _write_caffe(net: Net, vocabulary: Vocabulary, prototxt: Path, caffemodel: Path) -> None:
    from caffec.export.caffe_files import check_folded, fold_net, respell_net

    folded = respell_net(net, fold_net(net), vocabulary)
    logger.info("The folded net gives the original's outputs to within %.1e", check_folded(net, folded))
    folded.write(prototxt, caffemodel)
    logger.info("Wrote %s and %s, with %d layers folded away", prototxt, caffemodel, len(folded.removed))
