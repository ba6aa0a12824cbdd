"""File names that are stored as bytes. `os.fsdecode` does the same, but on Windows refuses bytes that are not UTF-8."""

import sys


def decode_name(data: bytes) -> str:
    return data.decode(sys.getfilesystemencoding(), "surrogateescape")


def encode_name(name: str) -> bytes:
    return name.encode(sys.getfilesystemencoding(), "surrogateescape")
