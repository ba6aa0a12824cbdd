"""The SSD fork's tools for data sets with boxes."""

import argparse
import re
from pathlib import PurePath

import numpy as np

from caffec.cli.actions import Argument, Flag, action
from caffec.cli.datasets import IMAGE_SET, encoded_file, readable_images, resize_target, store_images
from caffec.diagnostics import Diagnostic, Span, quoted
from caffec.formats.atomic import replacing
from caffec.ir.types import Array, Shape
from caffec.layers.forks.ssd.label_files import bad_line, read_label_map, read_lines
from caffec.log import logger
from caffec.proto import new, to_text
from caffec.runtime.data.annotations import Annotation, AnnotationReader
from caffec.runtime.data.images import MAX_SIDE, Color, decode_image, rescale, resize
from caffec.runtime.data.lists import AnnotatedImageList, ImageList, ListedImage

_LABEL = re.compile(r"-?[0-9]{1,9}")


@action(
    "create_label_map",
    "make SSD's label map from a list of class names",
    Argument("names", "a text file with a name, and optionally a label and a name to display, on each line"),
    Argument("out", "the label map to write"),
    Flag("include_background", False, "add the class none_of_the_above, with label 0"),
    Flag("delimiter", " ", "the characters that separate a line's fields"),
)
def create_label_map(args: argparse.Namespace) -> None:
    label_map = new("LabelMap")
    if args.include_background:
        label_map.item.add(name="none_of_the_above", label=0, display_name="background")
    separator = f"[{re.escape(args.delimiter)}]+" if args.delimiter else "\n"
    lines = [
        ([*filter(None, map(str.strip, re.split(separator, line)))], span) for line, span in read_lines(args.names)
    ]
    if not lines:
        raise Diagnostic("empty-list", f"the list of classes {quoted(args.names)} is empty")
    for fields, span in lines:
        _check_class_line(fields, span, len(lines[0][0]))
        label = int(fields[1]) if fields[1:] else len(label_map.item)
        label_map.item.add(name=fields[0], label=label, display_name=fields[2] if fields[2:] else fields[0])
    with replacing(args.out) as file:
        file.write_text(to_text(label_map), encoding="utf-8", newline="\n")


def _check_class_line(fields: list[str], span: Span, count: int) -> None:
    if not all(field.isprintable() for field in fields):
        raise bad_line(span, "plain UTF-8 text; if it has tabs between its fields, give one as --delimiter")
    if len(fields) != count or not 1 <= count <= 3 or not all(map(_LABEL.fullmatch, fields[1:2])):
        problem = bad_line(span, "NAME, NAME LABEL or NAME LABEL DISPLAY_NAME, in the form of the first line")
        problem.help = "if a name has spaces, give another --delimiter, such as a comma"
        raise problem


@action(
    "get_image_size",
    "list the names and sizes of images, for SSD's name_size_file",
    *IMAGE_SET[:1],
    Argument("list", "the list that convert_annoset is given"),
    Argument("out", "the text file to write"),
    Flag("name_id_file", "", "a file with an image's name and a number on each line, to write in place of the name"),
)
def get_image_size(args: argparse.Namespace) -> None:
    images = AnnotatedImageList(args.list, args.root)
    logger.info("A total of %d images.", len(images.entries))
    numbers = {}
    for line, span in read_lines(args.name_id_file) if args.name_id_file else ():
        *name, number = line.rsplit(None, 1)
        if not (name and number.isdecimal()) or name[0] in numbers:
            raise bad_line(span, "a new image's name and its number")
        numbers[name[0]] = number.lstrip("0") or "0"
    with replacing(args.out) as file, file.open("w", encoding="utf-8", errors="surrogateescape", newline="\n") as out:
        # The images that convert_annoset skips are skipped here too, so the lines stay those of the records.
        for _, entry, _, pixels in readable_images(args, images, images.entries, Color.BGR):
            stem = PurePath(entry.path).stem
            if args.name_id_file and stem not in numbers:
                raise Diagnostic("bad-list", f"{quoted(args.name_id_file)} has no number for {quoted(stem)}")
            print(numbers.get(stem, stem), *pixels.shape[:2], file=out)


@action(
    "convert_annoset",
    "make a database for SSD from a list of images and their annotation files",
    *IMAGE_SET,
    Flag("anno_type", "classification", "what follows each image in the list", choices=("classification", "detection")),
    Flag("label_type", "xml", "the format of the annotation files", choices=("xml", "json", "txt")),
    Flag("label_map_file", "", "the label map, which gives each class name its label"),
    Flag("check_label", False, "fail if the label map has a name twice"),
    Flag("min_dim", 0, "enlarge images whose shorter side is below this"),
    Flag("max_dim", 0, "shrink images whose longer side is above this"),
)
def convert_annoset(args: argparse.Namespace) -> None:
    size = resize_target(args)
    if args.min_dim > MAX_SIDE:
        raise Diagnostic("bad-resize", f"cannot resize to more than {MAX_SIDE} pixels a side")
    detects = args.anno_type == "detection"
    reader = AnnotationReader(args.label_type, _labels(args)) if detects else None
    images = (AnnotatedImageList if detects else ImageList)(args.list, args.root)

    def convert(entry: ListedImage, file: bytes, pixels: Array) -> tuple[bytes, Shape]:
        record, is_intact = new("AnnotatedDatum"), True
        if reader:
            annotation = reader.read(images.resolve(entry.annotation), entry.path)
            pixels, is_intact = _as_annotated(annotation, file, pixels, images.name(entry))
            annotation.store(record, *pixels.shape[:2])
            record.type = record.BBOX
        resized = _resized(args, size, pixels)
        datum, stored = (
            record.datum,
            encoded_file(args, entry, resized, file if is_intact and resized is pixels else None),
        )
        datum.height, datum.width, datum.channels = resized.shape
        datum.data = stored or resized.transpose(2, 0, 1).tobytes()
        datum.label, datum.encoded = entry.label, bool(stored)
        return record.SerializeToString(), resized.shape

    store_images(args, images, convert)


def _labels(args: argparse.Namespace) -> dict[str, int]:
    if not args.label_map_file:
        if args.label_type == "txt":
            return {}
        raise Diagnostic("usage", "detection needs a --label_map_file", help="create_label_map makes one")
    labels: dict[str, int] = {}
    for name, label in read_label_map(args.label_map_file):
        if args.check_label and name in labels:
            raise Diagnostic("bad-label-map", f"{quoted(args.label_map_file)} has the name {quoted(name)} twice")
        labels[name] = label
    return labels


def _as_annotated(annotation: Annotation, file: bytes, pixels: Array, name: str) -> tuple[Array, bool]:
    """The pixels that the boxes were drawn on, and whether AnnotatedData would get those from the file itself.

    `pixels` has been turned by a photograph's EXIF orientation, but AnnotatedData turns no image. Only a size with
    its sides exchanged shows that the labelling tool did not turn it either.
    """
    if b"Exif\0" not in file:
        return pixels, True
    unturned = decode_image(file, name, Color.BGR if pixels.shape[2] == 3 else Color.GRAY, turn=False)
    if np.array_equal(unturned, pixels):
        return pixels, True
    # The orientation is dropped either way, since force_color would apply it.
    return unturned if annotation.size == unturned.shape[:2] != pixels.shape[:2] else pixels, False


def _resized(args: argparse.Namespace, size: tuple[int, int] | None, pixels: Array) -> Array:
    if args.min_dim <= 0 and args.max_dim <= 0:
        return resize(pixels, *size) if size else pixels
    shorter, longer = np.sort(np.array(pixels.shape[:2], np.float32))
    factor = max(np.float32(args.min_dim) / shorter, np.float32(1))
    if 0 < args.max_dim < int(factor * longer):
        factor = np.float32(args.max_dim) / longer
    if shorter * factor <= 0.5:
        height, width = (max(1, round(side * float(factor))) for side in pixels.shape[:2])
        return resize(pixels, height, width)
    return pixels if factor == 1 else rescale(pixels, float(factor))
