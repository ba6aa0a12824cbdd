"""Tries a cuDNN algorithm on random operands, beside engine `caffe` in exact arithmetic."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from caffec.backends.cuda.context import Call, Context
from caffec.backends.cuda.kernels.convolution import convolve
from caffec.backends.cuda.kernels.formulas import map_launch, reduce
from caffec.backends.cuda.kernels.indexing import uniform
from caffec.backends.cuda.scratch import Scratch
from caffec.backends.cuda.tensor import Tensor
from caffec.ir import opset
from caffec.ir.formula import Formula, Term
from caffec.ir.options import PRODUCT_TOLERANCE, PRODUCT_ULPS, SUM_TOLERANCE
from caffec.ir.types import Shape, computed_in

_FIRST, _SECOND = Term("operand", (0,)), Term("operand", (1,))
_CENTRED = Formula((_FIRST, Term("constant", (0,)), Term("sub", (0, 1))), (2,), (0.5,))
_NAN = Formula((Term("constant", (0,)),), (0,), (math.nan,))
# |a - b| and |b|.
_DISTANCES = Formula((_FIRST, _SECOND, Term("sub", (0, 1)), Term("abs", (2,)), Term("abs", (1,))), (3, 4))


class Trial:
    """Its memory is its own, since a program's tensors may be variables, and is allocated only if it is used."""

    def __init__(self, context: Context, op: opset.Convolution, tensors: Sequence[Tensor]) -> None:
        gpu, dtype = context.gpu, computed_in(tensors[-1].dtype)
        exact = dataclasses.replace(context.options, precision="exact")
        self.context = Context(gpu, exact, Scratch(gpu.allocate), Scratch(gpu.allocate))
        coarse = PRODUCT_ULPS.get(context.options.precision, 0) if dtype == "float32" else 0
        self.tolerance = max(SUM_TOLERANCE * float(np.finfo(dtype).eps), PRODUCT_TOLERANCE * coarse)
        self._op, self._like, self._dtype = op, tensors, dtype
        self._buffers: list[Any] = []

    @functools.cached_property
    def tensors(self) -> list[Tensor]:
        """In place of the op's: random operands, and room for the result."""
        tensors = [like._replace(address=self._new(like.shape, like.dtype).address) for like in self._like]
        key, calls = self._new((2,), "uint32"), list[Call]()
        self.context.gpu.zero(key.address, key.nbytes)
        for salt, operand in enumerate(tensors[:-1]):
            numbers = self.context.scratch((operand.size,), self._dtype)
            calls += uniform(self.context, opset.Uniform(numbers.shape, salt, self._dtype), key, numbers)
            calls.append(map_launch(_CENTRED, [numbers], [operand.reshaped(operand.size)]))
        self.context.run(calls)
        return tensors

    def error(self, candidate: Callable[[Sequence[Tensor]], Call]) -> float:
        """Relative to the largest result. It is NaN if the candidate leaves one out, or reads what was there."""
        result, maxima = self.tensors[-1], self._new((2,), self._dtype)
        distances = opset.Reduce(_DISTANCES, "max", tuple(range(len(result.shape))))
        comparison = reduce(self.context, distances, result, self._expected, maxima.at(0), maxima.at(1))
        self.context.run([map_launch(_NAN, [], [result]), candidate(self.tensors), *comparison])
        found = np.empty(2, self._dtype)
        self.context.gpu.download(found.ctypes.data, maxima.address, maxima.nbytes)
        return float(found[0]) / (float(found[1]) or 1)

    @functools.cached_property
    def _expected(self) -> Tensor:
        expected = self._new(self._like[-1].shape, self._dtype)
        self.context.run(convolve(self.context, self._op, *self.tensors[:-1], expected))
        return expected

    def _new(self, shape: Shape, dtype: str) -> Tensor:
        tensor = Tensor.packed(0, shape, dtype)
        self._buffers.append(buffer := self.context.gpu.allocate(tensor.nbytes))
        return tensor._replace(address=buffer.ptr)
