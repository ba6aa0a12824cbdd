"""NVRTC's stand-in, whose machine code is the text itself."""

import ctypes

from tests.cuda.host_gpu.stand_in import StandIn, put


class FakeNvrtc(StandIn):
    bad_parameter = 3

    def nvrtcVersion(self, major, minor):
        put(ctypes.c_int, major, 0)
        put(ctypes.c_int, minor, 0)

    def nvrtcCreateProgram(self, prog, src, name, numHeaders, headers, includeNames):
        self.create(prog, src)

    def nvrtcDestroyProgram(self, prog):
        del self.objects[ctypes.c_void_p.from_address(prog).value]

    def nvrtcCompileProgram(self, prog, numOptions, options):
        assert b"--gpu-architecture=sm_90" in list((ctypes.c_char_p * numOptions).from_address(options))

    def nvrtcGetProgramLogSize(self, prog, logSizeRet):
        put(ctypes.c_size_t, logSizeRet, 1)

    def nvrtcGetProgramLog(self, prog, log):
        put(ctypes.c_char, log, b"\0")

    def nvrtcGetCUBINSize(self, prog, cubinSizeRet):
        put(ctypes.c_size_t, cubinSizeRet, len(self.objects[prog]))

    def nvrtcGetCUBIN(self, prog, cubin):
        ctypes.memmove(cubin, self.objects[prog], len(self.objects[prog]))
