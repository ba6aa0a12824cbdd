"""A small language for writing one LLVM function: control flow, variables and memory.

Addresses are plain 64-bit integers, and indices count elements: of the kernel's real type, unless an `element` is
given or a value of another type is stored. Python's own loops and conditions run while the kernel is generated, and so
unroll; `range`, `repeat` and `when` run when the kernel does.
"""

from __future__ import annotations

import builtins
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any

from llvmlite import ir

from caffec.backends.cpu.native.codegen.values import (
    HELD_AS,
    I1,
    I8,
    I32,
    I64,
    POINTER,
    Val,
    constant,
    element_type,
    select,
    width_of,
)
from caffec.ir.target import Target
from caffec.ir.types import ITEMSIZES

Index = Val | int
# Which lanes of a vector are touched; None is all.
Mask = Val | None


class Variable:
    def __init__(self, emitter: Emitter, initial: Val) -> None:
        self._builder, self._type = emitter.builder, initial.type
        self._slot = emitter.prologue.alloca(initial.type)
        self.value = initial

    @property
    def value(self) -> Val:
        return Val(self._builder, self._builder.load(self._slot, typ=self._type))

    @value.setter
    def value(self, new: Val) -> None:
        self._builder.store(new.ir, self._slot)


class Emitter:
    """The function takes as many 64-bit integers as its generator asks for. A kernel returns nothing."""

    def __init__(self, name: str, arity: int, target: Target, dtype: str, returns: bool = False) -> None:
        self.target = target
        self.dtype = dtype
        self.lanes = target.lanes(dtype)
        self.itemsize = ITEMSIZES[dtype]
        self.real = HELD_AS[dtype]
        self.vector = ir.VectorType(self.real, self.lanes)
        self.module = ir.Module(name)
        self.module.triple = target.triple
        signature = ir.FunctionType(I64 if returns else ir.VoidType(), [I64] * arity)
        self.function = function = ir.Function(self.module, signature, name)
        function.attributes.add("nounwind")
        self.prologue = ir.IRBuilder(function.append_basic_block())
        self.builder = ir.IRBuilder(function.append_basic_block())
        self.prologue.position_before(self.prologue.branch(self.builder.block))
        self.parameters = [self.wrap(argument) for argument in function.args]

    def set_attribute(self, name: str, value: str) -> None:
        # llvmlite's own `add` takes only the attributes that have no value.
        set.add(self.function.attributes, f'"{name}"="{value}"')

    def finish(self) -> str:
        if not self.builder.block.is_terminated:
            self.builder.ret_void()
        return str(self.module)

    # Values.

    def wrap(self, value: Any) -> Val:
        return Val(self.builder, value)

    def integer(self, number: Index) -> Val:
        return number if isinstance(number, Val) else self.wrap(constant(I64, number))

    def filled(self, number: float, element: Any = None) -> Val:
        return self.wrap(constant(ir.VectorType(element or self.real, self.lanes), number))

    def splat(self, scalar: Val) -> Val:
        undefined = ir.Constant(ir.VectorType(scalar.type, self.lanes), ir.Undefined)
        first = self.builder.insert_element(undefined, scalar.ir, constant(I32, 0))
        return self.wrap(self.builder.shuffle_vector(first, undefined, constant(ir.VectorType(I32, self.lanes), 0)))

    def lane_numbers(self) -> Val:
        return self.wrap(ir.Constant(ir.VectorType(I32, self.lanes), list(builtins.range(self.lanes))))

    def first_lanes(self, count: Index) -> Val:
        return self.lane_numbers() < self.splat(self.integer(count).cast("trunc", I32))

    def some_lanes(self, count: int) -> Mask:
        return None if count >= self.lanes else self.first_lanes(count)

    def first_lane(self, vector: Val) -> Val:
        return self.wrap(self.builder.extract_element(vector.ir, constant(I32, 0)))

    def shuffle(self, a: Val, b: Val, lanes: Sequence[int]) -> Val:
        return self.wrap(self.builder.shuffle_vector(a.ir, b.ir, ir.Constant(ir.VectorType(I32, len(lanes)), lanes)))

    def intrinsic(self, name: str, result: Any, *args: Val) -> Val:
        function = self.module.globals.get(name) or ir.Function(
            self.module, ir.FunctionType(result, [arg.type for arg in args]), name
        )
        return self.wrap(self.builder.call(function, [arg.ir for arg in args]))

    def math(self, name: str, *args: Val) -> Val:
        """One of LLVM's functions of vectors."""
        return self.intrinsic(f"llvm.{name}.{_name_of(self.vector)}", self.vector, *args)

    def greatest_lane(self, integers: Val) -> Val:
        return self.intrinsic(f"llvm.vector.reduce.smax.{_name_of(integers.type)}", integers.type.element, integers)

    def true_lanes(self, mask: Val) -> Iterator[Val]:
        """A loop over the numbers of the lanes that are set, in rising order."""
        return self.set_bits(self.mask_bits(mask))

    def mask_bits(self, mask: Val) -> Val:
        """A word with a bit for each lane."""
        return self.wrap(self.builder.bitcast(mask.ir, ir.IntType(self.lanes))).cast("zext", I64)

    def set_bits(self, word: Val) -> Iterator[Val]:
        """A loop over the numbers of the bits that are set, in rising order."""
        bits = self.variable(word)
        for _ in self.repeat(lambda: bits.value.differs(0)):
            yield self.intrinsic("llvm.cttz.i64", I64, bits.value, self.wrap(constant(I1, 1)))
            bits.value &= bits.value - 1

    def fma(self, a: Val, b: Val | float, c: Val | float) -> Val:
        return self.math("fmuladd", a, a.like(b), a.like(c))

    def variable(self, initial: Index) -> Variable:
        return Variable(self, self.integer(initial))

    # Control flow.

    def when(self, condition: Val) -> AbstractContextManager[Any]:
        manager: AbstractContextManager[Any] = self.builder.if_then(condition.ir)
        return manager

    def repeat(self, condition: Callable[[], Val]) -> Iterator[None]:
        """`for _ in repeat(condition)` is a while loop."""
        test, body, after = (self.builder.append_basic_block() for _ in builtins.range(3))
        self.builder.branch(test)
        self.builder.position_at_end(test)
        self.builder.cbranch(condition().ir, body, after)
        self.builder.position_at_end(body)
        yield
        self.builder.branch(test)
        self.builder.position_at_end(after)

    def range(self, start: Index, stop: Index, step: Index = 1) -> Iterator[Val]:
        index = self.variable(start)
        for _ in self.repeat(lambda: index.value < stop):
            yield index.value
            index.value += step

    def vectors(self, count: Val, start: Index = 0) -> Iterator[tuple[Val, Mask]]:
        """Covers `count` elements. The body is emitted twice: for whole vectors, and masked for the rest."""
        whole = count & -self.lanes
        for index in self.range(start, whole, self.lanes):
            yield index, None
        with self.when(whole < count):
            yield whole, self.first_lanes(count - whole)

    def call(self, address: Val, *args: Index) -> None:
        signature = ir.FunctionType(ir.VoidType(), [I64] * len(args))
        function = self.builder.inttoptr(address.ir, signature.as_pointer())
        self.builder.call(function, [self.integer(arg).ir for arg in args])

    def give_back(self, result: Index) -> None:
        """Return from the function. Nothing may follow in the same branch."""
        self.builder.ret(self.integer(result).ir)

    def call_c(self, name: str, *args: Index) -> Val:
        """A C function of integers and pointers. Of an int that it returns, only the low half is valid."""
        return self.intrinsic(name, I64, *map(self.integer, args))

    # Memory.

    def stack(self, size: int) -> Val:
        """The address of `size` bytes that last until the function returns."""
        slot = self.prologue.alloca(I8, size)
        slot.align = 64
        return self.wrap(self.prologue.ptrtoint(slot, I64))

    def pointer(self, address: Val, index: Index, element: Any) -> Any:
        base = self.builder.inttoptr(address.ir, POINTER)
        return self.builder.gep(base, [self.integer(index).ir], source_etype=element)

    def advance(self, address: Val, elements: Index, element: Any = None) -> Val:
        return address + self.integer(elements) * (width_of(element or self.real) // 8)

    def word(self, address: Val, index: Index = 0) -> Val:
        return self.wrap(self.builder.load(self.pointer(address, index, I64), typ=I64))

    def set_word(self, address: Val, index: Index, value: Index) -> None:
        self.builder.store(self.integer(value).ir, self.pointer(address, index, I64))

    def offset(self, table: Val, index: Index) -> Val:
        """An entry of a table of 32-bit offsets."""
        return self.wrap(self.builder.load(self.pointer(table, index, I32), typ=I32)).cast("sext", I64)

    def scalar(self, address: Val, index: Index = 0, element: Any = None) -> Val:
        element = element or self.real
        return self.wrap(self.builder.load(self.pointer(address, index, element), typ=element))

    def set_scalar(self, address: Val, index: Index, value: Val) -> None:
        self.builder.store(value.ir, self.pointer(address, index, value.type))

    def load(self, address: Val, index: Index = 0, mask: Mask = None, element: Any = None) -> Val:
        """Lanes outside the mask are not read, and give 0."""
        return self._load(address, index, mask, self.filled(0, element))

    def load_some(self, address: Val, index: Index, count: int, element: Any = None) -> Val:
        """So many elements, in as many whole vectors as they need, which are one value."""
        lanes = -(-count // self.lanes) * self.lanes
        mask = ir.Constant(ir.VectorType(I1, lanes), [lane < count for lane in builtins.range(lanes)])
        zeros = self.wrap(constant(ir.VectorType(element or self.real, lanes), 0))
        return self._load(address, index, None if count == lanes else self.wrap(mask), zeros)

    def _load(self, address: Val, index: Index, mask: Mask, zeros: Val) -> Val:
        pointer = self.pointer(address, index, zeros.type.element)
        if mask is None:
            return self.wrap(self.builder.load(pointer, typ=zeros.type, align=width_of(zeros.type) // 8))
        name = f"llvm.masked.load.{_name_of(zeros.type)}.p0"
        return self.intrinsic(name, zeros.type, self.wrap(pointer), self._alignment(zeros), mask, zeros)

    def store(self, address: Val, index: Index, value: Val, mask: Mask = None) -> None:
        pointer = self.pointer(address, index, element_type(value.type))
        if mask is None:
            self.builder.store(value.ir, pointer, align=width_of(value.type) // 8)
        else:
            name = f"llvm.masked.store.{_name_of(value.type)}.p0"
            self.intrinsic(name, ir.VoidType(), value, self.wrap(pointer), self._alignment(value), mask)

    def stream(self, address: Val, index: Index, value: Val) -> None:
        """A non-temporal store of an aligned vector. On x86, other threads see it after the next atomic operation."""
        store = self.builder.store(value.ir, self.pointer(address, index, self.real), align=self.target.vector_bytes)
        store.set_metadata("nontemporal", self.module.add_metadata([constant(I32, 1)]))

    def gather(self, address: Val, index: Index, step: Val, mask: Mask = None, element: Any = None) -> Val:
        """The elements at index, index + step, and so on."""
        zeros = self.filled(0, element)
        pointers, mask = self._pointers(address, index, step, zeros), self.filled(1, I1) if mask is None else mask
        name = f"llvm.masked.gather.{_name_of(zeros.type)}.v{self.lanes}p0"
        return self.intrinsic(name, zeros.type, pointers, self._alignment(zeros), mask, zeros)

    def load_strided(self, address: Val, index: Index, step: Val, mask: Val) -> Val:
        """`gather`, for a step that may well be 1."""
        loaded = self.variable(self.filled(0))
        with self.when(step.equals(1)):
            loaded.value = self.load(address, index, mask)
        with self.when(step.differs(1)):
            loaded.value = self.gather(address, index, step, mask)
        return loaded.value

    def store_strided(self, address: Val, index: Index, step: Val, value: Val, mask: Val) -> None:
        with self.when(step.equals(1)):
            self.store(address, index, value, mask)
        with self.when(step.differs(1)):
            name = f"llvm.masked.scatter.{_name_of(value.type)}.v{self.lanes}p0"
            pointers = self._pointers(address, index, step, value)
            self.intrinsic(name, ir.VoidType(), value, pointers, self._alignment(value), mask)

    def _pointers(self, address: Val, index: Index, step: Val, like: Val) -> Val:
        element, offsets = like.type.element, self.lane_numbers() * self.splat(step.cast("trunc", I32))
        pointers = self.builder.gep(self.pointer(address, index, element), [offsets.ir], source_etype=element)
        # llvmlite does not know that a vector of offsets gives a vector of pointers.
        pointers.type = ir.VectorType(POINTER, self.lanes)
        return self.wrap(pointers)

    def prefetch(self, address: Val, level: int, writes: bool = False) -> None:
        """A hint to bring a line into cache level 1 or 2. It reads nothing, so any address will do.

        A line that this core `writes` is also taken from the others' caches.
        """
        hints = (self.wrap(constant(I32, number)) for number in (writes, 4 - level, 1))
        self.intrinsic("llvm.prefetch.p0", ir.VoidType(), self.wrap(self.pointer(address, 0, I8)), *hints)

    def masked(self, value: Val, mask: Mask, otherwise: float) -> Val:
        return value if mask is None else select(mask, value, otherwise)

    def _alignment(self, vector: Val) -> Val:
        return self.wrap(constant(I32, width_of(vector.type) // 8))


def _name_of(vector: Any) -> str:
    """A vector type, as it is spelled in the names of intrinsics."""
    return f"v{vector.count}{'i' if isinstance(vector.element, ir.IntType) else 'f'}{width_of(vector)}"
