"""Kernels generated through LLVM."""

from caffec.compiler.kernels import Engine

native = Engine("native")
