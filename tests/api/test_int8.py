"""Calibrating a net for int8, and what can be done with its plan."""

import dataclasses
import pickle
import zipfile
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import caffe
import caffec
from caffec.api import calibration
from caffec.backends.cpu.native import integer
from caffec.backends.cpu.native.codegen.dot_products import dot_product_of
from caffec.cli.main import main
from tests.compiler.nets import given, layer
from tests.native.nets import FILLERS
from tests.training.samples import refusal

SHAPE = (1, 3, 24, 24)
SAMPLES = np.random.default_rng(0).uniform(-100, 150, (9, *SHAPE[1:])).astype(np.float32)


def conv(name, bottom, outputs):
    return layer(
        name, "Convolution", bottom, fields=f"convolution_param {{ num_output: {outputs} kernel_size: 3 {FILLERS} }}"
    )


NET = (
    given("data", *SHAPE)
    + conv("first", "data", 16)
    + layer("relu", "ReLU", "first", "first")
    + conv("second", "first", 24)
    + layer("pool", "Pooling", "second", fields="pooling_param { kernel_size: 2 stride: 2 }")
    + layer("scores", "InnerProduct", "pool", fields=f"inner_product_param {{ num_output: 40 {FILLERS} }}")
)


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    # Whether or not that is faster on this CPU.
    monkeypatch.setattr(integer, "weight_limit", lambda node, target: dot_product_of(target).limit)
    Path("net.prototxt").write_text(NET)
    caffe.set_random_seed(1)
    net = caffe.Net("net.prototxt", caffe.TEST)
    net.save("net.caffemodel")
    return net


def compiled(calibrate=None, weights="net.caffemodel", **keywords):
    calibrate = {"data": SAMPLES} if calibrate is None else calibrate
    return caffec.compile("net.prototxt", weights=weights, precision="int8", calibrate=calibrate, **keywords)


def error_of(plan, x=SAMPLES[:2], weights="net.caffemodel"):
    found, exact = (
        caffec.load(*each).run({"data": x})["scores"]
        for each in [(plan,), (caffec.compile("net.prototxt", weights=weights),)]
    )
    return np.linalg.norm(found - exact) / np.linalg.norm(exact)


def command(*words):
    return main(list(words))


def test_the_report_gives_the_error_against_float32():
    plan = compiled()
    error = error_of(plan, SAMPLES)
    assert 1e-3 < error < 0.03
    assert plan.report[0] == f"3 of 3 layers run in int8, and the result is {error:.1%} from float32's"
    assert all(f'"{name}"' in plan.report[1] for name in ("first", "second", "scores"))


def test_rounding_the_weights_leaves_no_bias():
    plan = compiled({"data": SAMPLES / 50 + 100})
    corrected = error_of(plan, SAMPLES / 50 + 100)
    plan.options = dataclasses.replace(plan.options, scales=tuple(x._replace(means=()) for x in plan.options.scales))
    plan.compiled.clear()
    assert corrected < 0.9 * error_of(plan, SAMPLES / 50 + 100)


def test_the_scales_travel_with_the_plan():
    plan, feed = compiled(), {"data": SAMPLES[:3]}
    plan.save("net.plan")
    expected = caffec.load(plan).run(feed)["scores"]
    model = caffec.load("net.plan")
    for each in model, pickle.loads(pickle.dumps(model)):
        np.testing.assert_array_equal(each.run(feed)["scores"], expected)
    assert "integer_conv" in zipfile.ZipFile("net.plan").read("steps.txt").decode()


def test_a_layer_that_would_lose_too_much_stays_in_float32(files):
    # One huge channel leaves no bits for the others, which are all that the next layer reads.
    files.params["first"][0].data[0] *= 300
    files.params["second"][0].data[:, 0] = 0
    files.save("uneven.caffemodel")
    plan = compiled(weights="uneven.caffemodel")
    assert plan.report[-1].startswith('Left in float32 for accuracy: "second"')
    assert error_of(plan, weights="uneven.caffemodel") < 0.03


def test_layers_are_left_in_float32_until_the_net_is_close_enough(monkeypatch):
    limit = error_of(compiled(), SAMPLES) * 0.9
    monkeypatch.setattr(calibration, "MAX_NET_ERROR", limit)
    plan = compiled()
    assert 0 < len(plan.options.scales) < 3 and error_of(plan, SAMPLES) <= limit


def test_files_of_arrays_give_what_the_arrays_give():
    expected = compiled().options.scales
    np.save("all.npy", SAMPLES)
    np.savez("named.npz", data=SAMPLES)
    Path("each").mkdir()
    for number, sample in enumerate(SAMPLES):
        np.save(f"each/{number}.npy", sample)
    assert [compiled(path).options.scales for path in ("all.npy", Path("named.npz"), "each")] == [expected] * 3


def test_a_folder_of_images_on_the_command_line(capsys):
    Path("photos").mkdir()
    pixels = (SAMPLES + 100).astype(np.uint8)
    for number, image in enumerate(pixels):
        Image.fromarray(image.transpose(1, 2, 0)[..., ::-1]).save(f"photos/{number}.png")
    Path("photos/broken.jpg").write_text("no picture")
    flags = "--weights net.caffemodel --precision int8 --calibrate photos --mean 100 --scale 1/2"
    assert not command("compile", "net.prototxt", *flags.split())
    log = capsys.readouterr().err
    assert "3 of 3 layers run in int8" in log and "broken.jpg" in log
    inputs = (pixels.astype(np.float32) - 100) / 2
    assert caffec.api.planning.read_plan("net.plan").options.scales == compiled({"data": inputs}).options.scales
    np.save("x.npy", inputs[:1])
    assert not command("check", "net.plan", "--input", "x.npy")
    assert not command("run", "net.plan", "time", "--kernels", "--iterations", "1")
    assert "integer_conv" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("code", "attempt"),
    [
        ("not-calibrated", lambda: caffec.compile("net.prototxt", weights="net.caffemodel", precision="int8")),
        (
            "not-calibrated",
            lambda: caffec.compile("net.prototxt", weights="net.caffemodel", calibrate={"data": SAMPLES}),
        ),
        ("no-weights", lambda: compiled(weights=None)),
        ("usage", lambda: compiled(phase="TRAIN")),
        ("bad-option", lambda: compiled(backend="cuda")),
        ("bad-option", lambda: caffec.load(compiled(), dtype="float64")),
        ("calibrated-weights", lambda: caffec.load(compiled(), weights="net.caffemodel")),
        ("unknown-input", lambda: compiled({"date": SAMPLES})),
        ("missing-input", lambda: compiled({"data": SAMPLES[:0]})),
        ("missing-input", lambda: compiled({})),
        ("bad-input", lambda: compiled(SAMPLES)),
        ("bad-input", lambda: compiled({"data": SAMPLES[0]})),
        ("bad-input", lambda: compiled(".")),
        ("not-finite", lambda: compiled({"data": SAMPLES * np.inf})),
    ],
)
def test_refusals(code, attempt):
    assert refusal(attempt).code == code
