"""Compiles generators to machine code, once for each set of parameters, and loads it."""

import atexit
import contextlib
import functools
import gc
import hashlib
import threading
from collections.abc import Callable, Hashable
from pathlib import Path
from typing import Any, NamedTuple

import llvmlite.binding as llvm

from caffec import system
from caffec.backends.cache import cached
from caffec.backends.cpu.native.codegen.emitter import Emitter
from caffec.backends.cpu.native.host import host_target
from caffec.ir.target import Target
from caffec.version import VERSION


class Code(NamedTuple):
    """Everything that decides a function's machine code. `generator(emitter, *parameters)` writes its body."""

    generator: Callable[..., None]
    parameters: tuple[Hashable, ...]
    target: Target
    dtype: str
    # How many 64-bit integers the function takes.
    arity: int = 3

    @property
    def symbol(self) -> str:
        identity = (_generators_digest(), self.generator.__module__, self.parameters, self.target, self.dtype)
        return f"{self.generator.__name__.strip('_')}_{hashlib.sha256(repr(identity).encode()).hexdigest()[:32]}"


# The address of every function that this process has loaded.
loaded: dict[Code, int] = {}

# LLVM's context is not thread-safe. A fork waits for the lock, so that a child never inherits it taken.
lock = threading.RLock()
system.at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release)
# Exit destroys LLVM's globals, so no daemon thread may be compiling by then.
atexit.register(lock.acquire)


def address_of(code: Code) -> int:
    if address := loaded.get(code):
        return address
    with lock:
        if code not in loaded:
            loaded[code] = _load(code)
        return loaded[code]


def compile_object(code: Code) -> bytes:
    machine = _machine(code.target)
    return bytes(machine.emit_object(optimised_module(code)))


def optimised_module(code: Code) -> Any:
    module = optimise(emitted(code))
    # What was emitted is a megabyte or so of cycles, and the collector may be paused.
    gc.collect(0)
    return module


def emitted(code: Code) -> Emitter:
    emitter = Emitter(code.symbol, code.arity, code.target, code.dtype)
    code.generator(emitter, *code.parameters)
    return emitter


def optimise(emitter: Emitter) -> Any:
    machine = _machine(emitter.target)
    module = llvm.parse_assembly(emitter.finish())
    module.data_layout = str(machine.target_data)
    module.verify()
    # Generators vectorise and unroll for themselves.
    tuning = llvm.create_pipeline_tuning_options(speed_level=2)
    tuning.loop_vectorization = tuning.slp_vectorization = tuning.loop_unrolling = tuning.loop_interleaving = False
    passes = llvm.create_pass_builder(machine, tuning)
    manager = passes.getModulePassManager()
    manager.run(module, passes)
    # In llvmlite 0.50 another base class hides this method, so closing a manager would leak it.
    with contextlib.suppress(AttributeError):
        llvm.newpassmanagers.NewPassManager._dispose(manager)
        manager.detach()
    return module


def _load(code: Code) -> int:
    symbol = code.symbol
    machine_code = cached(symbol, lambda: compile_object(code))
    engine = _engine()
    engine.add_object_file(llvm.ObjectFileRef.from_data(machine_code))
    engine.finalize_object()
    return int(engine.get_function_address(symbol))


@functools.cache
def _generators_digest() -> str:
    """Any change to a generator, released or not, makes new cache keys."""
    digest = hashlib.sha256(repr((VERSION, llvm.llvm_version_info)).encode())
    for source in sorted(Path(__file__).parents[1].rglob("*.py")):
        digest.update(source.read_bytes())
    return digest.hexdigest()


def new_machine(target: Target, for_file: bool = False) -> Any:
    """Code `for_file` is independent of its position, so that it links into programs and shared libraries alike."""
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    # The other back ends make 8 MiB more of LLVM resident.
    if target.triple != llvm.get_process_triple():
        llvm.initialize_all_targets()
        llvm.initialize_all_asmprinters()
    # An x86-64 CPU that lacks PREFETCHW takes it for a NOP, if it is new enough to have AVX2.
    hints = ["prfchw"] if "avx2" in target.features else []
    features = ",".join(f"+{feature}" for feature in (*target.features, *hints))
    model = {"reloc": "pic", "codemodel": "small"} if for_file else {"jit": True}
    return llvm.Target.from_triple(target.triple).create_target_machine(features=features, opt=2, **model)


_machine = functools.cache(new_machine)


@functools.cache
def _engine() -> Any:
    # The engine takes ownership of its machine, so it gets one of its own.
    return llvm.create_mcjit_compiler(llvm.parse_assembly(""), new_machine(host_target()))
