"""`caffec export`."""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import importlib.util
from pathlib import Path
from typing import TYPE_CHECKING

from caffec.cli import flags
from caffec.cli.actions import Argument, Flag, action
from caffec.cli.compile import CALIBRATION, SHAPE, TARGET, samples
from caffec.cli.outputs import refuse_to_overwrite, suffix_of
from caffec.diagnostics import Diagnostic, quoted, warn
from caffec.ir.net import TEST
from caffec.ir.options import Options
from caffec.log import logger

if TYPE_CHECKING:
    from caffec.compiler.rewrites.spelling import Vocabulary
    from caffec.export.onnx import Export
    from caffec.formats.plan import Plan
    from caffec.runtime.net import Net


def layers_flag(default: str) -> Flag:
    return Flag("layers", default, "the layer types to write: bvlc, all, or types between commas, as in bvlc,Permute")


_ONNX, _CAFFE, _OBJECT = "ONNX", "Caffe files", "object files"
_FORMATS = {".onnx": _ONNX, ".prototxt": _CAFFE, ".caffemodel": _CAFFE, ".o": _OBJECT, ".obj": _OBJECT}
_OWN_FLAGS = {
    _CAFFE: [layers_flag("all")],
    _ONNX: [Flag("free-size", None, "leave ONNX's height and width free; if not given, only in plain nets", type=bool)],
    _OBJECT: [
        TARGET,
        Flag("threads", None, "the most threads that an object file runs on; 16 if not given", type=flags.count),
        Flag("precision", None, "int8 makes an object file smaller and faster", choices=("exact", "int8")),
        *CALIBRATION,
    ],
}


@action(
    "export",
    "write a trained net as ONNX, as an object file for C, or as Caffe files with BatchNorm and Scale folded",
    Argument("net", "a net's prototxt; for an object file, also a plan"),
    flags.WEIGHTS,
    Flag("output", "", "OUT.onnx; OUT.o, with OUT.h; or OUT.prototxt, with OUT.caffemodel", short="o", required=True),
    *(flag for own in _OWN_FLAGS.values() for flag in own),
    *flags.STATE,
    SHAPE,
    flags.OUTPUTS,
)
def export(args: argparse.Namespace) -> None:
    from caffec.api.nets import open_plan
    from caffec.compiler.rewrites.spelling import Vocabulary

    kind, output = _FORMATS[suffix_of(args.output, *_FORMATS)], Path(args.output)
    for other, own in _OWN_FLAGS.items():
        for flag in own:
            if other != kind and getattr(args, flag.key) not in (flag.default, False):
                raise Diagnostic("usage", f"--{flag.name} is for {other}, not for {kind}")
    vocabulary = Vocabulary.of(flags.names(args.layers))
    suffixes = {_ONNX: [output.suffix], _CAFFE: [".prototxt", ".caffemodel"], _OBJECT: [output.suffix, ".h"]}[kind]
    targets = [output.with_suffix(suffix) for suffix in suffixes]
    refuse_to_overwrite(targets, [args.net, args.weights, *map(str.strip, flags.names(args.weights))])
    if kind == _OBJECT:
        _write_object(args, output)
        return
    plan = _draft(args, Options())
    with contextlib.closing(open_plan(plan, TEST, plan.options)) as net:
        _assign_weights(net, plan)
        if kind == _ONNX:
            _write_onnx(net, output, False if args.shape and args.free_size is None else args.free_size)
        else:
            _write_caffe(net, vocabulary, *targets)


def _draft(args: argparse.Namespace, options: Options) -> Plan:
    from caffec.api.planning import draft_plan
    from caffec.runtime.loading import read_weight_files

    plan = draft_plan(
        args.net,
        options,
        phase=TEST,
        stages=args.stage,
        level=args.level,
        shapes=dict(args.shape),
        outputs=args.outputs,
    )
    plan.weights = read_weight_files(args.weights)
    return plan


def _assign_weights(net: Net, plan: Plan) -> None:
    from caffec.runtime.loading import assign_weights

    if net.info.params and not plan.weights:
        raise Diagnostic("no-weights", "an export needs trained weights", help="add --weights MODEL.caffemodel")
    assign_weights(net, plan.weights, complete=True)


def _write_object(args: argparse.Namespace, path: Path) -> None:
    from caffec.api.nets import open_plan
    from caffec.api.planning import calibrate_plan, check_calibration
    from caffec.export import c_object
    from caffec.formats.plan import is_plan
    from caffec.log import quiet

    c_object.check_names(path)
    if is_plan(args.net):
        plan = _stored_plan(args)
    else:
        given, precision = samples(args, args.net), args.precision or "exact"
        check_calibration(precision, given)
        plan = _draft(args, Options(precision=precision, scales=given and (), target=args.target))
        if given:
            with quiet(), contextlib.closing(open_plan(plan, TEST, plan.options)) as net:
                c_object.check_layers(net)
            calibrate_plan(plan, given)
    with contextlib.closing(open_plan(plan, TEST, c_object.object_options(plan.options))) as net:
        c_object.check_layers(net)
        _assign_weights(net, plan)
        written = c_object.export_object(net, path, args.threads or c_object.DEFAULT_MAX_THREADS)
    inputs, outputs = (", ".join(map(quoted, names)) for names in (written.inputs, written.outputs))
    logger.info("Wrote %s and %s, for %s", path, path.with_suffix(".h"), written.target.name)
    logger.info("%s_run takes %s and gives %s", written.prefix, inputs or "nothing", outputs)


def _stored_plan(args: argparse.Namespace) -> Plan:
    from caffec.api.planning import read_plan
    from caffec.formats.plan import check_weights_may_change
    from caffec.runtime.loading import read_weight_files

    plan = read_plan(args.net)
    differs = args.calibrate or args.precision not in (None, plan.options.precision)
    if differs or args.stage or args.level is not None or args.shape or args.outputs:
        raise Diagnostic(
            "usage", "a plan's precision, stages, level, shapes and outputs are chosen when it is compiled"
        )
    if args.weights:
        check_weights_may_change(plan.options)
        plan.weights = read_weight_files(args.weights)
    # Its programs call Python for host layers, and may be for another target.
    return dataclasses.replace(plan, options=dataclasses.replace(plan.options, target=args.target), compiled={})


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
