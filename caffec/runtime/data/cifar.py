"""CIFAR-10's binary batch files."""

import numpy as np

from caffec.diagnostics import Diagnostic, quoted
from caffec.ir.types import Array
from caffec.runtime.data.images import read_file

_CLASSES = 10
_RECORD = np.dtype([("label", np.uint8), ("image", np.uint8, (3, 32, 32))])


def read_cifar(path: str) -> tuple[Array, list[int]]:
    """The images, red first, and their labels."""
    data = read_file(path, "CIFAR-10 batch")
    records = np.frombuffer(data, _RECORD, len(data) // _RECORD.itemsize)
    if not data or records.nbytes != len(data) or records["label"].max() >= _CLASSES:
        message = f"{quoted(path)} is not a whole batch of CIFAR-10: records of {_RECORD.itemsize} bytes, label first"
        raise Diagnostic("bad-cifar", message, help="unpack the binary version, not the one for Python")
    return records["image"], records["label"].tolist()
