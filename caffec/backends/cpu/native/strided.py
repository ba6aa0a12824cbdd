"""A value of any strides and type, for kernels that index it axis by axis."""

from typing import Any

from caffec.backends.cpu.native.codegen.emitter import Emitter, Index
from caffec.backends.cpu.native.codegen.values import Val
from caffec.backends.cpu.native.launch import Binder, Words
from caffec.ir.graph import Node


def strided_words(node: Node, binder: Binder) -> list[int]:
    """What `Strided` reads, for each input and then each output."""
    values = [*node.inputs, *node.outputs]
    return [word for value in values for word in (binder.address(value), *value.shape, *value.layout.strides)]


class Strided:
    def __init__(self, k: Emitter, words: Words, rank: int, element: Any = None) -> None:
        self.k, self._element = k, element
        self.address, self.shape, self.strides = words.next(), words.take(rank), words.take(rank)

    def offset(self, *indices: Index) -> Val:
        terms = (stride * index for stride, index in zip(self.strides, indices, strict=True))
        return sum(terms, self.k.integer(0))

    def at(self, *indices: Index) -> Val:
        """The address of an element."""
        return self.k.advance(self.address, self.offset(*indices), self._element)

    def read(self, *indices: Index) -> Val:
        return self.k.scalar(self.at(*indices), 0, self._element)

    def write(self, value: Val, *indices: Index) -> None:
        self.k.set_scalar(self.at(*indices), 0, value)
