"""Code that finds out whether the CPU which it runs on has a target's features."""

from llvmlite import ir

from caffec.backends.cpu.native.codegen.emitter import Emitter
from caffec.backends.cpu.native.codegen.values import I32, I64, Val
from caffec.backends.cpu.native.objects.x86_helpers import CONVENTION, CPUID
from caffec.ir.target import Target

_EAX, _EBX, _ECX = range(3)
# The leaf, subleaf, register and bit.
_FEATURE_BITS = {
    "fma": (1, 0, _ECX, 12),
    "popcnt": (1, 0, _ECX, 23),
    "osxsave": (1, 0, _ECX, 27),
    "bmi": (7, 0, _EBX, 3),
    "avx2": (7, 0, _EBX, 5),
    "bmi2": (7, 0, _EBX, 8),
    "avx512f": (7, 0, _EBX, 16),
    "avx512dq": (7, 0, _EBX, 17),
    "avx512bw": (7, 0, _EBX, 30),
    "avx512vl": (7, 0, _EBX, 31),
    "avx512vnni": (7, 0, _ECX, 11),
    "avxvnni": (7, 1, _EAX, 4),
}
_LAST_LEAF = 7
# By the bytes of a vector, the bits of XCR0 which say that the system saves such registers.
_SAVED_STATE = {32: 0x06, 64: 0xE6}
_AT_HWCAP, _HWCAP_DOT_PRODUCT = 16, 1 << 20


def return_if_lesser(k: Emitter, target: Target) -> None:
    """Makes the function return 0 on a CPU that cannot run the target's code."""

    def require(bits: Val, wanted: int) -> None:
        with k.when((bits & wanted).differs(wanted)):
            k.give_back(0)

    if not target.is_x86:
        if target.has_dot_product:
            require(k.call_c("getauxval", _AT_HWCAP), _HWCAP_DOT_PRODUCT)
        return
    if not target.features:
        return
    function = ir.Function(k.module, ir.FunctionType(ir.VoidType(), [I64] * 3), CPUID)
    function.calling_convention, registers = CONVENTION, k.stack(12)

    def cpuid(leaf: int, subleaf: int, register: int) -> Val:
        k.builder.call(function, [k.integer(leaf).ir, k.integer(subleaf).ir, registers.ir])
        return k.scalar(registers, register, I32).cast("zext", I64)

    with k.when(cpuid(0, 0, _EAX) < _LAST_LEAF):
        k.give_back(0)
    for feature in ("osxsave", *target.features):
        *place, bit = _FEATURE_BITS[feature]
        require(cpuid(*place), 1 << bit)
    require(k.intrinsic("llvm.x86.xgetbv", I64, k.integer(0).resized(I32)), _SAVED_STATE[target.vector_bytes])
