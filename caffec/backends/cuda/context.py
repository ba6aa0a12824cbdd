"""What a kernel is given when it is bound, and what it gives back."""

import functools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from caffec.backends.cuda.exchange import Exchange
from caffec.backends.cuda.gpu import Gpu
from caffec.backends.cuda.scratch import Scratch
from caffec.backends.cuda.source import Launch
from caffec.backends.cuda.tensor import Tensor
from caffec.diagnostics import Diagnostic
from caffec.ir.options import Options
from caffec.ir.types import Shape
from caffec.log import logger

# One of our kernels, or a function that has a library put work on the stream.
Call = Launch | Callable[[], None]


@dataclass(frozen=True)
class Context:
    gpu: Gpu
    options: Options
    workspace: Scratch
    conversions: Scratch
    exchange: Exchange | None = None

    @property
    def tf32(self) -> bool:
        """Whether products of float32 may round their operands."""
        return self.options.precision != "exact"

    def scratch(self, shape: Shape, dtype: str) -> Tensor:
        """A tensor that lasts for the calls of one node. A node can have only one."""
        tensor = Tensor.packed(0, shape, dtype)
        return tensor._replace(address=self.workspace.take(tensor.nbytes))

    def product(self, a: Tensor, b: Tensor, out: Tensor, accumulate: bool = False) -> Call:
        return functools.partial(self.gpu.cublas.multiply, a, b, out, self.tf32, accumulate)

    def run(self, calls: Iterable[Call]) -> None:
        """At once, for work that is no part of a program."""
        calls = list(calls)
        self.gpu.load_kernels(calls)
        self.gpu.enqueue(calls)


class Fallible:
    """A library's call that, once it has failed, gives way for good to the calls that `fallback` makes."""

    def __init__(self, gpu: Gpu, title: str, call: Call, fallback: Callable[[], Iterable[Call]]) -> None:
        self._gpu, self._title = gpu, title
        self._calls: Sequence[Call] = [call]
        self._fallback: Callable[[], Iterable[Call]] | None = fallback

    def __call__(self) -> None:
        try:
            self._gpu.enqueue(self._calls)
        except Diagnostic as problem:
            # A capture cannot compile kernels, and may be all that the library objects to.
            if self._fallback is None or self._gpu.is_capturing:
                raise
            logger.warning("%s gives way: %s", self._title, problem.message)
            calls = list(self._fallback())
            self._gpu.load_kernels(calls)
            self._calls, self._fallback = calls, None
            self._gpu.enqueue(calls)
