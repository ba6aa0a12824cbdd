"""What pycaffe's compiled module holds, for scripts that name it."""

from typing import Any

import caffe
from caffe._solver import Solver
from caffec.layers.blob import Blob
from caffec.layers.blob import BlobList as BlobVec

__all__ = ["Blob", "BlobVec", "Solver", "__version__"]

__version__ = caffe.__version__


def __getattr__(name: str) -> Any:
    if name not in caffe.__all__:
        raise AttributeError(f"module 'caffe._caffe' has no attribute {name!r}")
    return getattr(caffe, name)
