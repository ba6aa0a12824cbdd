"""Protobuf's binary encoding, walked in place so that arrays are never copied or boxed."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterator
from typing import NamedTuple

VARINT, FIXED64, LENGTH, FIXED32 = 0, 1, 2, 5
FIXED_SIZES = {FIXED32: 4, FIXED64: 8}

# An encoded message, in pieces that are written one after another.
Chunks = list[bytes | memoryview]


class Malformed(Exception):
    """The bytes are not the message expected. The argument completes a sentence about the file."""


class Truncated(Malformed):
    def __init__(self) -> None:
        super().__init__("ends in the middle of a value")


class WireField(NamedTuple):
    """`integer` holds a varint and `data` anything else: for fixed sizes, a run of values with their tags."""

    number: int
    kind: int
    integer: int
    data: memoryview


def fields(message: memoryview) -> Iterator[WireField]:
    position = 0
    while position < len(message):
        start = position
        tag, position = read_varint(message, position)
        number, kind = tag >> 3, tag & 7
        if number == 0 or kind not in (VARINT, FIXED64, LENGTH, FIXED32):
            raise Malformed("holds bytes that are not protobuf")
        integer = 0
        if kind == VARINT:
            integer, position = read_varint(message, position)
            start = position
        elif kind == LENGTH:
            size, start = read_varint(message, position)
            position = start + size
        elif position - start == 1 and (run := _run_of(tag).match(message, start)):
            position = run.end()
        else:
            start, position = position - 1, position + FIXED_SIZES[kind]
        if position > len(message):
            raise Truncated
        yield WireField(number, kind, integer, message[start:position])


@functools.cache
def _run_of(tag: int) -> re.Pattern[bytes]:
    """Matches an unpacked array, where a one-byte tag precedes each value, at the speed of C."""
    return re.compile(b"(?:%s.{%d})++" % (re.escape(bytes([tag])), FIXED_SIZES[tag & 7]), re.DOTALL)


def read_varint(data: memoryview, position: int) -> tuple[int, int]:
    """An unsigned value, and the position after it."""
    value = 0
    for shift in range(0, 70, 7):
        if position >= len(data):
            raise Truncated
        byte = data[position]
        position += 1
        value |= (byte & 0x7F) << shift
        if byte < 0x80:
            return value, position
    raise Malformed("holds bytes that are not protobuf")


def text(data: memoryview) -> str:
    return str(data, "utf-8", "surrogateescape")


def varint(value: int) -> bytes:
    encoded = bytearray()
    while value >= 0x80:
        encoded.append(value & 0x7F | 0x80)
        value >>= 7
    encoded.append(value)
    return bytes(encoded)


def integer_field(number: int, value: int) -> Chunks:
    return [varint(number << 3 | VARINT) + varint(value)]


def text_field(number: int, value: str) -> Chunks:
    return nested_field(number, [value.encode(errors="surrogateescape")])


def nested_field(number: int, content: Chunks) -> Chunks:
    return [varint(number << 3 | LENGTH) + varint(sum(map(len, content))), *content]
