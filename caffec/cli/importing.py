"""`caffec import`."""

import argparse
from pathlib import Path

from caffec.cli import flags
from caffec.cli.actions import Argument, Flag, action
from caffec.cli.compile import SHAPE
from caffec.cli.export import layers_flag
from caffec.cli.outputs import refuse_to_overwrite, suffix_of
from caffec.diagnostics import Diagnostic, quoted, warn
from caffec.ir.options import Options
from caffec.log import logger


@action(
    "import",
    "write an ONNX model as Caffe files",
    Argument("model", "an ONNX file"),
    Flag("output", "", "OUT.prototxt or OUT.caffemodel, to write both", short="o", required=True),
    layers_flag("bvlc"),
    Flag("outputs", (), "the tensors to end at, between commas; the model's own if not given", type=flags.names),
    SHAPE,
)
def import_model(args: argparse.Namespace) -> None:
    from caffec.compiler.rewrites.spelling import Vocabulary
    from caffec.export.caffe_files import CaffeFiles
    from caffec.export.comparison import check_runs
    from caffec.export.extras import require

    suffix_of(args.output, ".prototxt", ".caffemodel")
    targets = [Path(args.output).with_suffix(suffix) for suffix in (".prototxt", ".caffemodel")]
    refuse_to_overwrite(targets, [args.model])
    vocabulary = Vocabulary.of(flags.names(args.layers))
    require("onnx", "onnx")
    require("onnxruntime", "onnx")
    from caffec.importers.onnx import convert, larger_batch_runs, read_model, sample_runs

    model = read_model(args.model, dict(args.shape), args.outputs)
    files = CaffeFiles(Path(args.output).stem, convert(model, vocabulary))
    with files.opened(Options()) as net:
        logger.info("The net gives the model's outputs to within %.1e", check_runs(net, sample_runs(model)))
        try:
            check_runs(net, larger_batch_runs(model))
        except Diagnostic:
            message = "the net is right only at the batch size that it declares, although the model takes others"
            warn(Diagnostic("fixed-batch", message, help="choose the batch size with --shape"))
    files.write(*targets)
    inputs, outputs = (", ".join(quoted(x.name) for x in ends) for ends in (model.graph.input, model.graph.output))
    logger.info("Wrote %s and %s, with inputs %s and outputs %s", *targets, inputs, outputs)
