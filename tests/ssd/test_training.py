"""A small SSD through the commands, and its loss and scores on input that the fork mishandles."""

import re
from pathlib import Path

import numpy as np
import pytest

import caffe
from caffec.api.nets import open_solver
from caffec.cli.main import main
from caffec.diagnostics import Diagnostic
from caffec.ir.options import Options
from caffec.runtime.executor import Executor
from caffec.runtime.training import read_settings
from tests.data.samples import noise, write_records
from tests.ssd.experiments import feed, net_text, open_net
from tests.ssd.samples import data_text, record, write_patches, write_ssd

SAVING = 'output_directory: "out" output_format: "ILSVRC" label_map_file: "map.prototxt" name_size_file: "sizes.txt"'
PRIORS = np.float32([[0, 0, 0.5, 0.5, 0.5, 0.5, 1, 1], [0.1] * 8])[None]


def write_lists(count):
    Path("map.prototxt").write_text('item { name: "a" label: 1 } item { name: "b" label: 2 }')
    Path("sizes.txt").write_text("".join(f"image{number} 50 60\n" for number in range(count)))


def scores(capsys):
    return re.findall(r"Test net output #0: eval = (.*)", capsys.readouterr().err)


def test_a_resumed_run_and_a_plan_end_as_an_unbroken_run_does(capsys):
    write_patches()
    # A test takes 4 images, so the snapshot falls within the 6 that the files are to hold.
    write_lists(6)
    write_ssd(saving=SAVING)

    def outcome(*command):
        assert main([*command, "--solver", "solver.prototxt"]) == 0
        files = [Path("ssd_iter_8.caffemodel"), Path("out/.txt")]
        contents = [file.read_bytes() for file in files]
        for file in files:
            file.unlink()
        return contents, scores(capsys)[-1]

    expected = outcome("train")
    assert expected[0][1].count(b"image5") and 0 < float(expected[1]) <= 1
    assert outcome("train", "--snapshot", "ssd_iter_4.solverstate") == expected
    assert main(["compile", "solver.prototxt", "-o", "ssd.plan"]) == 0
    assert outcome("run", "ssd.plan", "train") == expected


def test_caffe_test_gives_the_solvers_precision(capsys):
    write_patches(4)
    write_ssd(solver='ap_version: "11point"')
    assert main(["train", "--solver", "solver.prototxt", "--iterations", "6"]) == 0
    expected = scores(capsys)[-1]
    assert main(["test", "--model", "net.prototxt", "--weights", "ssd_iter_6.caffemodel", "--iterations", "2"]) == 0
    assert f"eval (11point) = {expected}\n" in capsys.readouterr().err


def test_another_number_of_objects_links_no_program(monkeypatch):
    write_patches()
    write_ssd()
    solver = open_solver(read_settings("solver.prototxt"), Options())
    solver.message.test_interval = 0
    solver.step(2)
    monkeypatch.delattr(Executor, "link")
    assert len({solver.net.step(0.001, number).shapes["label"] for number in range(30)}) > 2


def test_pycaffe_sees_the_ground_truth_and_the_gradients():
    write_patches()
    write_ssd()
    solver = caffe.get_solver("solver.prototxt")
    for _ in range(3):
        solver.step(1)
        blobs = solver.net.blobs
        assert set(blobs["label"].data[0, 0, :, 1]) <= {1, 2} and blobs["loc"].diff.any() and blobs["loss"].data > 0


def test_a_net_is_inspected_without_its_database():
    write_ssd()
    assert main(["inspect", "net.prototxt", "--phase", "TRAIN", "--shape", "data=4,3,24,24"]) == 0


def test_a_label_past_num_classes_names_its_record(capsys):
    write_patches()
    write_ssd(classes=2)
    assert main(["train", "--solver", "solver.prototxt"]) == 1
    assert 'record "key001" of "db" has an object with the label 2, but' in capsys.readouterr().err


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ('"detection"', '"detect"', "needs `eval_type` to be"),
        ('"detection"', '"detection" ap_version: "11points"', "needs `ap_version` to be"),
        ('"DetectionEvaluate" bottom: ["found", "label"] top: "eval"', '"Silence" bottom: "label"', "no-detections"),
    ],
)
def test_what_cannot_be_scored_is_refused_before_training(old, new, words):
    write_patches()
    write_ssd()
    for file in map(Path, ["solver.prototxt", "net.prototxt"]):
        file.write_text(file.read_text().replace(old, new))
    with pytest.raises(Diagnostic, match=words):
        open_solver(read_settings("solver.prototxt"), Options())


def test_a_net_runs_without_the_files_that_saving_needs(caplog):
    write_patches()
    write_ssd(saving=SAVING)
    assert caffe.Net("net.prototxt", caffe.TEST).forward()["eval"].shape[2] > 2
    assert "saves no detections" in caplog.text and not Path("out").exists()


def loss_of(rows, fields="num_classes: 2 code_type: CENTER_SIZE"):
    inputs = {"loc": np.ones((1, 8)), "conf": np.eye(1, 4), "priors": PRIORS, "label": np.float32(rows)[None, None]}
    layer = f"""force_backward: true
        layer {{ name: "loss" type: "MultiBoxLoss" bottom: ["loc", "conf", "priors", "label"]
        top: "loss" multibox_loss_param {{ {fields} }} }}"""
    net = open_net(net_text(layer, **inputs))
    feed(net, **inputs)
    loss, gradients = float(net.forward()["loss"]), net.backward()
    return loss, gradients["loc"].tolist(), gradients["conf"].tolist()


GOOD = [0, 1, 0, 0.1, 0.1, 0.5, 0.4, 0]


@pytest.mark.parametrize("box", [[0.6, 0.6, 0.6, 0.9], [0.7, 0.7, 0.7, 0.7], [0.9, 0.9, 0.6, 0.6], [np.nan] * 4])
def test_a_box_of_no_area_adds_nothing(box):
    empty = [0, 1, 1, *box, 0]
    assert loss_of([GOOD, empty]) == loss_of([GOOD]) and loss_of([GOOD])[0] > 0 and loss_of([empty])[0] == 0


@pytest.mark.parametrize(
    ("label", "fields", "words"),
    [
        (2, "num_classes: 2", "image 0 of its batch with the label 2, but the net's last class is 1"),
        (0, "num_classes: 2", "the background's"),
        (1, "num_classes: 3", "needs 6 scores an image"),
        (1, "", "needs a num_classes"),
        (1, "num_classes: 2 background_label_id: 2", "background_label_id below"),
        (1, "num_classes: 2 share_location: false", "mining_type NONE"),
        (1, "num_classes: 2 do_neg_mining: false", "contradicts"),
    ],
)
def test_bad_losses(label, fields, words):
    with pytest.raises(Diagnostic, match=words):
        loss_of([[0, label, *GOOD[2:]]], fields)


def test_an_image_without_detections_keeps_its_line_of_sizes():
    """On 4 pixels these boxes overlap enough, since a box includes its last pixel. On 4000 they do not."""
    write_records([record(noise(4, 4, 3), [(1, 0, 0, 0.5, 0.5)] * number) for number in (1, 0)])
    Path("sizes.txt").write_text("small 4 4\nlarge 4000 4000\n")
    found = np.float32([0, 1, 0.9, 0, 0, 0.5, 0.2]).reshape(1, 1, 1, 7)
    layers = f"""layer {{ name: "data" {data_text("", "", 2)} }}
        layer {{ name: "eval" type: "DetectionEvaluate" bottom: ["found", "label"] top: "eval"
                 detection_evaluate_param {{ num_classes: 2 name_size_file: "sizes.txt" }} }}"""
    net = open_net(net_text(layers, found=found))
    feed(net, found=found)
    assert [net.forward()["eval"][0, 0, 1, 3] for _ in range(2)] == [1, 1]


def test_a_top_may_be_called_update():
    net = caffe.NetSpec()
    net.x = caffe.layers.Input()
    net.update("x", {"shape": {"dim": 3}})
    net.update = gate = caffe.layers.Sigmoid(net.x)
    assert (
        net.update is gate and net.keys() == ["x", "update"] and net.to_proto().layer[0].input_param.shape[0].dim == [3]
    )
