import gzip
import os
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from caffec.cli.main import main
from caffec.proto import message_class
from caffec.runtime.data import writer
from caffec.runtime.data.databases import DatabaseReader
from caffec.runtime.data.datums import decode_records
from caffec.runtime.data.images import Color
from tests.data import samples
from tests.data.samples import noise, write_idx, write_images

EXAMPLE = Path(__file__).parents[2] / "examples" / "fashion_mnist"


def datums(path="db"):
    return {key.decode(): message_class("Datum").FromString(value) for key, value in DatabaseReader(path)}


def run(command):
    return main(command.split())


def test_convert_imageset_with_a_root_that_lacks_its_slash(backend, capsys):
    write_images(2)
    Path("list.txt").write_text("1.png 7\n\n0.png 3\n")
    assert run(f"convert_imageset images list.txt db -backend {backend}") == 0
    records = datums()
    assert list(records) == ["00000000_1.png", "00000001_0.png"]
    datum = records["00000001_0.png"]
    assert (datum.channels, datum.height, datum.width, datum.label) == (3, 12, 15, 3)
    assert datum.data == noise(12, 15, 3)[..., ::-1].transpose(2, 0, 1).tobytes()
    lines = [line.split("] ")[1] for line in capsys.readouterr().err.splitlines()]
    assert lines == ["A total of 2 images.", "Processed 2 files."]


def test_shuffle_keeps_labels_with_their_images():
    write_images(8)
    assert run("convert_imageset -shuffle ./ list.txt db") == 0
    order = [datum.label for datum in datums().values()]
    assert order != sorted(order) == list(range(8))
    assert list(datums()) == [f"{place:08d}_images/{label}.png" for place, label in enumerate(order)]


def test_unreadable_images_are_skipped_and_counted(capsys):
    write_images(3)
    os.remove("images/1.png")
    assert run("convert_imageset ./ list.txt db") == 0
    assert list(datums()) == ["00000000_images/0.png", "00000002_images/2.png"]
    assert "1 of 3 images were unreadable" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("convert_imageset elsewhere/ list.txt db", "none of the images"),
        ("convert_imageset ./ list.txt db -check_size", r'"./images/2.png" is (1, 1)'),
        ("convert_imageset ./ list.txt db -encode_type doc", 'cannot encode images as "doc"'),
        ("convert_imageset ./ list.txt db -resize_width 99999 -resize_height 99999", "cannot resize"),
        ("convert_imageset ./ list.txt images", "already exists"),
        ("convert_mnist_data x y images", "already exists"),
        ("convert_mnist_data y x db", "not an idx3-ubyte file"),
        ("convert_mnist_data cut y db", "holds 11 values"),
        ("convert_mnist_data cut.gz y db", "cannot be unpacked"),
        ("convert_mnist_data x few db", "has 2 labels"),
        ("compute_image_mean db mean", "does not exist"),
        ("compute_image_mean mixed mean", '"key001" of "mixed" is (1, 3, 2)'),
    ],
)
def test_a_failure_changes_nothing(command, message, capsys):
    write_images(3)
    Image.new("L", (1, 1)).save("images/2.png")
    samples.write_arrays([noise(1, 2, 3), noise(1, 3, 2)], "mixed")
    for name, array in {"x": noise(3, 2, 2), "y": noise(3), "few": noise(2)}.items():
        write_idx(name, array)
    Path("cut").write_bytes(Path("x").read_bytes()[:-1])
    Path("cut.gz").write_bytes(gzip.compress(Path("x").read_bytes())[:-9])
    before = sorted(Path().rglob("*"))
    assert run(command) == 1
    assert message in capsys.readouterr().err
    assert sorted(Path().rglob("*")) == before


def test_an_interrupted_writer_leaves_nothing(backend):
    with pytest.raises(KeyboardInterrupt), writer.create_database("db", backend) as database:
        database.put("a", b"b")
        database.flush()
        raise KeyboardInterrupt
    assert os.listdir() == []


def test_an_lmdb_grows_as_needed(monkeypatch):
    monkeypatch.setattr(writer, "_COMMIT_BYTES", 16384)
    samples.write_records([bytes([n]) * 9000 for n in range(100)])
    assert [value[-1] for _, value in DatabaseReader("db")] == list(range(100))


def test_the_example_converts(capsys):
    files = [str(EXAMPLE / f"test-{kind}-ubyte.gz") for kind in ("images-idx3", "labels-idx1")]
    assert main(["convert_mnist_data", *files, "build/fashion_mnist/test_lmdb"]) == 0
    records = datums("build/fashion_mnist/test_lmdb")
    assert [records[f"0000000{n}"].label for n in range(5)] == [9, 2, 1, 1, 6]
    assert len(records) == 1000
    assert "Rows: 28 Cols: 28" in capsys.readouterr().err


@pytest.mark.parametrize("terminal", [False, True])
def test_compute_image_mean(backend, terminal, capsys, monkeypatch):
    samples.write_arrays(np.array([[[[0, 10]], [[1, 1]]], [[[255, 20]], [[2, 2]]]], np.uint8), backend=backend)
    monkeypatch.setattr(sys.stderr, "isatty", lambda: terminal)
    assert run("compute_image_mean db mean") == 0
    blob = message_class("BlobProto").FromString(Path("mean").read_bytes())
    assert (blob.num, blob.channels, blob.height, blob.width) == (1, 2, 1, 2)
    assert list(blob.data) == [127.5, 15, 1.5, 1.5]
    log = capsys.readouterr().err
    assert "mean_value channel [0]: 71.25\n" in log
    assert log.count("Processed 2 files.") == 1
    assert ("images/s" in log) == terminal


def test_siamese_pairs_are_labelled_by_whether_their_classes_agree():
    samples.write_idx("x", np.arange(200, dtype=np.uint8).reshape(200, 1, 1).repeat(2, 2))
    samples.write_idx("y", np.arange(200, dtype=np.uint8) % 2)
    assert main(["convert_mnist_siamese_data", "x", "y", "pairs", "--backend", "lmdb"]) == 0
    records = list(DatabaseReader("pairs"))
    pairs, labels = decode_records(records, "pairs", Color.AS_STORED)
    assert pairs.shape == (200, 2, 1, 2) and records[-1][0] == b"00000199"
    assert labels == (pairs[:, 0, 0, 0] % 2 == pairs[:, 1, 0, 0] % 2).tolist()
    assert 70 < sum(labels) < 130 and len(np.unique(pairs)) > 150


def test_cifar_gives_both_databases_or_neither(capsys):
    record = bytes([7]) + bytes(range(256)) * 12
    for number in range(1, 6):
        Path(f"data_batch_{number}.bin").write_bytes(record * 2)
    Path("test_batch.bin").write_bytes(record[:-1])
    assert main(["convert_cifar_data", ".", "out", "lmdb"]) == 1
    assert "error[bad-cifar]" in capsys.readouterr().err and not list(Path("out").iterdir())
    Path("test_batch.bin").write_bytes(record)
    assert main(["convert_cifar_data", ".", "out", "lmdb"]) == 0
    images, labels = decode_records(list(DatabaseReader("out/cifar10_train_lmdb")), "train", Color.AS_STORED)
    assert labels == [7] * 10 and images.shape == (10, 3, 32, 32) and images[9].tobytes() == record[1:]
