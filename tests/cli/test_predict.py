"""`caffec predict`, and the preprocessing that it shares."""

import csv
import json
import os
import subprocess
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import caffec
from caffec.api.labels import read_labels
from caffec.cli.main import main
from caffec.proto import new
from caffec.runtime.data.preprocessing import find_images
from caffec.runtime.loading import save_weights
from tests.compiler.nets import build, conv, dense, given, layer
from tests.dnn.test_scripts import DETECTOR
from tests.training.samples import refusal

BODY = conv("conv", "data", 2) + dense("fc", "conv", 4)
DEPLOY = given("data", 10, 3, 6, 6) + BODY + layer("prob", "Softmax", "fc")
HEAD = layer("accuracy", "Accuracy", "fc label") + layer("loss", "SoftmaxWithLoss", "fc label")
PIXELS = np.random.default_rng(1).integers(0, 256, (3, 6, 6, 3), np.uint8)
NAMES = ["pictures/0.png", "pictures/1.png", "pictures/2.png"]
FACES = "Linzaer__Ultra-Light-Fast-Generic-Face-Detector-1MB/slim-320"


@pytest.fixture(autouse=True)
def _pictures(_in_a_scratch_folder):
    Path("pictures").mkdir()
    for name, pixels in zip(NAMES, PIXELS, strict=True):
        Image.fromarray(pixels).save(name)
    write_net(DEPLOY)


def write_net(text):
    Path("net.prototxt").write_text(text)
    save_weights(build(text, optimize=False), "w.caffemodel")


def predict(line, net="net.prototxt"):
    assert main(["predict", net, "--weights", "w.caffemodel", "-O0", "-o", "out.json", *line.split()]) == 0
    return json.loads(Path("out.json").read_text())


def scores(results):
    return [[x["score"] for x in sorted(each["predictions"], key=lambda x: x["class"])] for each in results]


def expected(inputs):
    return caffec.load("net.prototxt", weights="w.caffemodel").run({"data": inputs})["prob"]


@pytest.mark.parametrize("net", ["net.prototxt", "net.plan"])
def test_flags_give_the_preprocessing_and_it_is_logged(net, capsys):
    caffec.compile("net.prototxt", phase="TEST", optimize=False).save("net.plan")
    results = predict("pictures --mean 10,20,30 --scale 1/200 --channel_order rgb --labels a,b,c,d", net)
    wanted = expected((PIXELS - [10, 20, 30]).transpose(0, 3, 1, 2) / 200)
    assert [each["file"] for each in results] == NAMES
    assert [each["predictions"][0]["label"] for each in results] == ["abcd"[best] for best in wanted.argmax(1)]
    np.testing.assert_allclose(scores(results), wanted, atol=1e-5)
    log = capsys.readouterr().err
    assert all(line in log for line in ("Mean: 10, 20, 30", "Scale: 0.005", "Channel order: RGB"))


@pytest.mark.parametrize("own_net", [False, True])
@pytest.mark.parametrize("mean", ["mean_value: [90, 100, 110]", 'mean_file: "mean.binaryproto"'])
def test_a_training_net_gives_what_its_data_layer_gives(mean, own_net, capsys):
    image = new("BlobProto", num=1, channels=3, height=9, width=8, data=range(3 * 9 * 8))
    Path("mean.binaryproto").write_bytes(image.SerializeToString())
    Path("list.txt").write_text("".join(f"{name} 0\n" for name in NAMES))
    fields = 'image_data_param { source: "list.txt" batch_size: 3 new_height: 9 new_width: 8 }'
    data = layer(
        "feed", "ImageData", "", "data label", f"{fields} transform_param {{ crop_size: 6 scale: 0.01 {mean} }}"
    )
    Path("train.prototxt").write_text(data + BODY + HEAD)
    wanted = expected(build(data).forward().blobs["data"])
    Path("list.txt").unlink()
    results = predict("pictures", "train.prototxt") if own_net else predict("pictures --train_net train.prototxt")
    np.testing.assert_allclose(scores(results), wanted, atol=1e-5)
    assert 'Scale: 0.01, from transform_param of layer "feed"' in capsys.readouterr().err


@pytest.mark.parametrize(
    "middle",
    [
        "",
        layer("norm", "BatchNorm", "conv", "conv", "batch_norm_param { use_global_stats: false }"),
        layer("one", "Reshape", "conv", "one", "reshape_param { shape { dim: [1, -1] } }"),
    ],
)
def test_many_files_give_what_each_gives_alone(middle):
    rest = dense("fc", "one" if "Reshape" in middle else "conv", 4) + layer("prob", "Softmax", "fc")
    write_net(given("data", 1, 3, 6, 6) + conv("conv", "data", 2) + middle + rest)
    alone = scores(predict("pictures --scale 0.01"))
    np.testing.assert_allclose(scores(predict("pictures " * 87 + "--scale 0.01")), alone * 87, atol=1e-5)


def test_bad_files_are_reported_and_names_stay_text(capsys):
    names = ["=1+1.png", 'a,"b"\n.png', "007", os.fsdecode(b"caf\xe9.png")]
    for name in names:
        Path(name).write_bytes(Path(NAMES[0]).read_bytes())
    Path("empty.jpg").touch()
    words = ["predict", "net.prototxt", "--weights", "w.caffemodel", "-O0", "--top", "1", "--labels", "=a,=b,=c,=d"]
    assert main([*words, "empty.jpg", "missing.png", *names, "-o", "out.csv"]) == 0
    log = capsys.readouterr().err
    assert "empty.jpg" in log and "missing.png" in log and "2 of 6 images" in log
    with open("out.csv", newline="", encoding="utf-8", errors="surrogateescape") as file:
        rows = list(csv.DictReader(file))
    assert [row["file"] for row in rows] == ["./=1+1.png", names[1], "./007", names[3]]
    assert all(row["label"].startswith("'=") for row in rows)
    before = Path("out.csv").read_bytes()
    assert main([*words, "empty.jpg", "-o", "out.csv"]) == 1 and Path("out.csv").read_bytes() == before


def test_a_detector_gives_boxes_in_pixels_and_draws_beside_the_originals(capsys):
    fillers = 'kernel_size: 1 weight_filler { type: "gaussian" std: 0.5 }'
    write_net(DETECTOR.replace("kernel_size: 1", fillers))
    Image.fromarray(PIXELS[0, :4].repeat(10, 0).repeat(10, 1)).save("pictures/wide.png")
    original = Path("pictures/wide.png").read_bytes()
    inputs = (PIXELS[0, :4, :, ::-1].transpose(2, 0, 1)[None] - 128.0) / 128
    rows = caffec.load("net.prototxt", weights="w.caffemodel").run({"data": inputs})["out"][0, 0]
    best = rows[rows[:, 2].argmax()]
    for _ in range(2):
        results = predict("pictures --mean 128 --scale 1/128 --top 2 --threshold 0.1 --draw pictures")
    assert len(results) == 4 and len(results[3]["predictions"]) == 2
    box = (best[3:].clip(0, 1) * [60, 40, 60, 40]).round().tolist()
    assert results[3]["predictions"][0] == {
        "class": best[1],
        "label": None,
        "score": pytest.approx(best[2], 1e-4),
        "box": box,
    }
    assert Path("pictures/wide.png").read_bytes() == original
    assert (np.array(Image.open("pictures/wide.predicted.png")) != np.array(Image.open("pictures/wide.png"))).any()


def test_a_trained_detector_finds_the_face(corpus, capsys):
    photo = corpus / "kpzhang93__MTCNN_face_detection_alignment/test2.jpg"
    words = [f"{corpus / FACES}.prototxt", str(photo), f"--weights={corpus / FACES}.caffemodel", "--labels=none,face"]
    assert main(["predict", *words, "--mean=127", "--scale=1/128", "--channel_order=RGB"]) == 0
    [row] = capsys.readouterr().out.splitlines()[1:]
    *_, score, left, top, right, bottom, label = row.split()
    assert label == "face" and float(score) > 0.99
    # What the script that comes with the model gives. It rounds down.
    np.testing.assert_allclose(list(map(int, (left, top, right, bottom))), [188, 78, 346, 272], atol=1)
    assert main(["predict", *words, "--priors=16,32/64"]) == 1
    assert "has 3, 2, 2, 3 in its maps" in capsys.readouterr().err


def test_classification_prints_what_caffes_example_does(real_caffe, capsys):
    small = layer("small", "Power", "fc", fields="power_param { scale: 0.001 }")
    write_net(given("data", 1, 3, 5, 4) + BODY + small + layer("prob", "Softmax", "small"))
    image = new("BlobProto", num=1, channels=3, height=9, width=8, data=range(3 * 9 * 8))
    Path("mean.binaryproto").write_bytes(image.SerializeToString())
    Path("labels.txt").write_text("n1 a, b\nc\nd\ne\n")
    words = ["classification", "net.prototxt", "w.caffemodel", "mean.binaryproto", "labels.txt", NAMES[0]]
    theirs = subprocess.check_output([real_caffe / "bin" / words[0], *words[1:]], text=True)
    assert main(words) == 0 and capsys.readouterr().out == theirs


def test_folders_are_searched_in_order_through_links_and_not_round_them():
    Path("pictures/sub").mkdir()
    for name in ("sub/b.JPG", "sub/._b.JPG", "notes.txt"):
        Path("pictures", name).touch()
    Path("pictures/sub/up").symlink_to("..")
    Path("pictures/also").symlink_to("sub")
    assert list(find_images(["pictures", "x.txt"])) == [*NAMES, "pictures/also/b.JPG", "pictures/sub/b.JPG", "x.txt"]


@pytest.mark.parametrize(
    ("content", "names"),
    [
        (b"\xef\xbb\xbfnone\r\ncat \r\n20 km/h\r\n\r\n", {0: "none", 1: "cat", 2: "20 km/h"}),
        ("cat\ndog".encode("utf-16"), {1: "cat", 2: "dog"}),
        (b"2 dog\n0 none\n1: cat\n", {0: "none", 1: "cat", 2: "dog"}),
        (b'item {\n name: "1" label: 1 display_name: "cat" }\nitem { label: 2 name: "dog" }', {1: "cat", 2: "dog"}),
    ],
)
def test_labels_as_people_keep_them(content, names):
    Path("labels").write_bytes(content)
    assert read_labels("labels", 3, has_background=True) == names
    assert refusal(read_labels, "labels", 5, has_background=True).code == "bad-labels"


@pytest.mark.parametrize(
    ("flags", "code"),
    [
        ("pictures --mean 1,2", "mean-shape"),
        ("pictures --mean nothing.npy", "missing-file"),
        ("pictures --scale 1/0", "usage"),
        ("pictures --labels a,b", "bad-labels"),
        ("pictures --outputs conv", "no-answer"),
        ("pictures --train_net net.prototxt", "missing-field"),
        ("pictures -o net.prototxt --format csv", "usage"),
        ("db", "no-images"),
    ],
)
def test_mistakes_are_named(flags, code, capsys):
    assert main(["predict", "net.prototxt", "--weights", "w.caffemodel", *flags.split()]) == 1
    assert f"error[{code}]" in capsys.readouterr().err
