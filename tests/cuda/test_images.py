"""Images cross the bus as bytes, and become on the GPU exactly what the host would make of them."""

import numpy as np
import pytest
from PIL import Image

import caffe
from caffec.cli.main import main
from tests.cuda.harness import make_net
from tests.cuda.host_gpu.machine import machine

BATCH = 8
SOURCES = {
    "raw": 'type: "Data" data_param { source: "raw" backend: LMDB batch_size: 8 }',
    "jpeg": 'type: "Data" data_param { source: "jpeg" backend: LMDB batch_size: 8 }',
    "sizes": 'type: "ImageData" image_data_param { source: "list" batch_size: 8 }',
}
VALUES = "mean_value: 104 mean_value: 117.5 mean_value: 123 scale: 0.017"
# Source, transform, and the height and width of what is sent.
CASES = [
    ("raw", "", 12, 14),
    ("raw", 'crop_size: 10 mirror: true mean_file: "mean" scale: 0.3', 12, 14),
    ("jpeg", f"crop_size: 9 mirror: true {VALUES}", 12, 14),
    ("jpeg", "crop_size: 4 mean_value: 128", 4, 4),
    ("sizes", f"crop_size: 11 mirror: true {VALUES}", 11, 11),
]


@pytest.fixture(scope="module")
def _data_sets(tmp_path_factory):
    folder, generator = tmp_path_factory.mktemp("images"), np.random.default_rng(0)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        for n in range(BATCH + 3):
            Image.fromarray(generator.integers(256, size=(12 + n % 3, 14 + n % 2, 3), dtype=np.uint8)).save(f"{n}.png")
        (folder / "list").write_text("".join(f"{n}.png {n}\n" for n in range(BATCH + 3)))
        resized = ["convert_imageset", "--resize_height=12", "--resize_width=14"]
        assert main([*resized, "./", "list", "raw"]) == main(["compute_image_mean", "raw", "mean"]) == 0
        assert main([*resized, "--encoded", "--encode_type=jpg", "./", "list", "jpeg"]) == 0
        yield


pytestmark = pytest.mark.usefixtures("_data_sets")


def text_of(source, transform):
    return f"""layer {{ name: "data" top: "data" top: "label" {SOURCES[source]} transform_param {{ {transform} }} }}
               layer {{ name: "y" type: "Power" bottom: "data" top: "y" power_param {{ scale: 2 }} }}"""


@pytest.mark.parametrize(("source", "transform", "height", "width"), CASES)
def test_the_same_bits_from_bytes(any_gpu, request, source, transform, height, width):
    on_gpu, on_cpu = (make_net(text_of(source, transform), backend=x, optimize=False) for x in ("cuda", "cpu"))
    request.addfinalizer(on_gpu.close)
    request.addfinalizer(on_cpu.close)
    for _ in range(3):
        run = on_gpu.begin()
        blobs = on_gpu.forward(observe=["data", "y", "label"], run=run).blobs
        sent = run.tops[0].arrays[0]
        assert (sent.pixels.nbytes, sent.interleaved) == (BATCH * 3 * height * width, source != "raw")
        for name, expected in on_cpu.forward(observe=list(blobs)).blobs.items():
            np.testing.assert_array_equal(blobs[name], expected, strict=True)


def test_pycaffe_sends_bytes_and_shows_floats(host_gpu, request, tmp_path):
    (tmp_path / "net.prototxt").write_text(text_of("raw", VALUES))
    caffe.set_mode_gpu()
    request.addfinalizer(caffe.set_mode_cpu)
    net = caffe.Net(str(tmp_path / "net.prototxt"), caffe.TRAIN)
    for _ in range(2):
        machine.transfers.clear()
        y = net.forward()["y"]
        assert max(size for way, size in machine.transfers if way == "up") < y.nbytes / 3
        np.testing.assert_array_equal(net.blobs["data"].data * 2, y)
