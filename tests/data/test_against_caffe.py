"""Every comparison here is exact."""

import json
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

from caffec.cli.main import main
from caffec.runtime.data.databases import DatabaseReader
from caffec.runtime.data.datums import decode_records, serialize_encoded
from caffec.runtime.data.images import Color
from tests.data import odd_images, samples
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
    files = odd_images.whole_images()
    for name, content in files.items():
        Path(name).write_bytes(content)
    Path("kinds.txt").write_text("".join(f"{name} {label}\n" for label, name in enumerate(files)))
    return list(files)


def compare_layers(real_caffe, layers):
    Path("layers.json").write_text(json.dumps(layers))
    subprocess.run([real_caffe / "bin/python", "-I", "-c", RUN_LAYERS], check=True)
    expected = np.load("tops.npz")
    for case, text in enumerate(layers):
        source = samples.make(text)
        for batch in range(BATCHES):
            for name, top in zip(("data", "label"), source.forward([]), strict=True):
                np.testing.assert_array_equal(top, expected[f"{case} {batch} {name}"], text, strict=True)


def image_layers(files):
    """Each file alone, in colour and in gray."""
    for name, content in files.items():
        Path(name).write_bytes(content)
        Path(f"{name}.txt").write_text(f"{name} 1\n")
        for colour in ("true", "false"):
            yield layer_text("ImageData", f'source: "{name}.txt" is_color: {colour}')


def test_odd_images(real_caffe):
    files = odd_images.whole_images()
    layers = list(image_layers(files))
    for name, content in files.items():
        if name.endswith(".webp"):
            continue  # Caffe fails on these in a record.
        samples.write_records([serialize_encoded(content, 1)], f"{name}.db")
        for transform in ["force_color: true", "force_gray: true"] + [""] * (name not in odd_images.NOT_AS_STORED):
            layers.append(layer_text("Data", f'source: "{name}.db" backend: LMDB batch_size: 1', transform))
    compare_layers(real_caffe, layers)


def test_jpegs_cut_short(real_caffe):
    compare_layers(real_caffe, list(image_layers(odd_images.cut_jpegs())))


def test_layers(real_caffe):
    count = len(write_every_kind_of_image())
    samples.write_images()
    samples.write_hdf5()
    samples.write_mean(noise(3, 12, 15) / 7)
    samples.write_arrays(noise(5, 3, 12, 15))
    samples.write_arrays(noise(5, 3, 12, 15) / 3, "floats")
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
    for height, width in ((40, 48), (20, 24), (5, 71), (60, 11)):
        for colour in ("true", "false"):
            fields = f"new_height: {height} new_width: {width} is_color: {colour}"
            layers.append(layer_text("ImageData", f'source: "kinds.txt" batch_size: {count // BATCHES + 1} {fields}'))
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
    compare_layers(real_caffe, layers)


def run_both(real_caffe, capsys, command):
    """Runs a tool twice, with `OUT` as "theirs" and then "ours", and compares what it logs."""

    def messages(log):
        # The image libraries write their own warnings, with no prefix.
        lines = [line.split("] ", 1)[1] for line in log.splitlines() if line.startswith(("I", "W", "E"))]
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


def test_convert_cifar_data(real_caffe, capsys):
    records = np.random.default_rng(0).integers(0, 10, (10_000, 3073), np.uint8)
    records.tofile("test_batch.bin")
    for number in range(1, 6):
        Path(f"data_batch_{number}.bin").symlink_to("test_batch.bin")
    Path("theirs").mkdir()
    run_both(real_caffe, capsys, "convert_cifar_data . OUT lmdb")
    for part in ("train", "test"):
        ours, theirs = (DatabaseReader(f"{folder}/cifar10_{part}_lmdb") for folder in ("ours", "theirs"))
        assert all(a == b for a, b in zip(ours, theirs, strict=True))
    # Half a gigabyte is too much to leave behind.
    shutil.rmtree("ours"), shutil.rmtree("theirs")


def test_compute_image_mean(real_caffe, capsys, backend):
    samples.write_arrays(noise(7, 3, 2, 2), backend=backend)
    run_both(real_caffe, capsys, f"compute_image_mean -backend {backend} db OUT")
    assert Path("ours").read_bytes() == Path("theirs").read_bytes()


REWRITE_FILES = """
import caffe, h5py, numpy
def write(name, first, rows):
    with h5py.File(name, "w") as file:
        file["label"] = numpy.arange(first, first + rows, dtype="f")
for names in ("a.h5", "a.h5 b.h5"):
    write("a.h5", 0, 4), write("b.h5", 10, 3)
    with open("files.txt", "w") as file:
        file.write(names)
    net = caffe.Net("net.prototxt", caffe.TEST)
    for turn in range(1, 20):
        write("a.h5", 100 * turn, 2 + turn % 5), write("b.h5", 100 * turn + 50, 1 + turn % 3)
        print(net.forward()["label"].tolist())
"""


def test_hdf5_files_rewritten_between_forwards(real_caffe, capsys):
    text = layer_text("HDF5Data", 'source: "files.txt" batch_size: 2', tops='top: "label"')
    Path("net.prototxt").write_text(f'layer {{ name: "feed" {text} }}')
    theirs = subprocess.check_output([real_caffe / "bin/python", "-I", "-c", REWRITE_FILES], text=True)
    exec(REWRITE_FILES, {})
    assert capsys.readouterr().out == theirs
