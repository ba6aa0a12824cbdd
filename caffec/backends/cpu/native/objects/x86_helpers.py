"""Two functions in machine code, which LLVM's IR cannot say. llvmlite has no assembler for another machine."""

CPUID, STACK_PROBE, CONVENTION = "cpuid", "probe_stack", "x86_64_sysvcc"

_CODE = {
    # (leaf, subleaf, the address for eax, ebx and ecx)
    CPUID: (
        "53",  # push rbx
        "4989d0",  # mov r8, rdx
        "89f8",  # mov eax, edi
        "89f1",  # mov ecx, esi
        "0fa2",  # cpuid
        "418900",  # mov [r8], eax
        "41895804",  # mov [r8 + 4], ebx
        "41894808",  # mov [r8 + 8], ecx
        "5b",  # pop rbx
        "c3",  # ret
    ),
    # Windows grows a stack one page at a time, so a frame of rax bytes is touched first. It changes no register.
    # MinGW and Microsoft each have such a function, under a name that the other's libraries lack.
    STACK_PROBE: (
        "51",  # push rcx
        "31c9",  # xor ecx, ecx
        "4881e900100000",  # next: sub rcx, 4096
        "85040c",  # test [rsp + rcx], eax
        "51",  # push rcx
        "4801c1",  # add rcx, rax
        "59",  # pop rcx
        "7fef",  # jg next
        "59",  # pop rcx
        "c3",  # ret
    ),
}


def helpers_text() -> str:
    """In LLVM's IR, where a prologue may be any bytes."""
    lines = []
    for name, instructions in _CODE.items():
        code = bytes.fromhex("".join(instructions))
        prologue = f"[{len(code)} x i8] [{', '.join(f'i8 {byte}' for byte in code)}]"
        lines.append(
            f"define {CONVENTION} void @{name}(i64, i64, i64) naked nounwind prologue {prologue} {{ unreachable }}"
        )
    return "\n".join(lines)
