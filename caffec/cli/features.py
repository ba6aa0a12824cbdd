"""Caffe's `extract_features`."""

import argparse
import contextlib
import os

from caffec.cli import flags
from caffec.cli.actions import Argument, action
from caffec.diagnostics import Diagnostic, quoted
from caffec.ir.options import Options
from caffec.log import logger

_DATUM_AXES = 3


@action(
    "extract_features",
    "run a net on its data and store blobs in databases, one record for each item",
    Argument("weights", "the caffemodel"),
    Argument("net", "the net's prototxt"),
    Argument("blobs", "the blobs to store, between commas", type=flags.names),
    Argument("databases", "a new database for each blob, between commas", type=flags.names),
    Argument("batches", "the number of batches", type=flags.count),
    Argument("backend", "lmdb or leveldb"),
    Argument("device", "CPU or GPU", optional=True, default="CPU", type=str.upper, choices=("CPU", "GPU")),
    Argument("id", "the GPU's number", optional=True, default=0, type=int),
)
def extract_features(args: argparse.Namespace) -> None:
    from caffec import proto
    from caffec.api.nets import open_trained
    from caffec.api.planning import draft_plan
    from caffec.formats.atomic import all_or_none
    from caffec.runtime.data.writer import create_database

    if not args.blobs or len(args.blobs) != len(set(map(os.path.abspath, args.databases))):
        raise Diagnostic("usage", "each blob needs a database of its own", help="list as many of one as of the other")
    options = Options("cuda" if args.device == "GPU" else "cpu", gpu=args.id)
    net = open_trained(draft_plan(args.net, options, phase="TEST"), "TEST", options, args.weights, {})
    with contextlib.closing(net), contextlib.ExitStack() as stack:
        writers = [stack.enter_context(create_database(path, args.backend)) for path in args.databases]
        logger.info("Extracting Features")
        for _ in range(args.batches):
            blobs = net.forward(observe=args.blobs).blobs
            for name, writer in zip(args.blobs, writers, strict=True):
                if blobs[name].ndim > _DATUM_AXES + 1:
                    raise Diagnostic("bad-blob", f"blob {quoted(name)} has more axes than a Datum can hold")
                count, channels, height, width = (*blobs[name].shape, 1, 1, 1, 1)[: _DATUM_AXES + 1]
                for item in blobs[name].reshape(count, channels * height * width).tolist():
                    datum = proto.new("Datum", channels=channels, height=height, width=width, float_data=item)
                    writer.put(f"{writer.count:010d}", datum.SerializeToString())
        with all_or_none():
            stack.close()
    for name, writer in zip(args.blobs, writers, strict=True):
        logger.info("Extracted features of %d query images for feature blob %s", writer.count, name)
    logger.info("Successfully extracted the features!")
