"""The ctypes bindings and the stand-ins against NVIDIA's own headers and libraries."""

import ctypes
import inspect
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from caffec.backends.cuda.kernels.formulas import map_
from caffec.backends.cuda.libraries import cublas, cudnn, loader
from caffec.backends.cuda.libraries import nvrtc as nvrtc_module
from caffec.backends.cuda.source import module_text
from caffec.backends.cuda.tensor import Tensor
from caffec.diagnostics import Diagnostic, InternalError
from caffec.ir import opset
from caffec.ir.formula import IDENTITY
from caffec.ir.window import Window
from tests.cuda.host_gpu import STAND_INS

HEADERS = ["cublas_v2.h", "cudnn.h", "nvrtc.h"]
INCLUDES = "".join(f"#include <{name}>\n" for name in [*HEADERS, "stddef.h"])
LIBRARIES = [cublas.Cublas, cudnn.Cudnn, nvrtc_module.Nvrtc]
SCALARS = {
    "int": ctypes.c_int,
    "size_t": ctypes.c_size_t,
    "long long int": ctypes.c_longlong,
    "double": ctypes.c_double,
}


@pytest.fixture(scope="module")
def gcc():
    """Runs on some C that follows the headers."""
    folders = [folder for root in sys.path for folder in Path(root).glob("nvidia/*/include")]
    needed = [*HEADERS, "cuda_runtime.h", "crt/host_config.h", "nv/target"]
    if not shutil.which("gcc") or not all(any((folder / name).exists() for folder in folders) for name in needed):
        pytest.skip("checking against NVIDIA's headers needs gcc and the packages in tests/cuda/requirements.txt")

    def run(text, *flags):
        command = ["gcc", "-x", "c", "-", "-w", *flags, *(f"-I{folder}" for folder in folders)]
        done = subprocess.run(command, input=INCLUDES + text, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    return run


class Declarations:
    def __init__(self, text):
        self.text = " ".join(text.split())
        self.enums = set(re.findall(r"typedef enum \w* ?\{[^}]*\} (\w+)", self.text))
        self.handles = set(re.findall(r"typedef struct \w+ ?\* ?(\w+)", self.text))

    def function(self, name):
        """Its result's type, and its parameters' types by name."""
        start = self.text.index(name + "(")
        result, parameters = re.search(rf"(\w+ ?\*?) ?\b{name}\(([^)]*)\)", self.text[start - 40 :]).groups()
        parsed = [re.fullmatch(r"(.*?)(\w+)(\[\])?", each.strip()).groups("") for each in parameters.split(",")]
        return self._c_type(result), {name: self._c_type(kind + brackets) for kind, name, brackets in parsed}

    def _c_type(self, text):
        text = re.sub(r"\bconst\b", "", text).strip()
        if re.fullmatch(r"char ?\*", text):
            return ctypes.c_char_p
        if "*" in text or "[" in text or text in self.handles:
            return ctypes.c_void_p
        return ctypes.c_int if text in self.enums or text == "cudaDataType" else SCALARS[text]


@pytest.fixture(scope="module")
def declarations(gcc):
    return Declarations(gcc("", "-E", "-P"))


@pytest.mark.parametrize("library", LIBRARIES, ids=lambda library: library.title)
def test_prototypes(library, declarations):
    assert declarations.function(library.explainer)[0] is ctypes.c_char_p
    for name, types in library.prototypes.items():
        result, parameters = declarations.function(name)
        # Strings that come back are written into buffers.
        strings = {ctypes.c_char_p: ctypes.c_void_p} if name.startswith("nvrtcGet") else {}
        assert (result, [strings.get(each, each) for each in parameters.values()]) == (ctypes.c_int, types), name
        # Types cannot tell x from w. Names can, and the stand-in computes by them.
        stand_in = getattr(STAND_INS[library.title.lower()], name)
        assert list(inspect.signature(stand_in).parameters) == list(parameters), name


def test_enums(gcc):
    constants = {
        name: value
        for module in (cublas, cudnn, nvrtc_module)
        for name, value in vars(module).items()
        if re.match("CUBLAS_|CUDA_|CUDNN_|NVRTC_|M.*_VERSION|PATCH_", name)
    }
    assert len(constants) > 20
    gcc("".join(f'_Static_assert({name} == {value}, "");\n' for name, value in constants.items()), "-fsyntax-only")


@pytest.mark.parametrize("direction", ["Fwd", "BwdData", "BwdFilter"])
def test_structs(gcc, direction):
    struct = f"cudnnConvolution{direction}AlgoPerf_t"
    claims = [f"sizeof({struct}) == {ctypes.sizeof(cudnn.AlgoPerf)}"]
    for name, c_type in cudnn.AlgoPerf._fields_:
        field, member = getattr(cudnn.AlgoPerf, name), f"(({struct}*)0)->{name}"
        claims += [f"offsetof({struct}, {name}) == {field.offset}", f"sizeof({member}) == {field.size}"]
        claims.append(f"_Generic({member}, float: 1, default: 0) == {int(c_type is ctypes.c_float)}")
    gcc("".join(f'_Static_assert({claim}, "");\n' for claim in claims), "-fsyntax-only")


def test_the_real_cublas_has_every_function(gcc, nvrtc):
    library = cublas.Cublas.__new__(cublas.Cublas)
    super(cublas.Cublas, library).__init__()
    assert library.functions[library.explainer](cublas.CUBLAS_STATUS_ALLOC_FAILED) == b"the resource allocation failed"


@pytest.mark.parametrize("dtype", ["float32", "float64", "bfloat16", "float16"])
@pytest.mark.parametrize(("size", "nhwc"), [((9,), False), ((9, 8), False), ((9, 8), True), ((9, 8, 7), False)])
def test_the_real_cudnn_accepts_our_descriptors(gcc, size, nhwc, dtype):
    axes = len(size)
    window = Window((3, 2, 1)[:axes], (2, 1, 3)[:axes], (1, 0, 2)[:axes], (1, 2, 1)[:axes])
    shapes = [(2, 4, *size), (6, 2, *window.kernel), (2, 6, *window.convolved(size))]
    tensors = [Tensor.packed(0, shape, dtype) for shape in shapes]
    library = cudnn.Cudnn()
    assert library.version.startswith("9.")
    convolution = cudnn.Convolution(library, cudnn.Direction.FORWARD, window, 2, tensors, tf32=False, nhwc=nhwc)
    assert convolution._bias and all(convolution._activations)
    output_size = loader.open_library("cudnn").cudnnGetConvolutionNdForwardOutputDim
    result = (ctypes.c_int * len(convolution.shapes[2]))()
    operands = (convolution.geometry, *convolution.descriptors[:2])
    assert output_size(*operands, len(result), result) == 0
    assert tuple(result) == convolution.shapes[2]


def test_nvrtc_reports_errors(nvrtc):
    with pytest.raises(InternalError, match="no_such_name"):
        nvrtc.compile("__global__ void f() { no_such_name(); }", "sm_90")
    with pytest.raises(Diagnostic, match="cannot compile for this GPU"):
        nvrtc.compile("", "sm_20")


def test_nvrtc_works_when_another_package_loaded_it_first(nvrtc):
    script = f"""
import ctypes
from caffec.backends.cuda.libraries.nvrtc import Nvrtc
ctypes.CDLL({loader.open_library("nvrtc")._name!r})
print(Nvrtc().compile("__global__ void f() {{}}", "sm_90")[1:4].decode())
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.stdout == "ELF\n", done.stderr


def test_one_kernel_serves_every_size(nvrtc):
    def copy(*shape):
        (launch,) = map_(None, opset.Map(IDENTITY), *(Tensor.packed(at, shape, "float32") for at in (256, 512)))
        return launch.text

    assert copy(8, 3, 224, 224) == copy(1, 64, 10, 6)
    assert nvrtc.compile(module_text([copy(4)]), "sm_90").startswith(b"\x7fELF")


@pytest.mark.parametrize(("major", "folder"), [(12, "cublas"), (13, "cu13")])
def test_the_libraries_follow_cupy_s_cuda(tmp_path, monkeypatch, major, folder):
    for each, number in (("cublas", 12), ("cu13", 13)):
        (lib := tmp_path / "nvidia" / each / "lib").mkdir(parents=True)
        for name in ("cublas", "cublasLt"):
            (lib / f"lib{name}.so.{number}").touch()
    opened = []
    monkeypatch.setattr(sys, "path", [str(tmp_path)])
    monkeypatch.setattr(ctypes, "CDLL", opened.append)
    loader.open_library("cublas", major)
    assert opened == [f"{tmp_path}/nvidia/{folder}/lib/lib{name}.so.{major}" for name in ("cublasLt", "cublas")]


def test_another_cudnn_on_the_library_path_is_not_mixed_in(gcc, tmp_path):
    gcc("", "-shared", "-o", str(tmp_path / "libcudnn_graph.so.9"))
    script = """
from caffec.backends.cuda.libraries.cudnn import Cudnn
Cudnn().create("cudnnCreateTensorDescriptor")
print(open("/proc/self/maps").read())
"""
    environment = os.environ | {"LD_LIBRARY_PATH": str(tmp_path)}
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, env=environment)
    assert "nvidia/cudnn/lib/libcudnn_graph" in done.stdout and str(tmp_path) not in done.stdout, done.stderr


def test_a_jetson_is_told_of_jetpack(tmp_path, monkeypatch):
    monkeypatch.setattr(loader, "_JETSON_MARK", tmp_path)
    assert "nvidia-jetpack" in loader.install_advice()
