"""`caffec check`: holds a net on some backend to the float64 reference engine, by layer and as a whole."""

from caffec.export.checking.checker import Checker, Finding
from caffec.export.checking.samples import draw_weights

__all__ = ["Checker", "Finding", "draw_weights"]
