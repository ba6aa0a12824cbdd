"""A Python layer's params are its own blobs, which scripts and the layer itself may hold on to."""

from caffe._live.variables import same_bits
from caffec.ir.types import Array
from caffec.runtime.variables import Variable


class Twin:
    """Keeps an array of a Python layer and a variable of the net equal."""

    def __init__(self, array: Array, variable: Variable) -> None:
        self._array = array
        self._variable = variable
        self.refresh()

    def notice_edits(self) -> None:
        if not same_bits(self._array, self._seen):
            self._variable.write(self._array.reshape(self._variable.shape))
            self._seen = self._array.copy()

    def refresh(self) -> None:
        self._seen: Array = self._variable.read().reshape(self._array.shape).copy()
        self._array[...] = self._seen
