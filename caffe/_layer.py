"""The base of Python layers, and what `net.layers` holds."""

from typing import Any

from caffec.layers.blob import BlobList


class Layer:
    """Subclasses define `setup`, `reshape` and `forward`, each of `(bottom, top)`, and perhaps
    `backward(top, propagate_down, bottom)`. The net sets `param_str`, `phase` and `blobs` before `setup`.
    """

    type = "Python"

    def __init__(self, layer_param: Any = None) -> None:
        self.blobs = BlobList()

    def setup(self, bottom: Any, top: Any) -> None:
        pass

    def reshape(self, bottom: Any, top: Any) -> None:
        pass
