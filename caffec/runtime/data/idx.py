"""MNIST's idx files, plain or gzipped."""

import gzip
import math
import zlib

import numpy as np

from caffec.diagnostics import Diagnostic, quoted
from caffec.ir.types import Array, shape_text
from caffec.runtime.data.images import read_file

_GZIP_MAGIC = b"\x1f\x8b"
_UNSIGNED_BYTES = 8


def read_idx(path: str, what: str, axes: int) -> Array:
    def problem(fault: str, help: str | None = None) -> Diagnostic:
        return Diagnostic("bad-idx", f"the {what} {quoted(path)} {fault}", help=help)

    data = read_file(path, what)
    if data.startswith(_GZIP_MAGIC):
        try:
            data = gzip.decompress(data)
        except (OSError, EOFError, zlib.error) as error:
            raise problem(f"cannot be unpacked: {error}") from None
    header = 4 + 4 * axes
    if len(data) < header or data[:4] != bytes([0, 0, _UNSIGNED_BYTES, axes]):
        raise problem(f"is not an idx{axes}-ubyte file", "give the images first, then the labels")
    shape = tuple(np.frombuffer(data, ">u4", axes, 4).tolist())
    if not math.prod(shape):
        raise problem("is empty")
    if len(data) - header != math.prod(shape):
        raise problem(f"holds {len(data) - header} values, but its header says {shape_text(shape)}")
    return np.frombuffer(data, np.uint8, offset=header).reshape(shape)
