"""Every op in plain NumPy: what -O0 runs, and what the other engines are compared with."""

from caffec.backends.cpu.reference import cast, convolution, generic, pooling, scan, vision
from caffec.backends.cpu.reference.engine import python_call, reference

__all__ = ["cast", "convolution", "generic", "pooling", "python_call", "reference", "scan", "vision"]
