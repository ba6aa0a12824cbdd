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
            _write_onnx(net, output)
        else:
            _write_caffe(net, vocabulary, *targets)


def _write_onnx(net: Net, path: Path) -> None:
    from caffec.export.extras import require
    from caffec.export.onnx import check_export, export_onnx
    from caffec.formats.atomic import replacing

    require("onnx", "onnx")
    export = export_onnx(net)
    if export.fixed_because:
        warn(Diagnostic("fixed-batch", f"the export has no free batch axis: {export.fixed_because}"))
    if importlib.util.find_spec("onnxruntime"):
        logger.info("ONNX Runtime gives caffec's outputs to within %.1e", check_export(net, export))
    else:
        advice = 'pip install "caffec[onnx]"'
        warn(Diagnostic("unchecked-export", "without ONNX Runtime the export is not checked", help=advice))
    with replacing(path) as temporary:
        temporary.write_bytes(export.model().SerializeToString())
    inputs, outputs = (", ".join(map(quoted, names)) for names in (export.inputs, export.outputs))
    logger.info("Wrote %s, with inputs %s and outputs %s", path, inputs, outputs)


def _write_caffe(net: Net, vocabulary: Vocabulary, prototxt: Path, caffemodel: Path) -> None:
    from caffec.export.caffe_files import check_folded, fold_net, respell_net

    folded = respell_net(net, fold_net(net), vocabulary)
    logger.info("The folded net gives the original's outputs to within %.1e", check_folded(net, folded))
    folded.write(prototxt, caffemodel)
    logger.info("Wrote %s and %s, with %d layers folded away", prototxt, caffemodel, len(folded.removed))
