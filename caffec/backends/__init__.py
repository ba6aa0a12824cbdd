"""Implementations of the ops. Importing this package registers the built-in backends."""

from caffec.backends import cpu, cuda
from caffec.backends.base import Backend, Device, Executable, Locator, Memory, Saved, backends

__all__ = ["Backend", "Device", "Executable", "Locator", "Memory", "Saved", "backends", "cpu", "cuda"]
