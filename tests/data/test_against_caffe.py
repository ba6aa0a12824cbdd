"""Every comparison here is exact."""

import json
import struct
import subprocess
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, PngImagePlugin

from caffec.cli.main import main
from caffec.runtime.data.databases import DatabaseReader
from caffec.runtime.data.datums import decode_records, serialize_encoded
from caffec.runtime.data.images import Color
from tests.data import samples
from tests.data.samples import layer_text, noise

BATCHES = 3
RUN_LAYERS = f"""
import json, caffe, numpy
tops = {{}}
for case, text in enumerate(json.load(open("layers.json"))):
    with open("net.prototxt", "w") as file:
        file.write('layer {{ name: "feed" %s }}' % text)
    net = caffe.Net("net.prototxt", caffe.TEST)
    for batch in range({BATCHES}):
        for name, top in net.forward().items():
            tops["%d %d %s" % (case, batch, name)] = top.copy()
    del net
numpy.savez("tops.npz", **tops)
"""


def write_every_kind_of_image():
    colour = Image.fromarray(noise(14, 18, 3))
    alpha = Image.fromarray(noise(14, 18, 4))
    turned = Image.Exif()
    turned[0x0112] = 6
    gamma, srgb = PngImagePlugin.PngInfo(), PngImagePlugin.PngInfo()
    gamma.add(b"gAMA", struct.pack(">I", 55000))
    srgb.add(b"sRGB", b"\0")
    kinds = {
        "colour.png": (colour, {}),
        "gamma.png": (colour, {"pnginfo": gamma}),
        "srgb.png": (colour, {"pnginfo": srgb}),
        "gray.png": (colour.convert("L"), {}),
        "bits.png": (colour.convert("1"), {}),
        "palette.png": (colour.convert("P"), {}),
        "clear_palette.png": (colour.convert("P"), {"transparency": 3}),
        "alpha.png": (alpha, {}),
        "gray_alpha.png": (alpha.convert("LA"), {}),
        "colour.bmp": (colour, {}),
        "colour.ppm": (colour, {}),
        "gray.jpg": (colour.convert("L"), {}),
        # Subsampled colour is left out: it depends on the libjpeg that Caffe was built with.
        "colour.jpg": (colour, {"subsampling": 0}),
        "turned.jpg": (colour, {"subsampling": 0, "exif": turned}),
        "inks.jpg": (Image.frombytes("CMYK", alpha.size, alpha.tobytes()), {}),
        "deep.png": (Image.fromarray(noise(14, 36).view(np.uint16)), {}),
    }
    for name, (image, options) in kinds.items():
        image.save(name, **options)
    Path("kinds.txt").write_text("".join(f"{name} {label}\n" for label, name in enumerate(kinds)))
    return list(kinds)


def test_layers(real_caffe):
    names = write_every_kind_of_image()
    samples.write_images()
    samples.write_hdf5()
    samples.write_mean(noise(3, 12, 15) / 7)
    samples.write_arrays(noise(5, 3, 12, 15))
    samples.write_arrays(noise(5, 3, 12, 15) / 3, "floats")
    encoded = [serialize_encoded(Path(name).read_bytes(), 1) for name in names]
    samples.write_records(encoded, "encoded")
    mean = 'mean_file: "mean.binaryproto"'

    layers = [layer_text("HDF5Data", 'source: "files.txt" batch_size: 5')]
    for transform in (
        "",
        f"{mean} scale: 0.3",
        f"{mean} crop_size: 7",
        "mean_value: [1.1, 2, 3] scale: 0.017",
    ):
        layers.append(layer_text("Data", 'source: "db" backend: LMDB batch_size: 3', transform))
        layers.append(layer_text("Data", 'source: "floats" backend: LMDB batch_size: 3', transform))
        layers.append(layer_text("ImageData", 'source: "list.txt" batch_size: 3', transform))
    for transform in ("force_color: true crop_size: 13", "force_gray: true crop_size: 13"):
        layers.append(layer_text("Data", 'source: "encoded" backend: LMDB batch_size: 6', transform))
    for index, record in enumerate(encoded[:-1]):
        samples.write_records([record], f"one{index}")
        layers.append(layer_text("Data", f'source: "one{index}" backend: LMDB batch_size: 1'))
    for height, width in ((14, 18), (7, 9), (5, 31), (40, 11)):
        for colour in ("true", "false"):
            fields = f"new_height: {height} new_width: {width} is_color: {colour}"
            layers.append(layer_text("ImageData", f'source: "kinds.txt" batch_size: 6 {fields}'))
    # With one window of each kind, sampling leaves nothing to chance.
    for index, boxes in enumerate([("0 0 6 3", "9 5 14 11"), ("3 2 11 9", "0 0 14 11")]):
        samples.write_windows([f"2 0.8 {boxes[0]}", f"1 0.2 {boxes[1]}"], f"windows{index}.txt")
        for fields in (
            "scale: 0.3",
            "context_pad: 2",
            'crop_mode: "square" context_pad: 1 cache_images: true',
        ):
            for transform in (mean, "mean_value: 9.5"):
                source = f'source: "windows{index}.txt" batch_size: 4 {fields}'
                layers.append(layer_text("WindowData", source, f"crop_size: 9 {transform}"))

    Path("layers.json").write_text(json.dumps(layers))
    subprocess.run([real_caffe / "bin/python", "-I", "-c", RUN_LAYERS], check=True)
    expected = np.load("tops.npz")
    for case, text in enumerate(layers):
        source = samples.make(text)
        for batch in range(BATCHES):
            for name, top in zip(("data", "label"), source.forward([]), strict=True):
                np.testing.assert_array_equal(top, expected[f"{case} {batch} {name}"], text, strict=True)


def run_both(real_caffe, capsys, command):
    """Runs a tool twice, with `OUT` as "theirs" and then "ours", and compares what it logs."""

    def messages(log):
        lines = [line.split("] ", 1)[1] for line in log.splitlines()]
        return [line for line in lines if not line.startswith("Opened")]

    tool, *words = command.replace("OUT", "theirs").split()
    theirs = subprocess.run([real_caffe / "bin" / tool, *words], check=True, capture_output=True, text=True)
    capsys.readouterr()
    assert main(command.replace("OUT", "ours").split()) == 0
    assert messages(capsys.readouterr().err) == messages(theirs.stderr.replace("theirs", "ours"))


@pytest.mark.parametrize("flags", ["", "-gray -resize_height 9 -resize_width 20 -check_size", "-encoded"])
def test_convert_imageset(real_caffe, capsys, flags):
    write_every_kind_of_image()
    run_both(real_caffe, capsys, f"convert_imageset {flags} ./ kinds.txt OUT")
    assert list(DatabaseReader("ours")) == list(DatabaseReader("theirs"))


def test_convert_imageset_encodes_the_same_pixels(real_caffe, capsys):
    samples.write_images()
    run_both(
        real_caffe,
        capsys,
        "convert_imageset -encode_type png -resize_height 9 -resize_width 8 ./ list.txt OUT",
    )
    ours, theirs = (decode_records(list(DatabaseReader(db)), db, Color.AS_STORED) for db in ("ours", "theirs"))
    np.testing.assert_equal(ours, theirs)


def test_convert_mnist_data(real_caffe, capsys, backend):
    samples.write_idx("x", noise(1001, 3, 4))
    samples.write_idx("y", noise(1001) % 10)
    run_both(real_caffe, capsys, f"convert_mnist_data -backend {backend} x y OUT")
    assert list(DatabaseReader("ours")) == list(DatabaseReader("theirs"))


def test_compute_image_mean(real_caffe, capsys, backend):
    samples.write_arrays(noise(7, 3, 2, 2), backend=backend)
    run_both(real_caffe, capsys, f"compute_image_mean -backend {backend} db OUT")
    assert Path("ours").read_bytes() == Path("theirs").read_bytes()
