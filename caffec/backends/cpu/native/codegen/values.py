"""LLVM values with Python's operators."""

from __future__ import annotations

from typing import Any

from llvmlite import ir

from caffec.ir.types import ITEMSIZES

I1, I8, I16, I32, I64 = (ir.IntType(bits) for bits in (1, 8, 16, 32, 64))
F32, F64 = ir.FloatType(), ir.DoubleType()
POINTER = ir.PointerType()
# How each of the IR's types is held. Not every target converts 16-bit floats, so they are held as their bits.
HELD_AS = {dtype: ir.IntType(8 * size) for dtype, size in ITEMSIZES.items()} | {"float32": F32, "float64": F64}


def element_type(llvm_type: Any) -> Any:
    return llvm_type.element if isinstance(llvm_type, ir.VectorType) else llvm_type


def width_of(llvm_type: Any) -> int:
    """The bits of one element."""
    element = element_type(llvm_type)
    return int(element.width) if isinstance(element, ir.IntType) else 32 if element == F32 else 64


def constant(llvm_type: Any, number: float) -> Any:
    element = element_type(llvm_type)
    scalar = ir.Constant(element, int(number) if isinstance(element, ir.IntType) else float(number))
    return scalar if element is llvm_type else ir.Constant(llvm_type, [scalar] * llvm_type.count)


class Val:
    """A signed integer, a float, or a vector of either. Python numbers take the type of the other operand."""

    __slots__ = ("builder", "ir")

    def __init__(self, builder: Any, value: Any) -> None:
        self.builder = builder
        self.ir = value

    @property
    def type(self) -> Any:
        return self.ir.type

    def like(self, other: Val | float) -> Val:
        return other if isinstance(other, Val) else Val(self.builder, constant(self.type, other))

    def cast(self, instruction: str, llvm_type: Any) -> Val:
        """Convert each element."""
        if isinstance(self.type, ir.VectorType):
            llvm_type = ir.VectorType(llvm_type, self.type.count)
        return Val(self.builder, getattr(self.builder, instruction)(self.ir, llvm_type))

    def resized(self, llvm_type: Any) -> Val:
        """Each integer, cut short or with its sign extended."""
        return self.cast("sext" if llvm_type.width > width_of(self.type) else "trunc", llvm_type)

    def _is_integer(self) -> bool:
        return isinstance(element_type(self.type), ir.IntType)

    def _binary(self, integer: str, real: str, other: Val | float) -> Val:
        emit = getattr(self.builder, integer if self._is_integer() else real)
        return Val(self.builder, emit(self.ir, self.like(other).ir))

    def _compare(self, relation: str, other: Val | float) -> Val:
        if self._is_integer():
            emit = self.builder.icmp_signed
        else:
            emit = self.builder.fcmp_unordered if relation == "!=" else self.builder.fcmp_ordered
        return Val(self.builder, emit(relation, self.ir, self.like(other).ir))

    def __add__(self, other: Val | float) -> Val:
        return self._binary("add", "fadd", other)

    def __sub__(self, other: Val | float) -> Val:
        return self._binary("sub", "fsub", other)

    def __mul__(self, other: Val | float) -> Val:
        return self._binary("mul", "fmul", other)

    __radd__ = __add__
    __rmul__ = __mul__

    def __rsub__(self, other: float) -> Val:
        return self.like(other) - self

    def __truediv__(self, other: Val | float) -> Val:
        return self._binary("", "fdiv", other)

    def __rtruediv__(self, other: float) -> Val:
        return self.like(other) / self

    def __floordiv__(self, other: Val | int) -> Val:
        """For operands that are not negative."""
        return self._binary("udiv", "", other)

    def __mod__(self, other: Val | int) -> Val:
        return self._binary("urem", "", other)

    def __neg__(self) -> Val:
        return 0 - self if self._is_integer() else Val(self.builder, self.builder.fneg(self.ir))

    def __and__(self, other: Val | int) -> Val:
        return self._binary("and_", "", other)

    def __or__(self, other: Val | int) -> Val:
        return self._binary("or_", "", other)

    def __xor__(self, other: Val | int) -> Val:
        return self._binary("xor", "", other)

    def __lshift__(self, other: Val | int) -> Val:
        return self._binary("shl", "", other)

    def __rshift__(self, other: int) -> Val:
        return self._binary("ashr", "", other)

    def shift_in_zeros(self, bits: Val | int) -> Val:
        return self._binary("lshr", "", bits)

    def __lt__(self, other: Val | float) -> Val:
        return self._compare("<", other)

    def __le__(self, other: Val | float) -> Val:
        return self._compare("<=", other)

    def __gt__(self, other: Val | float) -> Val:
        return self._compare(">", other)

    def __ge__(self, other: Val | float) -> Val:
        return self._compare(">=", other)

    def equals(self, other: Val | float) -> Val:
        return self._compare("==", other)

    def differs(self, other: Val | float) -> Val:
        return self._compare("!=", other)

    def __bool__(self) -> bool:
        raise TypeError("a value is known only at run time: use `when` or `select`")


def select(condition: Val, a: Val | float, b: Val | float) -> Val:
    typed = a if isinstance(a, Val) else b if isinstance(b, Val) else Val(condition.builder, constant(I64, 0))
    return Val(condition.builder, condition.builder.select(condition.ir, typed.like(a).ir, typed.like(b).ir))


def maximum(a: Val, b: Val | float) -> Val:
    """A NaN in `a` is passed on."""
    return select(a < b, b, a)


def minimum(a: Val, b: Val | float) -> Val:
    return select(a > b, b, a)
