"""Every native kernel once. It is short enough to run under emulation, as `test_foreign.py` does."""

import ctypes

import numpy as np
import pytest

from caffec.backends.cpu.native import host_target, integer, loader, native
from caffec.backends.cpu.native.codegen import jit
from caffec.backends.cpu.native.codegen.dot_products import dot_product_of
from caffec.backends.cpu.native.codegen.values import I64
from caffec.ir.kernels import KernelTable
from caffec.ir.options import Options
from tests.compiler.nets import given, layer
from tests.conformance.case import Case
from tests.conformance.engines import REFERENCE, Engine
from tests.conformance.oracle import expected_results
from tests.conformance.runner import Runner, full_results
from tests.conformance.table import entries
from tests.conformance.trial import build, trial_of
from tests.native.int8_net import checked_int8_net
from tests.native.nets import FILLERS, assert_matches_reference, convolution
from tests.reference.closeness import assert_close

ENTRIES = {str(entry): entry for entry in entries(Case)}
CASES = [
    "classification.Softmax.last_axis",
    "convolution.Convolution.many_channels",
    "convolution.Deconvolution.depthwise",
    "forks.Dropout.does_not_scale_in_training",
    "forks.Interp.to_a_size",
    "forks.PSROIPooling.regions",
    "forks.ROIPooling.regions",
    "forks.ShuffleChannel.two_groups",
    "normalization.LRN.across_channels",
    "pooling.Pooling.average_counts_padding_but_not_overhang",
    "pooling.SPP.bins_are_not_adaptive",
    "recorded_forks.ROIAlign.adaptive",
    "recorded_forks.Reverse.in_time",
    "recurrent.LSTM.state_carries_over",
    "shaping.ArgMax.axis",
    "shaping.Embed.no_bias",
]
# Their kernels call the C library, which the loader has to find in the process.
LIBRARY_CASES = [
    ("activations.Power.general", "float32"),
    ("activations.Power.general", "float64"),
    ("activations.Exp.affine", "float64"),
    ("activations.Log.affine", "float64"),
    ("activations.TanH.plain", "float64"),
]


def check_case(name, **options):
    trial = trial_of(ENTRIES[name])
    results = full_results(Runner(trial, Engine("native", Options(**options))), trial)
    assert_close(results, expected_results(ENTRIES[name]), name)


def check_kernels_of_no_case():
    """Conformance cases are too small for some kernels, and no stock layer has the last two."""
    square = convolution("num_output: 32 kernel_size: 3 pad: 1")
    assert_matches_reference([convolution("num_output: 32 kernel_size: 1"), square], (2, 4, 20, 20))
    assert_matches_reference([convolution("num_output: 1 kernel_size: 3")], (1, 16, 6, 6))
    # Its sums are taken in the convolution's epilogue.
    filters = 'num_output: 32 kernel_size: 1 bias_term: false weight_filler { type: "xavier" }'
    pointwise = "Convolution", f"convolution_param {{ {filters} }}"
    assert_matches_reference([pointwise, ("BatchNorm", "")], (2, 4, 20, 20))
    wide = "InnerProduct", f"inner_product_param {{ num_output: 1024 {FILLERS} }}"
    assert_matches_reference([wide], (1, 512), "TEST")

    text = given("x", 2, 8, 6, 6) + given("regions", 2, 5) + layer("y", "OpsOfNoStockLayer", "x regions")
    regions = np.float32([[0, 0, 1, 4, 5], [1, 2, 0, 5, 3]])
    feed = {"x": np.random.default_rng(0).standard_normal((2, 8, 6, 6)), "regions": regions}
    found, expected = (build(text, "TEST", x).forward(feed).blobs for x in (Engine("native", Options()), REFERENCE))
    assert_close(found, expected, "NMS and batched products")


@pytest.fixture
def all_in_bytes(monkeypatch):
    """Every layer runs on bytes, whether or not that is faster."""
    monkeypatch.setattr(integer, "weight_limit", lambda node, target: dot_product_of(target).limit)


def test_every_kernel_gives_the_expected_numbers(all_in_bytes, monkeypatch):
    used, kernel_of = set(), KernelTable.kernel_of

    def noting(table, node):
        used.update(node.pattern.split("+") if node.engine == native.name else ())
        return kernel_of(table, node)

    monkeypatch.setattr(KernelTable, "kernel_of", noting)
    # Code for other sizes would never run here, and LLVM is slow under emulation.
    monkeypatch.setattr(loader, "load_alternatives", lambda *_: None)
    for name in CASES:
        check_case(name)
    check_kernels_of_no_case()
    checked_int8_net({"precision": "int8"})
    assert used == {op for pattern in native.kernels.loaded() for op in pattern.split("+")}


@pytest.mark.parametrize(("name", "dtype"), LIBRARY_CASES)
def test_kernels_find_the_c_library(name, dtype):
    check_case(name, dtype=dtype)


def _reverse_through_the_stack(k, words):
    source, target, count = k.parameters
    frame = k.wrap(k.builder.ptrtoint(k.prologue.alloca(I64, words), I64))
    for index in k.range(0, count):
        k.set_word(frame, index, k.word(source, index))
    for index in k.range(0, count):
        k.set_word(target, index, k.word(frame, count - index - 1))


def test_a_function_may_have_a_stack_frame_of_many_pages():
    """On Windows it calls `__chkstk`."""
    source, target = np.arange(20_000, dtype=np.int64), np.zeros(20_000, np.int64)
    address = jit.address_of(jit.Code(_reverse_through_the_stack, (len(source),), host_target(), "float32"))
    ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 3)(address)(source.ctypes.data, target.ctypes.data, len(source))
    np.testing.assert_array_equal(target, source[::-1])
