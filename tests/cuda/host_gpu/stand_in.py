"""What the stand-ins for NVIDIA's libraries share. Their methods have the headers' names and parameter names."""

import ctypes
import itertools
import traceback

import numpy as np

from caffec.backends.cpu.reference.cast import cast
from caffec.ir.opset import Cast


class Refusal(Exception):
    """Makes the call return a status."""


class _Function:
    """Arguments reach the method as C would see them, through the types that the backend declared."""

    def __init__(self, method, bug_status):
        self._method, self._bug_status, self._callable = method, bug_status, None

    def __call__(self, *arguments):
        if self.restype is ctypes.c_char_p:
            return f"status {arguments[0]}".encode()
        self._callable = self._callable or ctypes.CFUNCTYPE(self.restype, *self.argtypes)(self._status)
        return self._callable(*arguments)

    def _status(self, *arguments):
        try:
            self._method(*arguments)
        except Refusal as refusal:
            return refusal.args[0]
        except Exception:
            # ctypes would swallow it and return success.
            traceback.print_exc()
            return self._bug_status
        return 0


class StandIn:
    bad_parameter: int

    def __init__(self):
        self.objects = {}
        self._handles = itertools.count(0x1000, 0x10)

    def function(self, name):
        return _Function(None if name.endswith("String") else getattr(self, name), self.bad_parameter)

    def create(self, destination, thing):
        handle = next(self._handles)
        self.objects[handle] = thing
        put(ctypes.c_void_p, destination, handle)


def put(c_type, address, value):
    c_type.from_address(address).value = value


def scalar_at(address, dtype):
    return np.ctypeslib.as_ctypes_type(dtype).from_address(address).value


def as_tf32(array):
    """With ten bits of fraction."""
    return (np.array(array).view(np.uint32) & np.uint32(0xFFFFE000)).view(np.float32)


def widened(array):
    """The numbers in an array of any floating-point type. One of uint16 holds the bits of bfloat16."""
    return cast(Cast("float32"), array) if array.itemsize == 2 else array


def blend(out, result, alpha, beta):
    """With a beta of 0, the libraries do not read what was there."""
    blended = alpha * result + beta * widened(out) if beta else alpha * result
    out[...] = cast(Cast("bfloat16"), blended) if out.dtype == np.uint16 else blended
