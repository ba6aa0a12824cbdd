"""Engine choice, precision, tuning, graphs, and what a user is told when something is missing."""

import ctypes
import gc
import subprocess
import sys
import threading

import numpy as np
import pytest

import caffec
from caffec.backends import backends, cache
from caffec.backends.cuda.libraries import loader
from caffec.backends.cuda.libraries.cudnn import Convolution
from caffec.cli.main import main
from caffec.diagnostics import Diagnostic
from caffec.ir import opset
from caffec.ir.options import Options
from caffec.ir.unit import Mode
from tests.cuda.harness import WITH_PRODUCT, convolution_text, make_net, normal, work_of
from tests.cuda.host_gpu import STAND_INS
from tests.cuda.host_gpu.machine import machine
from tests.reference.closeness import relative_error

FEED = {"x": normal(2, 4, 6, 6)}


@pytest.mark.parametrize(
    ("kind", "settings", "engine"),
    [
        ("Convolution", "", "cudnn"),
        ("Deconvolution", "", "cudnn"),
        ("Convolution", "engine: CUDNN", "cudnn"),
        ("Convolution", "engine: CAFFE", "caffe"),
        ("Convolution", "dilation: 2 stride: 2", "caffe"),
        ("Convolution", "dilation: 2 engine: CAFFE", "caffe"),
    ],
)
def test_engine_choice(kind, settings, engine):
    net = make_net(convolution_text(settings=settings, kind=kind))
    nodes = net.graphs(Mode.FORWARD)[0].nodes
    assert [node.engine for node in nodes if isinstance(node.op, opset.Conv | opset.ConvDataGrad)] == [engine]


def test_cudnn_with_dilation_is_an_error():
    with pytest.raises(Diagnostic, match='layer "conv" asks for engine CUDNN') as caught:
        make_net(convolution_text(settings="dilation: 2 engine: CUDNN"))
    assert "engine: CUDNN" in caught.value.render()


def test_compiling_needs_no_cupy(tmp_path):
    (tmp_path / "net.prototxt").write_text(convolution_text())
    script = "import sys; sys.modules['cupy'] = sys.modules['cuda'] = None; from caffec.cli.main import main; main()"
    command = [sys.executable, "-c", script, "compile", "net.prototxt", "--backend", "cuda", "--dump-ir"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert "engine=cudnn" in done.stdout and "engine=caffe" in done.stdout, done.stderr


def test_load_runs_on_the_gpu(host_gpu, tmp_path):
    path = tmp_path / "net.prototxt"
    path.write_text(convolution_text().replace('type: "xavier"', "value: 0.5"))
    model = caffec.load(path, backend="cuda")
    assert "cudnn algorithm 1" in work_of(lambda: model.run(FEED))
    assert model.run({"x": np.ones((3, 4, 5, 7))})["y"].tolist() == np.full((3, 4, 3, 5), 18).tolist()


def errors_against_float64(**options):
    text = convolution_text((8, 64, 6, 6)) + WITH_PRODUCT
    feed = {"x": normal(8, 64, 6, 6)}
    exact = make_net(text, backend="cpu", dtype="float64", optimize=False).forward(feed).blobs
    return [relative_error(blob, exact[name]) for name, blob in make_net(text, **options).forward(feed).blobs.items()]


def test_float32_is_not_rounded_to_tf32(any_gpu):
    assert max(errors_against_float64()) < 3e-5


def test_tf32_on_request(host_gpu):
    assert all(1e-4 < error < 1e-2 for error in errors_against_float64(precision="tf32"))


def test_a_convolution_is_tuned_once(unopened_gpu):
    def run():
        return work_of(lambda: make_net(convolution_text()).forward(FEED, record=True))

    # Algorithm 0 is the fastest that works and fits.
    assert {"cudnn find", "cudnn algorithm 0"} <= set(run())
    unopened_gpu()
    assert [label for label in run() if "cudnn" in label] == ["cudnn algorithm 0"]
    for entry in cache.folder().iterdir():
        entry.write_bytes(entry.read_bytes()[:-1])
    unopened_gpu()
    assert {"cudnn find", "cudnn algorithm 0"} <= set(run())


def algorithms_of_a_pass(text, **options):
    """Forward, and both gradients."""
    # The first net's work includes the trials.
    for _ in range(2):
        net = make_net("force_backward: true" + text, **options)
        work = work_of(lambda net=net: net.backward(net.forward(FEED, record=True).blobs, observe=["x"]))
    return [int(label.split()[-1]) for label in work if label.startswith("cudnn algorithm")]


@pytest.mark.parametrize("quirk", ["timed_on_tensor_cores", "needing_tf32"])
@pytest.mark.parametrize(("precision", "algorithm"), [("exact", 1), ("tf32", 0)])
def test_tuning_goes_by_the_precision_asked_for(unopened_gpu, host_gpu, quirk, precision, algorithm):
    host_gpu.setattr(STAND_INS["cudnn"], quirk, [0])
    assert algorithms_of_a_pass(convolution_text(), precision=precision) == [algorithm] * 3


def inner_convolution_text(size):
    """The first convolution takes none of cuDNN's algorithms."""
    return (
        convolution_text(settings="engine: CAFFE pad: 1").replace('top: "y"', 'top: "features"')
        + f"""
        layer {{ name: "inner" type: "Convolution" bottom: "features" top: "y"
                 convolution_param {{ num_output: 4 kernel_size: {size} }} }}"""
    )


@pytest.mark.parametrize(("size", "algorithms"), [(3, [5, 5, 7]), (5, [1, 1, 1])])
def test_winograd_is_only_for_small_filters(unopened_gpu, host_gpu, size, algorithms):
    text = inner_convolution_text(size)
    # Its number is 7 forward, and 5 for the gradients.
    host_gpu.setattr(STAND_INS["cudnn"], "workspaces", {7: 0, 1: 0})
    make_net(text).forward(FEED, record=True)
    host_gpu.setattr(STAND_INS["cudnn"], "workspaces", {5: 0, 1: 0, 7: 0})
    assert sorted(algorithms_of_a_pass(text)) == algorithms


@pytest.mark.parametrize(("text", "algorithm"), [(convolution_text(), 1), (inner_convolution_text(3), 4)])
def test_winograd_and_fft_are_not_for_the_input(unopened_gpu, host_gpu, text, algorithm):
    # In every direction, numbers 4 and 5 are one or the other.
    host_gpu.setattr(STAND_INS["cudnn"], "workspaces", {4: 0, 5: 0, 1: 0})
    assert algorithms_of_a_pass(text) == [algorithm] * 3


def test_deterministic_runs_do_not_depend_on_timings(unopened_gpu, host_gpu):
    host_gpu.delattr(Convolution, "rank_algorithms")
    assert algorithms_of_a_pass(convolution_text(), deterministic=True) == [1] * 3


@pytest.mark.parametrize("deterministic", [False, True])
def test_what_cudnn_declines_runs_on_the_other_engine(unopened_gpu, host_gpu, deterministic):
    host_gpu.setattr(STAND_INS["cudnn"], "workspaces", {0: None})
    actual = make_net(convolution_text(), deterministic=deterministic).forward(FEED).blobs["y"]
    expected = make_net(convolution_text(), backend="cpu", optimize=False).forward(FEED).blobs["y"]
    assert relative_error(actual, expected) < 1e-5


def test_threads_share_a_gpu(any_gpu):
    nets = [make_net(convolution_text() + WITH_PRODUCT) for _ in range(3)]
    expected, results = nets[0].forward(FEED).blobs["y"], []

    def work(net):
        results.extend(net.forward(FEED).blobs["y"] for _ in range(5))

    threads = [threading.Thread(target=work, args=[net]) for net in nets]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert len(results) == 15 and all(relative_error(each, expected) < 1e-6 for each in results)


def test_a_failed_capture_leaves_the_stream_usable(host_gpu):
    net = make_net(convolution_text())
    device = net.device.gpu
    with pytest.raises(Diagnostic, match="GPU 0 failed"), device:
        device.capture(device.stream.synchronize)
    assert np.isfinite(net.forward(FEED).blobs["y"]).all()


def test_kernels_are_timed(any_gpu):
    net = make_net(convolution_text(settings="engine: CAFFE"))
    net.executor.timings = {}
    net.forward(FEED)
    assert len(net.executor.timings) == 2 and min(net.executor.timings.values()) > 0


def test_timed_kernels_are_queued_behind_a_delay(host_gpu):
    net = make_net(convolution_text())
    net.executor.timings = {}
    work = work_of(lambda: net.forward(FEED))
    assert work[work.index("event") - 1].startswith("delay")


def test_a_dropped_net_gives_its_memory_back(host_gpu):

    def run():
        net = make_net(convolution_text())
        for batch in (2, 2, 5, 5):
            net.forward({"x": normal(batch, 4, 6, 6)})

    used = []
    for _ in range(2):
        run()
        gc.collect()
        used.append(machine.used)
    assert used[0] == used[1]


def test_device_query(any_gpu, capfd):
    assert main(["device_query", "--gpu", "0"]) == 0
    log = capfd.readouterr().err
    assert "Device id:                     0" in log and "Total global memory:" in log


def complaint(**options):
    with pytest.raises(Diagnostic) as caught:
        make_net(convolution_text(), **options).forward(FEED)
    return caught.value


def test_missing_cupy(unopened_gpu, host_gpu):
    host_gpu.setitem(sys.modules, "cupy", None)
    assert complaint().code == "no-cupy" and "pip install 'caffec[cuda13]'" in complaint().help


@pytest.mark.parametrize(("status", "code"), [(35, "no-driver"), (100, "no-gpu")])
def test_missing_driver_or_gpu(unopened_gpu, host_gpu, status, code):
    host_gpu.setattr(machine, "failure", status)
    assert complaint().code == code and "nvidia-smi" in complaint().help


@pytest.mark.parametrize("missing", ["cudnn", "cublas", "nvrtc"])
def test_missing_library(unopened_gpu, host_gpu, missing):
    present = loader.open_library
    host_gpu.setattr(loader, "open_library", lambda name, _: (ctypes.CDLL if name == missing else present)(name))
    assert complaint().code == f"no-{missing}" and "pip install" in complaint().help


def test_bad_device_number(any_gpu):
    assert complaint(gpu=99).message == "there is no GPU 99"


def test_too_little_memory(any_gpu):
    device = backends.get("cuda").open(Options("cuda"))
    with pytest.raises(Diagnostic, match=r"MiB free, and the net needs 8388608 more\nhelp: use a smaller batch_size"):
        device.allocate(8 << 40)
    assert np.isfinite(make_net(convolution_text()).forward(FEED).blobs["y"]).all()
