"""Training: a solver file's settings, the loop, snapshots and signals."""

from caffec.runtime.training.settings import Settings, read_settings
from caffec.runtime.training.solver import Solver

__all__ = ["Settings", "Solver", "read_settings"]
