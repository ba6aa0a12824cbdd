"""NumPy's files."""

import os
import zipfile
import zlib

import numpy as np

from caffec.diagnostics import Diagnostic, quoted, unreadable_file
from caffec.formats.files import FilePath
from caffec.ir.types import Array

ARRAY_SUFFIXES = (".npy", ".npz")


def read_arrays(path: FilePath) -> dict[str, Array]:
    """By name. That of a .npy file's one array is empty."""
    try:
        with open(path, "rb") as file:
            content = np.load(file, allow_pickle=False)
            return {"": content} if isinstance(content, np.ndarray) else dict(content)
    except OSError as error:
        raise unreadable_file(path, error) from None
    except (ValueError, EOFError, zipfile.BadZipFile, zlib.error):
        message = f"{quoted(os.fspath(path))} is not a whole .npy or .npz file of numbers"
        raise Diagnostic("bad-input", message, help="write it with numpy.save or numpy.savez") from None
