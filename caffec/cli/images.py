"""What the commands that read images share: flags that say how a net wants them, and a progress bar."""

from __future__ import annotations

import argparse
import os
import sys
from collections.abc import Iterable, Iterator
from fractions import Fraction
from typing import TYPE_CHECKING, TypeVar

from caffec.cli.actions import Flag

if TYPE_CHECKING:
    from caffec.ir.net import Layer
    from caffec.runtime.data.preprocessing import Preprocessing

T = TypeVar("T")


def numbers(word: str) -> list[float]:
    """Between commas. A fraction, such as 1/255 or 1/127.5, is a number too."""
    try:
        ratios = (part.partition("/") for part in word.split(","))
        return [float(Fraction(above) / Fraction(below if slash else 1)) for above, slash, below in ratios]
    except (ValueError, ArithmeticError):
        raise argparse.ArgumentTypeError(f"write numbers between commas, not {word}") from None


def _mean(word: str) -> list[float] | str:
    return word if os.path.exists(word) or any(map(str.isalpha, word.replace("e", ""))) else numbers(word)


PREPROCESSING = (
    Flag("mean", None, "subtracted from pixels of 0 to 255: 104,117,123, a .binaryproto or a .npy", type=_mean),
    Flag("scale", None, "then multiplies them: one number, such as 1/255, or one for each channel", type=numbers),
    Flag("channel_order", None, "of the net and --mean; BGR if not given", type=str.upper, choices=("BGR", "RGB")),
    Flag("train_net", "", "take the mean, scale and crop from this net's transform_param", metavar="NET"),
)


def preprocessing(args: argparse.Namespace, data_layer: Layer | None = None) -> Preprocessing:
    """From the `PREPROCESSING` flags, and for the rest from the data layer of `--train_net`, or else this one."""
    from caffec.api.image_nets import read_data_layer
    from caffec.runtime.data.preprocessing import Preprocessing

    layer = read_data_layer(args.train_net, args.level, args.stage) if args.train_net else data_layer
    return Preprocessing.choose(layer, args.mean, args.scale, args.channel_order)


def progress(items: Iterable[T], total: int | None) -> Iterator[T]:
    """With a bar, on a terminal."""
    if not sys.stderr.isatty():
        yield from items
        return
    from tqdm import tqdm

    yield from tqdm(items, total=total, unit=" images", leave=False)
