"""`caffec draw` and `caffec plot`."""

import argparse
from pathlib import Path

from caffec.cli.actions import Argument, Flag, action
from caffec.cli.outputs import refuse_to_overwrite, suffix_of
from caffec.log import logger


@action(
    "draw",
    "draw a net as SVG or PNG",
    Argument("net", "a net's prototxt"),
    Argument("picture", "the same as --output, as Caffe's draw_net.py takes it", optional=True),
    Flag("output", "", "a .svg, .png or .dot file; NAME.svg in the working directory if not given", short="o"),
    Flag("rankdir", "TB", "the direction of the flow", choices=("TB", "BT", "LR", "RL")),
    Flag("phase", "ALL", "draw only the layers of TRAIN or of TEST"),
)
def draw(args: argparse.Namespace) -> None:
    from caffec.export.drawing import FORMATS, draw_net
    from caffec.export.inspection import read_leniently

    target = args.output or args.picture or f"{Path(args.net).stem}.svg"
    suffix = suffix_of(target, *(f".{name}" for name in FORMATS))
    refuse_to_overwrite([target], [args.net])
    net, _ = read_leniently(args.net)
    _write(target, draw_net(net.message, args.rankdir, suffix[1:], None if args.phase.upper() == "ALL" else args.phase))


@action(
    "plot",
    "plot loss, accuracy and learning rate from the logs of caffec or Caffe",
    Argument("logs", "one or more logs; a resumed run continues the one before it", repeat=True),
    Flag("output", "", "a .png, .svg or .csv file; NAME.png in the working directory if not given", short="o"),
)
def plot(args: argparse.Namespace) -> None:
    from caffec.export.logs import read_runs
    from caffec.export.plotting import plot_runs, tabulate_runs

    target = args.output or f"{Path(args.logs[0]).stem}.png"
    suffix = suffix_of(target, ".png", ".svg", ".csv")
    refuse_to_overwrite([target], args.logs)
    runs = read_runs(args.logs)
    _write(target, tabulate_runs(runs) if suffix == ".csv" else plot_runs(runs, suffix[1:]))


def _write(path: str, content: bytes) -> None:
    from caffec.formats.atomic import replacing

    with replacing(path) as temporary:
        temporary.write_bytes(content)
    logger.info("Wrote %s", path)
