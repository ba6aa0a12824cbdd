"""Stored arrays for tests to read."""

import numpy as np

from caffec.formats.blobs import encode_blob


def blob_bytes(array, diff=None, legacy=False):
    """A BlobProto in float32. Mean files are `legacy`."""
    return b"".join(encode_blob(np.asarray(array, np.float32), diff, legacy))
