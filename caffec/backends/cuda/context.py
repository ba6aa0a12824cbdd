"""What a kernel is given when it is bound, and what it gives back."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

from caffec.backends.cuda.exchange import Exchange
from caffec.backends.cuda.gpu import Gpu
from caffec.backends.cuda.source import Launch
from caffec.backends.cuda.tensor import Tensor
from caffec.ir.options import Options
from caffec.ir.types import Shape

# One of our kernels, or a function that has a library put work on the stream.
Call = Launch | Callable[[], None]


@dataclass(frozen=True)
class Context:
    gpu: Gpu
    options: Options
    exchange: Exchange | None = None

    @property
    def tf32(self) -> bool:
        return self.options.precision == "tf32"

    def scratch(self, shape: Shape, dtype: str) -> Tensor:
        """A tensor that lasts for the calls of one node. A node can have only one."""
        tensor = Tensor.packed(0, shape, dtype)
        return tensor._replace(address=self.gpu.scratch(tensor.size * tensor.itemsize))

    def product(self, a: Tensor, b: Tensor, out: Tensor, accumulate: bool = False) -> Call:
        return functools.partial(self.gpu.cublas.multiply, a, b, out, self.tf32, accumulate)
