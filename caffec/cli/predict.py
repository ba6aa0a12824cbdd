"""`caffec predict`, and the `classification` program of Caffe's examples."""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import os
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, TextIO

from caffec.cli import flags, images
from caffec.cli.actions import ACTIONS, Argument, Flag, action
from caffec.cli.compile import SHAPE
from caffec.cli.outputs import refuse_to_overwrite, suffix_of
from caffec.diagnostics import Diagnostic, quoted, warn
from caffec.ir.net import TEST, LayerGraph
from caffec.ir.options import Options
from caffec.log import logger

if TYPE_CHECKING:
    from caffec.api.prediction import Prediction, Predictor
    from caffec.formats.plan import Plan
    from caffec.formats.weights import WeightsFile
    from caffec.ir.types import Shape
    from caffec.runtime.data.preprocessing import Preprocessing

_FORMATS = {".txt": "table", ".csv": "csv", ".json": "json"}


def _priors(word: str) -> list[list[float]]:
    return [images.numbers(part) for part in word.split("/")]


@action(
    "predict",
    "classify images, or find objects in them",
    Argument("net", "a deploy net, a training net or a plan"),
    Argument("images", "image files, and folders to search for them", repeat=True),
    flags.WEIGHTS,
    *images.PREPROCESSING,
    Flag("labels", "", "the classes' names: a file with one on each line, an SSD label map, or A,B,C"),
    Flag("top", None, "the most answers for an image; 5 classes or all boxes if not given", type=flags.count),
    Flag("threshold", None, "the least score; for boxes, 0.5 if not given", type=float),
    Flag("priors", None, "for an SSD without PriorBox: their sides for each map, as 16,32/64,128", type=_priors),
    Flag("output", "", "a .csv, .json or .txt file to write; if not given, print", short="o"),
    Flag("format", None, "of what is printed or written", choices=tuple(_FORMATS.values())),
    Flag("draw", "", "also draw the answers on copies of the images, in this folder", metavar="FOLDER"),
    flags.OUTPUTS,
    SHAPE,
    *flags.STATE,
    *flags.RUNNING,
)
def predict(args: argparse.Namespace) -> None:
    from caffec.api.answers import Limits
    from caffec.export.predictions import DRAWN_MARK, drawing
    from caffec.runtime.data.preprocessing import find_images

    format = args.format or (_FORMATS[suffix_of(args.output, *_FORMATS)] if args.output else "table")
    named = set(args.images)
    paths = [path for path in find_images(args.images) if path in named or DRAWN_MARK not in os.path.basename(path)]
    if not paths:
        raise Diagnostic("no-images", f"there are no images in {', '.join(map(quoted, args.images))}")
    read = [args.net, args.train_net, args.labels, str(args.mean), *flags.names(args.weights), *paths]
    refuse_to_overwrite([args.output], read)
    predictor, whole = _open(args, paths)
    with contextlib.closing(predictor.model), _output(args.output) as file:
        labels = _labels(args, predictor, whole)
        for line in [*predictor.reader.describe(), f"Answers: {predictor.decoder.describe()}"]:
            logger.info("%s", line)
        results = predictor.predict(paths, Limits(args.top, args.threshold))
        # Rows on the same terminal would break the bar, and show the progress themselves.
        predictions = _readable(results if file.isatty() else images.progress(results, len(paths)))
        predictions = drawing(predictions, labels, args.draw) if args.draw else predictions
        _write(file, format, predictions, labels, predictor.decoder.finds_boxes, paths)
    for target in filter(None, (args.output, args.draw)):
        logger.info("Wrote %s", target)


@action(
    "classification",
    "print an image's five best classes, as Caffe's C++ example does",
    Argument("net", "a deploy net"),
    Argument("weights", "its caffemodel"),
    Argument("mean", "a .binaryproto, whose channels' means are subtracted"),
    Argument("labels", "a text file with a class on each line"),
    Argument("image", "an image file"),
)
def classification(args: argparse.Namespace) -> None:
    from caffec.api.answers import Limits
    from caffec.runtime.data.preprocessing import Preprocessing

    same = ACTIONS.get("predict").parse(["--", args.net, args.image], "classification")
    same.weights, same.labels = args.weights, args.labels
    same.mean = Preprocessing.choose(mean=args.mean).mean.mean((1, 2))
    predictor, whole = _open(same, [args.image])
    with contextlib.closing(predictor.model):
        labels = _labels(same, predictor, whole)
        [prediction] = _readable(predictor.predict([args.image], Limits()))
    print(f"---------- Prediction for {args.image} ----------")
    for answer in prediction.answers:
        print(f'{answer.score:.4f} - "{labels.get(answer.label, "")}"')


def _open(args: argparse.Namespace, paths: Sequence[str]) -> tuple[Predictor, LayerGraph]:
    from caffec.api import image_nets
    from caffec.api.planning import draft_plan
    from caffec.api.prediction import Predictor
    from caffec.formats.plan import is_plan
    from caffec.runtime.loading import read_weight_files

    plan, whole = _read_plan(args) if is_plan(args.net) else (None, None)
    whole = whole or image_nets.read_layers(args.net, args.level, args.stage)
    files = read_weight_files(args.weights) or (plan.weights if plan else [])
    if not files:
        raise Diagnostic("no-weights", "a prediction needs trained weights", help="add --weights MODEL.caffemodel")
    layer = image_nets.data_layer(whole)
    settings, shapes = images.preprocessing(args, layer), (plan.shapes if plan else {}) | dict(args.shape)
    shape = shapes[layer.tops[0]][1:] if layer.tops[0] in shapes else _image_shape(whole, settings, files, paths)
    plan = plan or draft_plan(
        args.net,
        Options(),
        phase=whole.state.phase,
        stages=args.stage,
        level=args.level,
        shapes=shapes | {layer.tops[0]: (1, *shape)},
        outputs=args.outputs or image_nets.answer_blobs(whole),
    )
    plan.weights = files
    try:
        return Predictor(plan, whole, flags.run_options(args, plan.options), settings, shape, args.priors), whole
    except Diagnostic as problem:
        if problem.code == "weights-mismatch":
            problem.help = f"if the weights are this net's, give its input's size: --shape {layer.tops[0]}=1,C,H,W"
        raise


def _read_plan(args: argparse.Namespace) -> tuple[Plan, LayerGraph]:
    from caffec.api.planning import check_shape_names, read_plan
    from caffec.compiler.net.filter_layers import filter_layers

    if args.stage or args.level is not None or args.outputs:
        raise Diagnostic("usage", "a plan has its stages, level and outputs already", help="give the prototxt instead")
    plan = read_plan(args.net)
    check_shape_names(plan.net, dict(args.shape))
    return plan, filter_layers(plan.net, dataclasses.replace(plan.state(plan.phase_or_only(TEST)), outputs=()))


def _image_shape(net: LayerGraph, settings: Preprocessing, files: Sequence[WeightsFile], paths: Sequence[str]) -> Shape:
    from caffec.api import image_nets
    from caffec.runtime.data.preprocessing import read_image

    shape = image_nets.image_shape(net, settings, files)
    if len(shape) > 1:
        return shape
    for path in paths:
        with contextlib.suppress(Diagnostic):
            size = read_image(path).shape[:2]
            message = f"the net does not give its images' size, so that of {quoted(path)} is used"
            advice = f"give it, as in --shape {image_nets.data_layer(net).tops[0]}=1,{shape[0]},224,224"
            warn(Diagnostic("assumed-size", message, help=advice))
            return (*shape, *size)
    return (*shape, *read_image(paths[0]).shape[:2])


def _labels(args: argparse.Namespace, predictor: Predictor, net: LayerGraph) -> dict[int, str]:
    from caffec.api.labels import read_labels

    named = (layer.message.detection_output_param.save_output_param.label_map_file for layer in net.layers)
    source = args.labels or next(filter(os.path.isfile, named), "")
    logger.info("Labels: %s", f"from {quoted(source)}" if source else "none")
    return read_labels(source, predictor.decoder.classes, predictor.decoder.finds_boxes) if source else {}


@contextlib.contextmanager
def _output(path: str) -> Iterator[TextIO]:
    from caffec.formats.atomic import replacing

    if not path:
        yield sys.stdout
        return
    # A name that is not UTF-8 keeps its bytes, so that it still leads to its file.
    with replacing(path) as temporary, open(temporary, "w", -1, "utf-8", "surrogateescape", "") as file:
        yield file


def _readable(results: Iterable[Prediction | tuple[str, Diagnostic]]) -> Iterator[Prediction]:
    from caffec.api.prediction import Prediction

    good = bad = 0
    for result in results:
        if isinstance(result, Prediction):
            good += 1
            yield result
        else:
            bad += 1
            warn(result[1])
    if not good:
        raise Diagnostic("no-images", "none of the images could be read")
    if bad:
        warn(Diagnostic("skipped-images", f"{bad} of {good + bad} images were unreadable and left out"))


def _write(
    file: TextIO,
    format: str,
    predictions: Iterable[Prediction],
    labels: Mapping[int, str],
    boxes: bool,
    paths: Sequence[str],
) -> None:
    from caffec.export.predictions import write_csv, write_json, write_table

    if format == "csv":
        write_csv(file, predictions, labels, boxes)
    elif format == "json":
        write_json(file, predictions, labels)
    else:
        write_table(file, predictions, labels, boxes, max(map(len, paths)))
