"""A net's programs: those that came with a plan, and those compiled since. Finding one needs no device."""

import contextlib
import functools
from collections.abc import Callable, Container, Iterable, Iterator
from typing import Protocol

from caffec.backends import backends
from caffec.diagnostics import Diagnostic, InternalError
from caffec.ir.kernels import KernelTable
from caffec.ir.net import MAX_AXES
from caffec.ir.options import Options
from caffec.ir.program import Program, StoredProgram
from caffec.ir.specialise import Specialised, specialise
from caffec.ir.types import Shape
from caffec.ir.unit import Unit
from caffec.runtime import interrupts

# Channels are fixed by the weights of most nets.
USUALLY_FREE_AXES = frozenset(range(MAX_AXES)) - {1}
# For each structure. A net whose layers suit any size needs a few, and any other net one for each size.
_MAX_PROGRAMS = 16
MISFITS = (InternalError, LookupError, ValueError, TypeError, AttributeError, ArithmeticError, StopIteration)


class Compiler(Protocol):
    """All that the runtime knows of the compiler."""

    def compile(self, unit: Unit, free: Container[int] = ...) -> Program: ...

    def blob_shapes(self, unit: Unit) -> dict[str, Shape]: ...


class Programs:
    def __init__(
        self, options: Options, make_compiler: Callable[[Options], Compiler], stored: Iterable[StoredProgram] = ()
    ) -> None:
        """`make_compiler` is called only once a program is missing."""
        self.options = options
        self.make_compiler = make_compiler
        # The axes that even the first program of a structure leaves free.
        self.free_axes: Container[int] = ()
        self._programs: dict[Unit, list[Program]] = {}
        for structure, program in stored:
            self._programs.setdefault(structure, []).append(program)
        self._stored = {program for each in self._programs.values() for program in each}
        self._first_shapes: dict[Unit, list[Shape]] = {}

    @functools.cached_property
    def compiler(self) -> Compiler:
        return self.make_compiler(self.options)

    @functools.cached_property
    def table(self) -> KernelTable:
        return backends.get(self.options.backend).kernels(self.options)

    def __iter__(self) -> Iterator[StoredProgram]:
        return (StoredProgram(structure, each) for structure, programs in self._programs.items() for each in programs)

    def is_stored(self, program: Program) -> bool:
        return program in self._stored

    def find(self, unit: Unit) -> tuple[Program, Specialised]:
        """Most nets see one size, and are compiled quickest for just that. At a second, the sizes are left free."""
        structure, sizes = unit.structure, unit.sizes
        programs, first = (
            self._programs.setdefault(structure, []),
            self._first_shapes.setdefault(structure, unit.shapes),
        )
        for position, program in enumerate(programs):
            with self.distrusting(program):
                found = specialise(program, sizes)
            if found:
                programs.insert(0, programs.pop(position))
                return program, found
        free: Container[int] = USUALLY_FREE_AXES if programs else self.free_axes
        if any(shape[1:2] != other[1:2] for shape, other in zip(unit.shapes, first, strict=True)):
            free = range(MAX_AXES)
        with interrupts.released():
            program = self.compiler.compile(unit, free)
        programs[:] = [program, *programs[: _MAX_PROGRAMS - 1]]
        found = specialise(program, sizes)
        if found is None:
            raise InternalError("a program does not suit the sizes that it was compiled for")
        return program, found

    @contextlib.contextmanager
    def distrusting(self, program: Program) -> Iterator[None]:
        """A misfit in a program that came from a file is the file's fault, not ours."""
        try:
            yield
        except MISFITS as error:
            if program not in self._stored:
                raise
            raise damaged_program(error) from None


def damaged_program(error: Exception) -> Diagnostic:
    message, notes = "the plan holds a program that does not fit together", [repr(error)[:500]]
    return Diagnostic("damaged-plan", message, notes=notes, help="copy or compile it again")
