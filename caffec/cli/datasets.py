"""Caffe's tools for making databases and their mean images."""

import argparse
import dataclasses
import os
import sys
from collections.abc import Callable, Iterator

import numpy as np

from caffec.cli.actions import Argument, Flag, action
from caffec.cli.images import progress
from caffec.diagnostics import Diagnostic, quoted, warn
from caffec.formats.atomic import all_or_none, replacing
from caffec.ir.types import Array, Shape, shape_text
from caffec.log import logger
from caffec.proto import message_class
from caffec.runtime.data import datums
from caffec.runtime.data.cifar import read_cifar
from caffec.runtime.data.databases import DatabaseReader
from caffec.runtime.data.draws import Purpose, draw, permutation
from caffec.runtime.data.idx import read_idx
from caffec.runtime.data.images import MAX_SIDE, Color, encode_image, resize
from caffec.runtime.data.lists import ImageList, ListedImage
from caffec.runtime.data.writer import DatabaseWriter, create_database

_CIFAR_BATCHES = 5
_IDX_FILES = (
    Argument("images", "the idx3 file of images, which may be gzipped"),
    Argument("labels", "the idx1 file of labels, which may be gzipped"),
)
_NEW_DATABASE = Argument("db", "the database to create")
_BACKEND = Flag("backend", "lmdb", "the database's format", choices=("lmdb", "leveldb"))


def _log_processed(count: int) -> None:
    logger.info("Processed %d files.", count)


def _log_every(interval: int, count: int) -> None:
    """On a terminal the bar shows this, and a log line would break it."""
    if count % interval == 0 and not sys.stderr.isatty():
        _log_processed(count)


def _log_last(interval: int, count: int) -> None:
    if count % interval or sys.stderr.isatty():
        _log_processed(count)


def _check_same_shape(name: str, shape: Shape, first: Shape, help: str) -> None:
    if shape != first:
        message = f"{name} is {shape_text(shape)}, but those before it are {shape_text(first)}"
        raise Diagnostic("mixed-sizes", message, help=help)


IMAGE_SET = (
    Argument("root", "the folder that the listed paths start from"),
    Argument("list", "a text file with an image's path and its label on each line"),
    _NEW_DATABASE,
    Flag("resize_height", 0, "the height to resize to"),
    Flag("resize_width", 0, "the width to resize to"),
    Flag("gray", False, "store one channel, not three"),
    Flag("shuffle", False, "store the images in a random order"),
    Flag("check_size", False, "fail if the images differ in size"),
    Flag("encoded", False, "store image files, not pixels"),
    Flag("encode_type", "", "the format of stored files, such as png or jpg; implies --encoded"),
    _BACKEND,
)


@action("convert_imageset", "make a database from a list of images and labels", *IMAGE_SET)
def convert_imageset(args: argparse.Namespace) -> None:
    size = resize_target(args)

    def convert(entry: ListedImage, file: bytes, pixels: Array) -> tuple[bytes, Shape]:
        pixels = resize(pixels, *size) if size else pixels
        if stored := encoded_file(args, entry, pixels, None if size else file):
            return datums.serialize_encoded(stored, entry.label), pixels.shape
        return datums.serialize_array(pixels.transpose(2, 0, 1), label=entry.label, encoded=False), pixels.shape

    store_images(args, ImageList(args.list, args.root), convert)


def store_images(
    args: argparse.Namespace, images: ImageList, convert: Callable[[ListedImage, bytes, Array], tuple[bytes, Shape]]
) -> None:
    """`convert` is given an image's file and pixels, and gives its record and the shape of the pixels in that."""
    entries = images.entries
    if args.shuffle:
        logger.info("Shuffling data")
        entries = [entries[place] for place in permutation(0, Purpose.RECORD_ORDER, len(entries)).tolist()]
    logger.info("A total of %d images.", len(entries))
    if args.encode_type and not args.encoded:
        logger.info("encode_type specified, assuming encoded=true.")

    first_shape, color = None, Color.GRAY if args.gray else Color.BGR
    with create_database(args.db, args.backend) as database:
        for place, entry, file, pixels in readable_images(args, images, entries, color):
            record, shape = convert(entry, file, pixels)
            first_shape = first_shape or shape
            if args.check_size:
                help = "give --resize_height and --resize_width"
                _check_same_shape(images.name(entry), shape[:2], first_shape[:2], help)
            database.put(f"{place:08d}_{entry.path}", record)


def readable_images(
    args: argparse.Namespace, images: ImageList, entries: list[ListedImage], color: Color
) -> Iterator[tuple[int, ListedImage, bytes, Array]]:
    """Each one's place among the entries, its entry, its file and its pixels. This logs the progress."""
    count = 0
    for place, entry in enumerate(progress(entries, len(entries))):
        try:
            file, pixels = images.read(entry, color)
        except Diagnostic as problem:
            if problem.code == "no-opencv":
                raise
            # Scraped data sets have a few broken files, and their users count on Caffe skipping them.
            warn(problem)
            continue
        yield place, entry, file, pixels
        count += 1
        _log_every(1000, count)
    if not count:
        message = f"none of the images in {quoted(args.list)} could be read"
        raise Diagnostic("no-images", message, help=f"check the root folder, {quoted(args.root)}")
    _log_last(1000, count)
    if count < len(entries):
        skipped = len(entries) - count
        warn(Diagnostic("skipped-images", f"{skipped} of {len(entries)} images were unreadable and left out"))


def resize_target(args: argparse.Namespace) -> tuple[int, int] | None:
    size = (args.resize_height, args.resize_width)
    if max(size) > MAX_SIDE:
        raise Diagnostic("bad-resize", f"cannot resize to more than {MAX_SIDE} pixels a side")
    if min(size) > 0:
        return size
    if max(size) > 0:
        warn(Diagnostic("ignored-flag", "not resizing: that needs both --resize_height and --resize_width"))
    return None


def encoded_file(args: argparse.Namespace, entry: ListedImage, pixels: Array, file: bytes | None) -> bytes | None:
    """The file to store, or None to store pixels. `file` is the image's own if it still has those pixels."""
    if not args.encoded and not args.encode_type:
        return None
    extension = os.path.splitext(entry.path)[1][1:].lower().replace("jpeg", "jpg")
    encoding = args.encode_type.lstrip(".").lower().replace("jpeg", "jpg") or extension
    return encode_image(pixels, encoding) if file is None or encoding != extension else file


@action("convert_mnist_data", "make a database from MNIST's idx files", *_IDX_FILES, _NEW_DATABASE, _BACKEND)
def convert_mnist_data(args: argparse.Namespace) -> None:
    images, labels = _read_mnist(args)
    with create_database(args.db, args.backend) as database:
        _log_sizes(images)
        for place, label in enumerate(progress(labels, len(labels))):
            database.put(f"{place:08d}", datums.serialize_array(images[place][None], label=label))
    _log_processed(database.count)


@action(
    "convert_mnist_siamese_data",
    "make a database of random pairs from MNIST's idx files, labelled 1 if they are of one class",
    *_IDX_FILES,
    _NEW_DATABASE,
    dataclasses.replace(_BACKEND, default="leveldb"),
)
def convert_mnist_siamese_data(args: argparse.Namespace) -> None:
    images, labels = _read_mnist(args)
    pairs = draw(0, Purpose.RECORD_ORDER, np.arange(2 * len(images)), len(images)).reshape(-1, 2).tolist()
    with create_database(args.db, args.backend) as database:
        _log_sizes(images)
        for place, (a, b) in enumerate(progress(pairs, len(pairs))):
            database.put(f"{place:08d}", datums.serialize_array(images[[a, b]], label=int(labels[a] == labels[b])))


def _read_mnist(args: argparse.Namespace) -> tuple[Array, list[int]]:
    images = read_idx(args.images, "image file", axes=3)
    labels = read_idx(args.labels, "label file", axes=1).tolist()
    if len(images) != len(labels):
        counts = f"{len(images)} images, but {quoted(args.labels)} has {len(labels)} labels"
        raise Diagnostic("bad-idx", f"{quoted(args.images)} has {counts}")
    return images, labels


def _log_sizes(images: Array) -> None:
    logger.info("A total of %d items.", len(images))
    logger.info("Rows: %d Cols: %d", *images.shape[1:])


@action(
    "convert_cifar_data",
    "make a training and a test database from CIFAR-10's binary batches",
    Argument("input", "the folder with data_batch_1.bin to data_batch_5.bin, and test_batch.bin"),
    Argument("output", "the folder in which to create cifar10_train_TYPE and cifar10_test_TYPE"),
    Argument("type", "lmdb or leveldb", choices=_BACKEND.choices),
)
def convert_cifar_data(args: argparse.Namespace) -> None:
    def add(database: DatabaseWriter, batch: str) -> None:
        for image, label in zip(*read_cifar(os.path.join(args.input, f"{batch}.bin")), strict=True):
            database.put(f"{database.count:05d}", datums.serialize_array(image, label=label))

    train, test = (os.path.join(args.output, f"cifar10_{part}_{args.type}") for part in ("train", "test"))
    with all_or_none(), create_database(train, args.type) as training, create_database(test, args.type) as testing:
        logger.info("Writing Training data")
        for number in range(1, _CIFAR_BATCHES + 1):
            logger.info("Training Batch %d", number)
            add(training, f"data_batch_{number}")
        logger.info("Writing Testing data")
        add(testing, "test_batch")


@action(
    "compute_image_mean",
    "average the images of a database",
    Argument("db", "the database to read"),
    Argument("out", "the .binaryproto file to write", optional=True),
    Flag("backend", "lmdb", "not needed: the format is detected", choices=_BACKEND.choices),
)
def compute_image_mean(args: argparse.Namespace) -> None:
    if args.out is None:
        mean = _mean_image(args.db)
    else:
        # Entered first, so that a bad path fails before hours of reading.
        with replacing(args.out) as file:
            mean = _mean_image(args.db)
            logger.info("Write to %s", args.out)
            # Scripts read a mean file's size from the four old fields.
            sizes = dict(zip(("channels", "height", "width"), mean.shape, strict=True))
            blob = message_class("BlobProto")(num=1, data=mean.ravel().tolist(), **sizes)
            file.write_bytes(blob.SerializeToString())
    logger.info("Number of channels: %d", len(mean))
    for channel, plane in enumerate(mean):
        logger.info("mean_value channel [%d]: %g", channel, plane.mean())


def _mean_image(path: str) -> Array:
    """The sum is in float64: Caffe's float32 starts dropping low bits after 65,000 images."""
    reader = DatabaseReader(path)
    total: Array = np.zeros(0)
    count = 0
    for record in progress(reader, reader.size):
        name = datums.record_name(record[0], path)
        [datum] = datums.parse_datums([record], path)
        image = datums.datum_array(datum, name)
        if not count:
            if datum.encoded:
                logger.info("Decoding Datum")
            logger.info("Starting iteration")
            total = np.zeros(image.shape)
        _check_same_shape(name, image.shape, total.shape, "convert with --resize_height and --resize_width")
        total += image
        count += 1
        _log_every(10000, count)
    _log_last(10000, count)
    return total / count
