"""Compiles an image and its entry points to one object file."""

import hashlib
from typing import BinaryIO

import llvmlite.binding as llvm

from caffec.backends.cpu.native.codegen import jit
from caffec.backends.cpu.native.objects.entry_points import DATA_SYMBOL, EntryPoints
from caffec.backends.cpu.native.objects.image import Image
from caffec.backends.cpu.native.objects.placement import Program, place
from caffec.backends.cpu.native.objects.x86_helpers import STACK_PROBE, helpers_text
from caffec.diagnostics import Diagnostic
from caffec.ir.layout import ALIGNMENT
from caffec.ir.target import Target

# Code reaches data through 32-bit displacements, and the program around it needs room too.
MAX_DATA_BYTES = 1 << 30
# The weights would take minutes to pass through LLVM. It is given this and zeros, which are then overwritten.
_MARKER = hashlib.sha256(b"caffec's constant data").digest()


def write_object(file: BinaryIO, program: Program, prefix: str, target: Target, max_threads: int) -> None:
    image = Image(target, max_threads)
    entry_points = EntryPoints(prefix, image, place(program, image))
    check_size(image.data_bytes)
    code = _compile(image, entry_points)
    start = code.index(_MARKER)
    file.write(memoryview(code)[:start])
    written = 0
    for offset, array in image.data:
        file.write(bytes(offset - written))
        file.write(array.reshape(-1).view("uint8").data)
        written = offset + array.nbytes
    file.write(memoryview(code)[start + written :])


def check_size(nbytes: int) -> None:
    if nbytes > MAX_DATA_BYTES:
        message = f"the weights take {nbytes >> 20} MiB, and an object file holds at most {MAX_DATA_BYTES >> 20}"
        raise Diagnostic("too-large", message, help="try --precision int8, or export the net in parts with --outputs")


def _compile(image: Image, entry_points: EntryPoints) -> bytes:
    marker = ", ".join(f"i8 {byte}" for byte in _MARKER)
    head, tail = f"[{len(_MARKER)} x i8]", f"[{image.data_bytes - len(_MARKER)} x i8]"
    data = f"<{{ {head}, {tail} }}> <{{ {head} [{marker}], {tail} zeroinitializer }}>"
    exported = entry_points.emit()
    emitters = [*exported, *map(jit.emitted, image.functions)]
    with jit.lock:
        machine = jit.new_machine(image.target, for_file=True)
        text = f"@{DATA_SYMBOL} = constant {data}, align {ALIGNMENT}\n" + (
            helpers_text() if image.target.is_x86 else ""
        )
        module = llvm.parse_assembly(text)
        module.triple, module.data_layout = image.target.triple, str(machine.target_data)
        for emitter in emitters:
            if image.target.is_windows:
                emitter.set_attribute("probe-stack", STACK_PROBE)
            module.link_in(jit.optimise(emitter))
        # With no other symbol visible, any number of nets link into one program.
        names = {emitter.function.name for emitter in exported}
        for symbol in [*module.functions, *module.global_variables]:
            if not symbol.is_declaration and symbol.name not in names:
                symbol.linkage = "internal"
        return bytes(machine.emit_object(module))
