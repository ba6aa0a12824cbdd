"""What real Caffe 1.0.0 cannot show: errors that abort it, and the parts that are broken or missing there."""

import copy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import caffe
from caffe import _context
from caffe import layers as L
from caffec.backends.cuda import presence
from caffec.cli.main import main
from caffec.diagnostics import Diagnostic


@pytest.fixture
def files():
    """A net whose output is each channel's mean."""
    n = caffe.NetSpec()
    n.data = L.Input(shape={"dim": [4, 3, 8, 8]})
    n.same = L.Scale(n.data)
    n.pool = L.Pooling(n.same, pool=caffe.params.Pooling.AVE, global_pooling=1)
    n.mean = L.Flatten(n.pool)
    Path("net.prototxt").write_text(str(n.to_proto()))
    caffe.Net("net.prototxt", caffe.TEST).save("net.caffemodel")
    return "net.prototxt", "net.caffemodel"


def test_importing_caffe_imports_nothing_heavy():
    script = "import sys, caffe; print(sorted({'numpy', 'caffec', 'google'} & set(sys.modules)))"
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout == "[]\n"


def test_every_name_is_there():
    assert caffe._caffe.Net is caffe.pycaffe.Net is caffe.Net
    assert all(getattr(caffe, name) is not None for name in dir(caffe) if not name.startswith("__"))
    assert (caffe.proto.caffe_pb2.TEST, caffe.proto.caffe_pb2.Phase.Value("TRAIN")) == (caffe.TEST, caffe.TRAIN)


@pytest.mark.parametrize(
    ("misuse", "error", "words"),
    [
        (lambda net: caffe.Net("absent.prototxt", caffe.TEST), RuntimeError, "absent.prototxt"),
        (lambda net: caffe.Net("net.prototxt", "absent.caffemodel", caffe.TEST), RuntimeError, "absent.caffemodel"),
        (lambda net: caffe.Net("net.prototxt", 2), Diagnostic, "not a phase"),
        (lambda net: net.forward(end="pol"), ValueError, 'did you mean "pool"'),
        (lambda net: net.forward(blobs=["pol"]), KeyError, "pol"),
        (lambda net: net.forward(date=np.zeros((4, 3, 8, 8))), Diagnostic, 'takes "data"'),
        (lambda net: net.forward(data=np.zeros((1, 3, 8, 8))), Diagnostic, "reshape"),
        (lambda net: net.forward(data=np.zeros((4, 3, 9, 9))), Diagnostic, "reshape"),
        (lambda net: net.forward_all(), Diagnostic, "by blob name"),
        (lambda net: (net.blobs["data"].reshape(4, 2, 8, 8), net.forward()), Diagnostic, 'layer "same"'),
        (lambda net: (net.blobs["data"].reshape(4, 2, 8, 8), net.reshape()), Diagnostic, 'layer "same"'),
        (lambda net: net.params["same"][0].reshape(5), Diagnostic, "cannot become"),
        (lambda net: setattr(net.blobs["data"], "data", 0), AttributeError, "data"),
        (lambda net: net.set_input_arrays(np.zeros(1), np.zeros(1)), Diagnostic, "MemoryData"),
        (lambda net: caffe.NCCL(None, b""), Diagnostic, "not exchanged"),
        (lambda net: L.Pooling(L.Input(), kernal_size=2).to_proto(), AttributeError, "kernal_size"),
    ],
)
def test_a_mistake_raises_and_the_net_carries_on(files, misuse, error, words):
    net = caffe.Net(*files, caffe.TEST)
    with pytest.raises(error, match=words):
        misuse(net)
    net.blobs["data"].reshape(4, 3, 8, 8)
    np.testing.assert_allclose(net.forward(data=np.ones((4, 3, 8, 8)))["mean"], 1)


@pytest.fixture
def no_cupy(monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", None)
    monkeypatch.setattr(_context._Process, "warned_of_cpu", False)


def test_without_a_gpu_a_script_is_warned_once_and_runs(files, no_cupy, monkeypatch, caplog):
    monkeypatch.setattr(presence, "has_nvidia_hardware", lambda: False)
    for _ in range(2):
        caffe.set_device(3)
        caffe.set_mode_gpu()
    assert caplog.text.count("warning[running-on-cpu]") == 1
    assert caffe.Net(*files, caffe.TEST).forward()["mean"].shape == (4, 3)


@pytest.mark.parametrize(
    ("contents", "found"),
    [
        ({"sys/bus/pci/devices/1/vendor": "0x10de\n", "sys/bus/pci/devices/1/class": "0x030200\n"}, True),
        ({"sys/bus/pci/devices/1/vendor": "0x10de\n", "sys/bus/pci/devices/1/class": "0x060400\n"}, False),
        ({"sys/bus/pci/devices/1/vendor": "0x8086\n", "sys/bus/pci/devices/1/class": "0x030000\n"}, False),
        ({"dev/nvidia2": ""}, True),
        ({"nvidia-smi": "#!/bin/sh\necho 'GPU 0: Some GPU'"}, True),
        ({"nvidia-smi": "#!/bin/sh\necho 'No devices were found'; exit 6"}, False),
    ],
)
def test_a_gpu_is_found_without_cupy(contents, found, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    for name, text in contents.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)
        Path(name).chmod(0o755)
    assert presence.has_nvidia_hardware(tmp_path) == found


def test_a_gpu_that_cannot_be_used_is_an_error_that_changes_nothing(files, no_cupy, monkeypatch):
    monkeypatch.setattr(presence, "has_nvidia_hardware", lambda: True)
    caffe.set_device(0)
    with pytest.raises(Diagnostic, match="pip install"):
        caffe.set_mode_gpu()
    assert caffe.Net(*files, caffe.TEST).forward()["mean"].shape == (4, 3)


def test_a_solver_that_would_train_apart_from_its_peers_is_refused():
    Path("solver.prototxt").write_text('net: "net.prototxt"')
    caffe.set_solver_count(2)
    try:
        with pytest.raises(Diagnostic, match="not exchanged"):
            caffe.SGDSolver("solver.prototxt")
    finally:
        caffe.set_solver_count(1)


def test_weights_go_through_hdf5(files):
    net, other = (caffe.Net(*files, caffe.TEST) for _ in range(2))
    net.params["same"][0].data[...] = [1, 2, 3]
    net.save_hdf5("net.h5")
    other.load_hdf5("net.h5")
    assert other.params["same"][0].data.tolist() == [1, 2, 3]


def test_the_classifier_averages_ten_crops(files):
    image = np.random.default_rng(0).random((10, 12, 3), np.float32)
    corners = [(0, 0), (0, 4), (2, 0), (2, 4), (1, 2)]
    expected = np.mean([image[y : y + 8, x : x + 8] for y, x in corners], axis=(0, 1, 2))
    scores = caffe.Classifier(*files, image_dims=(10, 12), channel_swap=(2, 1, 0)).predict([image, 2 * image])
    np.testing.assert_allclose(scores, [expected[::-1], 2 * expected[::-1]], 1e-5)


def test_the_detector_pads_context_outside_the_image_with_the_mean(files):
    Image.new("RGB", (40, 40), (200, 100, 50)).save("flat.png")
    windows = np.array([[15, 15, 22, 22], [0, 0, 7, 7]])
    detector = caffe.Detector(*files, mean=np.array([10.0, 20, 30]), raw_scale=255, context_pad=2)
    inside, corner = detector.detect_windows(iter([("flat.png", windows)]))
    np.testing.assert_allclose(inside["prediction"], [190, 80, 20], 1e-5)
    np.testing.assert_allclose(corner["prediction"], np.array([190, 80, 20]) * 36 / 64, 1e-5)
    assert (corner["filename"], corner["window"].tolist()) == ("flat.png", [0, 0, 7, 7])


@pytest.mark.parametrize(
    ("mode", "colour", "rgb", "grey"),
    [
        ("RGB", (255, 0, 51), (1, 0, 0.2), 0.2125 + 0.2 * 0.0721),
        ("RGBA", (255, 0, 0, 51), (1, 0, 0), 0.2125 * 0.2 + 0.8),
        ("P", (0, 255, 0), (0, 1, 0), 0.7154),
        ("L", 51, (0.2,) * 3, 0.2),
        ("I;16", 13107, (0.2,) * 3, 0.2),
    ],
)
def test_load_image(mode, colour, rgb, grey):
    Image.new(mode, (3, 2), colour).save("image.png")
    for color, expected in [(True, rgb), (False, [grey])]:
        image = caffe.io.load_image("image.png", color)
        assert image.dtype == np.float32
        np.testing.assert_allclose(image, np.tile(expected, (2, 3, 1)), 1e-6)


def test_the_transformer_resizes_a_mean_and_leaves_the_callers_image_alone():
    transformer = caffe.io.Transformer({"data": (1, 1, 2, 2)})
    transformer.set_transpose("data", (2, 0, 1))
    transformer.set_mean("data", np.full((5, 5), 0.25))
    image = np.ones((2, 2, 1), np.float32)
    prepared = transformer.preprocess("data", image)
    assert (prepared.tolist(), image.min()) == ([[[0.75] * 2] * 2], 1)
    np.testing.assert_array_equal(transformer.deprocess("data", prepared), image)


def test_a_net_spec_may_be_deep_and_can_be_copied():
    n = caffe.NetSpec()
    n.first = top = L.Input()
    for _ in range(3000):
        top = L.ReLU(top)
    n.last = top
    assert len(copy.copy(n).to_proto().layer) == 3001
    assert not hasattr(n, "other")


def test_drawing_goes_by_the_extension_and_the_phase():
    net = caffe.to_proto(L.Dropout(L.Input(), name="noise", include={"phase": caffe.TRAIN}))
    caffe.draw.draw_net_to_file(net, "net.png")
    with Image.open("net.png") as picture:
        assert picture.format == "PNG"
    assert [b"noise" in caffe.draw.draw_net(net, "LR", "raw", phase) for phase in (None, caffe.TEST)] == [True, False]


def test_drawing_shows_multipliers_and_edge_labels_on_request():
    net = caffe.to_proto(L.TanH(L.InnerProduct(L.Input(), num_output=7, param=[{"lr_mult": 0.1}])))
    for kind in ("raw", "svg"):
        pictures = [caffe.draw.draw_net(net, "LR", kind, display_lrm=shown) for shown in (True, False)]
        assert [b"lr mult: 0.1, 1" in picture for picture in pictures] == [True, False]
    pytest.importorskip("pydot")
    graphs = [caffe.draw.get_pydot_graph(net, "LR", label_edges=shown) for shown in (True, False)]
    assert ['label="7"' in graph.to_string() for graph in graphs] == [True, False]


def test_the_label_functions_give_the_text_of_caffe():
    pool = L.Pooling(L.Convolution(L.Input(), name="c", num_output=4, kernel_size=3), name="p", pool=1, kernel_size=2)
    _, conv, pool = caffe.to_proto(pool).layer
    assert caffe.draw.get_layer_label(conv, "LR") == r'"c\n(Convolution)\nkernel size: 3\nstride: 1\npad: 0"'
    assert caffe.draw.get_layer_label(pool, "TB") == '"p (AVE Pooling) kernel size: 2 stride: 1 pad: 0"'
    assert [caffe.draw.get_edge_label(layer) for layer in (conv, pool)] == ["4", '""']
    assert caffe.draw.get_pooling_types_dict() == {0: "MAX", 1: "AVE", 2: "STOCHASTIC"}


def test_the_timer_keeps_its_last_interval(monkeypatch):
    monkeypatch.setattr("caffe._timer.time", type("Clock", (), {"perf_counter": iter([1, 1.5]).__next__}))
    timer = caffe.Timer()
    timer.start()
    assert (timer.ms, timer.ms) == (500, 500)


def test_caffe_train_runs_subclasses_of_layer(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parent / "scripts")
    n = caffe.NetSpec()
    n.x, n.y = L.Python(module="own_layers", layer="Points", param_str='{"seed": 1}', ntop=2)
    n.guess = L.InnerProduct(n.x, num_output=2)
    n.loss = L.Python(n.guess, n.y, module="own_layers", layer="SquaredError", loss_weight=1)
    Path("net.prototxt").write_text(str(n.to_proto()))
    Path("plane.prototxt").write_text('net: "net.prototxt" base_lr: 0.2 lr_policy: "fixed" max_iter: 100')
    assert not main(["train", "-solver", "plane.prototxt"])
    weights = caffe.Net("net.prototxt", "plane_iter_100.caffemodel", caffe.TEST).params["guess"][0].data
    np.testing.assert_allclose(weights, [[1, 0, -1], [0, 1, -1]], atol=1e-4)


@pytest.mark.parametrize(("name", "dtype"), [("grey.png", np.uint16), ("grey.tif", np.uint16), ("grey.tif", np.int32)])
def test_load_image_scales_deep_pixels_by_their_type(name, dtype, tmp_path):
    from PIL import Image

    Image.fromarray(np.array([[0, np.iinfo(dtype).max]], dtype)).save(tmp_path / name)
    assert caffe.io.load_image(tmp_path / name, color=False).ravel().tolist() == [0, 1]
