"""Builds the backend's kernel text with g++, and runs it on the host."""

import ctypes
import functools
import re
import subprocess
import tempfile
from pathlib import Path

import numpy as np

from caffec.backends.cache import cached
from tests.cuda.host_gpu.machine import Work

_HERE = Path(__file__).parent
_KERNEL = re.compile(r'^extern "C" __global__ void __launch_bounds__\((\d+)\) (\w+)\((.*?)\) \{$.*?^\}$', re.M | re.S)
_WIDTHS = {"int": np.int32, "unsigned": np.uint32, "float": np.float32, "double": np.float64}
_FAULTS = {1: "loads or stores a misaligned vector", 2: "has a barrier that some threads skip"}

# The text of every kernel that has been loaded, by name.
loaded = {}
# For g++. Most tests would spend longer in its optimiser than they gain.
optimisation = "-O0"


def _compile(text, *flags):
    def build():
        with tempfile.TemporaryDirectory() as folder:
            command = ["g++", "-x", "c++", "-", "-shared", "-fPIC", "-pipe", "-o", f"{folder}/module.so", *flags]
            done = subprocess.run(command, input=text, capture_output=True, text=True)
            assert done.returncode == 0, done.stderr
            return Path(folder, "module.so").read_bytes()

    return cached(repr(("g++", text, flags)), build)


def _open(code, mode=ctypes.DEFAULT_MODE):
    with tempfile.NamedTemporaryFile(suffix=".so") as file:
        file.write(code)
        file.flush()
        return ctypes.CDLL(file.name, mode)


@functools.cache
def _run_grid():
    # It brings the maths library along, so that modules need link to nothing.
    code = _compile((_HERE / "grid.cpp").read_text(), "-O1", "-Wl,--no-as-needed", "-lm")
    run_grid = _open(code, ctypes.RTLD_GLOBAL).run_grid
    run_grid.argtypes = [ctypes.c_void_p, ctypes.c_char_p, *[ctypes.c_uint] * 3, ctypes.c_int]
    return run_grid


def _parameter_types(parameters):
    return [parameter.rpartition(" ")[0] for parameter in parameters.split(", ")]


class Program:
    """A module's kernels, each with an entry that takes its arguments from slots of eight bytes."""

    def __init__(self, text):
        self.kernels = {match[2]: match for match in _KERNEL.finditer(text)}
        entries = []
        for name, match in self.kernels.items():
            slots = ", ".join(f"*({c_type}*)(a + {8 * n})" for n, c_type in enumerate(_parameter_types(match[3])))
            entries.append(f'extern "C" void enter_{name}(const char* a) {{ {name}({slots}); }}')
            loaded[name] = match[0] + "\n"
        _run_grid()
        whole = "\n".join([(_HERE / "shim.h").read_text(), text, *entries])
        flags = ["-std=c++17", "-nostdlib", "-fno-exceptions", "-ffp-contract=off", "-fno-stack-protector"]
        flags += [optimisation, "-fno-strict-aliasing"]
        self.library = _open(_compile(whole, *flags, "-fno-asynchronous-unwind-tables", "-Wl,-Bsymbolic-functions"))

    def launch(self, name, grid, block, arguments):
        match = self.kernels[name]
        columns, rows = (*grid, 1)[:2]
        assert 0 < columns < 2**31 and 0 < rows < 2**16 and len(block) == 1 and 0 < block[0] <= int(match[1])
        types = _parameter_types(match[3])
        # CuPy checks none of this, and passes each NumPy scalar at its own width.
        assert [type(each) for each in arguments] == [_WIDTHS.get(c_type, np.uint64) for c_type in types]
        packed = b"".join(each.tobytes().ljust(8, b"\0") for each in arguments)
        pointers = [int(each) for each in arguments if type(each) is np.uint64]
        entry = ctypes.cast(self.library[f"enter_{name}"], ctypes.c_void_p)

        def run():
            fault = _run_grid()(entry, packed, columns, rows, block[0], "__shared__" in match[0])
            assert not fault, f"{name} {_FAULTS[fault]}"

        # An empty variable has no memory.
        return Work(name, run, tuple((pointer, 0) for pointer in pointers if pointer))
