"""NVRTC, which compiles CUDA C. It needs no GPU and no driver."""

import ctypes
from ctypes import byref, c_char_p, c_int, c_size_t, c_void_p

from caffec.backends.cuda.libraries.loader import Library, Prototypes
from caffec.diagnostics import Diagnostic, InternalError

NVRTC_ERROR_INVALID_OPTION = 5
NVRTC_ERROR_COMPILATION = 6

# A formula may be computed in two kernels whose results are then compared, so it must round alike in both.
FLAGS = ("--fmad=false",)

_PROTOTYPES: Prototypes = {
    "nvrtcVersion": [c_void_p, c_void_p],
    "nvrtcCreateProgram": [c_void_p, c_char_p, c_char_p, c_int, c_void_p, c_void_p],
    "nvrtcDestroyProgram": [c_void_p],
    "nvrtcCompileProgram": [c_void_p, c_int, c_void_p],
    "nvrtcGetProgramLogSize": [c_void_p, c_void_p],
    "nvrtcGetProgramLog": [c_void_p, c_void_p],
    "nvrtcGetCUBINSize": [c_void_p, c_void_p],
    "nvrtcGetCUBIN": [c_void_p, c_void_p],
}


class Nvrtc(Library):
    title = "NVRTC"
    prototypes = _PROTOTYPES
    explainer = "nvrtcGetErrorString"

    @property
    def version(self) -> str:
        major, minor = c_int(), c_int()
        self.call("nvrtcVersion", byref(major), byref(minor))
        return f"{major.value}.{minor.value}"

    def compile(self, text: str, architecture: str) -> bytes:
        """Machine code for an architecture such as "sm_90"."""
        flags = [flag.encode() for flag in (f"--gpu-architecture={architecture}", *FLAGS)]
        program = self.create("nvrtcCreateProgram", text.encode(), b"caffec.cu", 0, None, None)
        try:
            status = self.status_of("nvrtcCompileProgram", program, len(flags), (c_char_p * len(flags))(*flags))
            if status == NVRTC_ERROR_INVALID_OPTION:
                message = f"NVRTC {self.version} cannot compile for this GPU, which is {architecture}"
                advice = "install caffec[cuda12] for a GPU before sm_75, or the latest caffec[cuda13] for a new one"
                raise Diagnostic("unsupported-gpu", message, help=advice)
            if status == NVRTC_ERROR_COMPILATION:
                raise InternalError(f"a kernel does not compile: {self._result(program, 'ProgramLog')[:-1].decode()}")
            self.check("nvrtcCompileProgram", status)
            return self._result(program, "CUBIN")
        finally:
            self.call("nvrtcDestroyProgram", byref(program))

    def _result(self, program: c_void_p, what: str) -> bytes:
        size = c_size_t()
        self.call(f"nvrtcGet{what}Size", program, byref(size))
        buffer = ctypes.create_string_buffer(size.value)
        self.call(f"nvrtcGet{what}", program, buffer)
        return buffer.raw
