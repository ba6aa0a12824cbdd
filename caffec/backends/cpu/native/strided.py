"""A value of any strides and type, for kernels that index it axis by axis."""

from llvmlite import ir

from caffec.backends.cpu.native.codegen.emitter import Emitter, Index, Mask
from caffec.backends.cpu.native.codegen.values import I32, Val
from caffec.backends.cpu.native.launch import Binder, Words
from caffec.ir.graph import Node


def strided_words(node: Node, binder: Binder) -> list[int]:
    """What `Strided` reads, for each input and then each output."""
    values = [*node.inputs, *node.outputs]
    return [word for value in values for word in (binder.address(value), *value.shape, *value.layout.strides)]


class Strided:
    def __init__(self, k: Emitter, words: Words, rank: int) -> None:
        self.k = k
        self.address, self.shape, self.strides = words.next(), words.take(rank), words.take(rank)

    def offset(self, *indices: Index) -> Val:
        terms = (stride * index for stride, index in zip(self.strides, indices, strict=True))
        return sum(terms, self.k.integer(0))

    def at(self, *indices: Index) -> Val:
        """The address of a real number."""
        return self.k.advance(self.address, self.offset(*indices))

    def real(self, *indices: Index) -> Val:
        return self.k.scalar(self.at(*indices))

    def int32(self, *indices: Index) -> Val:
        return self.k.offset(self.address, self.offset(*indices))

    def set_int32(self, offset: Val, value: Val, mask: Mask = None) -> None:
        """One int32, or a vector of them."""
        k, pointer = self.k, self.k.pointer(self.address, offset, I32)
        if mask is None:
            k.builder.store(value.ir, pointer, align=4)
        else:
            alignment = k.integer(4).cast("trunc", I32)
            k.intrinsic(f"llvm.masked.store.v{k.lanes}i32.p0", ir.VoidType(), value, k.wrap(pointer), alignment, mask)
