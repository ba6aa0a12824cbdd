"""Turns serialized Datum records into arrays of (channels, height, width), and back."""

import ctypes
import math
from collections.abc import Sequence

import numpy as np
from google.protobuf.message import DecodeError

from caffec.diagnostics import Diagnostic, quoted
from caffec.formats import wire
from caffec.ir.types import Array, shape_text
from caffec.proto import Message, message_class, new
from caffec.runtime.data.databases import Record
from caffec.runtime.data.images import Color, decode_image
from caffec.runtime.data.loader import Workers
from caffec.system.names import decode_name

# One array where the records are alike, since that is far cheaper to transform.
Images = Array | Sequence[Array]

_LABEL = 5


def record_name(key: bytes, database: str) -> str:
    return f"record {quoted(decode_name(key))} of {quoted(database)}"


def parse_datums(records: Sequence[Record], database: str, kind: str = "Datum") -> list[Message]:
    parse = message_class(kind).FromString
    datums = []
    for key, value in records:
        try:
            datums.append(parse(value))
        except DecodeError:
            article = "an" if kind.startswith("A") else "a"
            raise Diagnostic("bad-record", f"{record_name(key, database)} is not {article} {kind}") from None
    return datums


def label_sequence(record: bytes) -> list[int]:
    """Every label of a Datum that parses. Protobuf keeps only the last."""
    fields = wire.fields(memoryview(record))
    return [ctypes.c_int32(each.integer).value for each in fields if (each.number, each.kind) == (_LABEL, wire.VARINT)]


def datum_array(datum: Message, name: str, color: Color = Color.AS_STORED) -> Array:
    if datum.encoded:
        return decode_image(datum.data, name, color).transpose(2, 0, 1)
    shape = (datum.channels, datum.height, datum.width)
    if min(shape) <= 0:
        raise Diagnostic(
            "bad-record",
            f"{name} has the shape {shape_text(shape)}",
            help="a Datum needs channels, height and width, or `encoded` set",
        )
    data = datum.data
    values = np.frombuffer(data, np.uint8) if data else np.array(datum.float_data[:], np.float32)
    if values.size != math.prod(shape):
        wide = bool(data) and values.size in (4 * math.prod(shape), 8 * math.prod(shape))
        raise Diagnostic(
            "bad-record",
            f"{name} holds {values.size} values, but its shape {shape_text(shape)} needs {math.prod(shape)}",
            help="`data` holds one byte per value; other numbers belong in `float_data`" if wide else None,
        )
    return values.reshape(shape)


def decode_records(
    records: Sequence[Record], database: str, color: Color, workers: Workers | None = None
) -> tuple[Images, list[int]]:
    """The images and labels of a batch."""
    datums = parse_datums(records, database)
    labels = [datum.label for datum in datums]
    layouts = {(datum.encoded, datum.channels, datum.height, datum.width) for datum in datums}
    encoded, *shape = layouts.pop()
    if not layouts and not encoded and min(shape) > 0:
        pixels = [datum.data for datum in datums]
        if set(map(len, pixels)) == {math.prod(shape)}:
            return np.frombuffer(b"".join(pixels), np.uint8).reshape(-1, *shape), labels
    named = [(datum, record_name(key, database)) for datum, (key, _) in zip(datums, records, strict=True)]
    return (workers or Workers()).map(lambda pair: datum_array(*pair, color), named), labels


def serialize_array(array: Array, **fields: int) -> bytes:
    """A Datum of (channels, height, width) values: bytes in `data`, anything else in `float_data`."""
    channels, height, width = array.shape
    datum = message_class("Datum")(channels=channels, height=height, width=width, **fields)
    if array.dtype == np.uint8:
        datum.data = array.tobytes()
    else:
        datum.float_data.extend(array.ravel().tolist())
    return bytes(datum.SerializeToString())


def serialize_encoded(image_file: bytes, label: int) -> bytes:
    datum = new("Datum")
    datum.data, datum.label, datum.encoded = image_file, label, True
    return bytes(datum.SerializeToString())
