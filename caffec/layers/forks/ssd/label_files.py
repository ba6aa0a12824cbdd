"""The two text files that describe an SSD data set: its label map, and its images' names and sizes."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from caffec import proto
from caffec.diagnostics import Diagnostic, Source, Span, quoted, unreadable_file
from caffec.grammar import parse_file
from caffec.ir.net import Layer
from caffec.proto import Message

_SIZE_LINE = re.compile(r"(.*\S)\s+([1-9][0-9]{0,8})\s+([1-9][0-9]{0,8})")


class ImageSize(NamedTuple):
    name: str
    height: int
    width: int


def read_text(path: str, span: Span | None = None) -> str:
    """`span` is where the path was written. Bytes that are not UTF-8 survive as surrogates."""
    try:
        return Path(path).read_text(encoding="utf-8-sig", errors="surrogateescape")
    except (OSError, ValueError) as error:
        raise unreadable_file(path, error, span) from None


def read_lines(path: str, span: Span | None = None) -> Iterator[tuple[str, Span]]:
    """Each line that is not blank, stripped, and where it is."""
    source = Source(path, read_text(path, span))
    for number, line in enumerate(source.text.split("\n"), 1):
        if line.strip():
            yield line.strip(), Span(source, number, 1, len(line))


def bad_line(span: Span, form: str) -> Diagnostic:
    return Diagnostic("bad-list", f"line {span.line} of {quoted(span.source.name)} is not {form}", span)


def read_image_sizes(path: str, span: Span | None) -> list[ImageSize]:
    """A `name_size_file`, as `get_image_size` writes it."""
    sizes = []
    for line, place in read_lines(path, span):
        if not (fields := _SIZE_LINE.fullmatch(line)):
            raise bad_line(place, "an image's name, height and width")
        sizes.append(ImageSize(fields[1], int(fields[2]), int(fields[3])))
    return sizes


def read_label_map(path: str) -> list[tuple[str, int]]:
    """The name and the label of each item."""
    return [(item.name, item.label) for item in parse_file(path, "LabelMap").message.item]


def check_resize(layer: Layer, owner: Message, *path: str) -> None:
    """Of the `resize_param` in `owner`, which says how to take boxes back to the images of a `name_size_file`."""
    resize = owner.resize_param
    if proto.enum_name(resize, "resize_mode") == "FIT_LARGE_SIZE_AND_PAD" and not (resize.height and resize.width):
        raise layer.problem("bad-resize", "needs a height and a width in resize_param", *path, "resize_param")
