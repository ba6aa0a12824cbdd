"""A Python layer's params are its own blobs, which scripts and the layer itself may hold on to."""

from caffe._live.variables import same_bits
from caffec.ir.types import Array
from caffec.runtime.variables import Variable


class Twin:
    """Fills an array of a Python layer from a variable of the net, and carries later edits back."""

    def __init__(self, array: Array, variable: Variable) -> None:
        self._array = array
        self._variable = variable
        self._seen = variable.read().reshape(array.shape).copy()
        array[...] = self._seen

    def notice_edits(self) -> None:
        if not same_bits(self._array, self._seen):
            self._variable.write(self._array.reshape(self._variable.shape))
            self._seen = self._array.copy()
