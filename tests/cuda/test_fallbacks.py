"""A GPU or a library that misbehaves costs speed and a line in the log, and never a wrong result."""

import logging

import pytest

from caffec.backends.cuda.libraries.cudnn import Convolution
from caffec.diagnostics import Diagnostic
from caffec.ir.options import PRODUCT_ULPS
from caffec.ir.unit import Mode
from tests.cuda.harness import convolution_text, make_net, normal, work_of
from tests.cuda.host_gpu import STAND_INS
from tests.reference.closeness import relative_error

CUDNN = STAND_INS["cudnn"]
FEED = {"x": normal(2, 4, 6, 6)}
PLAIN = convolution_text(settings="bias_term: false")
BLOCK = (
    convolution_text(settings='pad: 1 bias_filler { type: "gaussian" }')
    + """
    layer { name: "scale" type: "Scale" bottom: "y" top: "y" scale_param { filler { type: "gaussian" } } }
    layer { name: "sum" type: "Eltwise" bottom: "y" bottom: "x" top: "sum" }
    layer { name: "relu" type: "ReLU" bottom: "sum" top: "sum" }"""
)


@pytest.fixture(autouse=True)
def _new_machine(unopened_gpu, caplog):
    caplog.set_level(logging.INFO, "caffec")


def run(net, text=PLAIN, feed=FEED):
    """Checks its output, and gives the labels of its work that is no copy."""
    results = {}
    work = work_of(lambda: results.update(net.forward(feed).blobs))
    for name, expected in make_net(text, "TEST", "cpu", optimize=False).forward(feed).blobs.items():
        assert relative_error(results[name], expected) < 2 * PRODUCT_ULPS.get(net.options.precision, 1e-5)
    return [label for label in work if label not in ("upload", "download", "memset")]


@pytest.mark.parametrize("precision", ["exact", "bf16"])
@pytest.mark.parametrize(
    ("quirk", "reason"), [("wrong", "differs from engine caffe by 1."), ("failing", "status 5000")]
)
def test_a_bad_algorithm_gives_way_to_the_next(host_gpu, caplog, precision, quirk, reason):
    host_gpu.setattr(CUDNN, quirk, [0])
    work = run(make_net(PLAIN, precision=precision))
    assert [label for label in work if "cudnn" in label][-1] == "cudnn algorithm 1"
    assert "Algorithm 0 for cuDNN's conv" in caplog.text and reason in caplog.text


@pytest.mark.parametrize("precision", ["exact", "tf32", "bf16", "fp16"])
def test_the_last_gives_way_to_engine_caffe(host_gpu, caplog, precision):
    host_gpu.setattr(CUDNN, "wrong", [0, 1])
    run(make_net(BLOCK, "TEST", precision=precision), BLOCK)
    assert "engine caffe takes over" in caplog.text


def test_a_block_is_one_call_unless_cudnn_refuses(host_gpu, caplog):
    def after_the_convolution():
        return " ".join(run(make_net(BLOCK, "TEST"), BLOCK)).rpartition("cudnn algorithm 0")[2].split()

    # The look for NaN follows either way.
    fused = after_the_convolution()
    assert fused[0].startswith("reduce") and "gives way" not in caplog.text
    host_gpu.setattr(CUDNN, "can_fuse", False)
    epilogue, *rest = after_the_convolution()
    assert epilogue.startswith("map") and rest == fused and "gives way" in caplog.text


def test_a_failure_in_a_run_falls_back_for_good(host_gpu, caplog):
    net = make_net(PLAIN)
    net.executor.link(next(net.declared_units(Mode.FORWARD)))
    host_gpu.setattr(CUDNN, "failing", [0])
    assert "cublas" in run(net)
    assert run(net) == ["graph"] and caplog.text.count("gives way") == 1


def test_a_failed_capture_falls_back_to_launches(host_gpu, caplog):
    host_gpu.setattr(CUDNN, "can_be_captured", False)
    net = make_net(PLAIN)
    assert [run(net) for _ in range(3)][1:] == [["cudnn algorithm 0"]] * 2
    assert caplog.text.count("Cannot capture a CUDA graph") == 1


def test_a_failed_tuning_is_tried_again(host_gpu):
    def run_out_of_memory(*_):
        raise Diagnostic("out-of-gpu-memory", "cuDNN ran out of GPU memory")

    for failure in (run_out_of_memory, lambda *_: []):
        with host_gpu.context() as patch:
            patch.setattr(Convolution, "rank_algorithms", failure)
            assert run(make_net(PLAIN))[-1] == "cudnn algorithm 1"
    assert run(make_net(PLAIN))[-1] == "cudnn algorithm 0"


def test_a_nearby_size_is_checked_but_not_timed():
    net = make_net(PLAIN)
    first, nearby, far = (run(net, feed={"x": normal(2, 4, size, size)}) for size in (6, 7, 12))
    assert ["cudnn find" in work for work in (first, nearby, far)] == [True, False, True]
    assert nearby.count("cudnn algorithm 0") == 2


@pytest.mark.parametrize(("precision", "math"), [("exact", 3), ("tf32", 1)])
def test_an_algorithm_runs_with_the_math_that_it_was_timed_with_unless_that_rounds(host_gpu, precision, math):
    host_gpu.setattr(CUDNN, "timed_on_tensor_cores", [0, 1])
    run(make_net(PLAIN, precision=precision))
    assert CUDNN.math == math
