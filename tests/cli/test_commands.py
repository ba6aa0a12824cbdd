"""The commands, as a user types them."""

import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import caffec as package
from caffec.api.planning import read_plan
from caffec.backends import backends
from caffec.compiler.pipeline import PASS_NAMES
from caffec.diagnostics import Diagnostic
from caffec.ir import cost, ops
from caffec.ir.graph import Graph
from caffec.ir.window import Window
from caffec.runtime.data.databases import DatabaseReader
from caffec.runtime.data.datums import parse_datums
from caffec.runtime.loading import save_weights
from tests.training import samples
from tests.training.samples import CLASSIFIER, DEPLOY, FIXED, assert_equal, caffec, stored_weights, write_solver

SOLVER = f"{FIXED} momentum: 0.9 max_iter: 6 random_seed: 1 test_iter: 1 test_interval: 3"


@pytest.fixture(autouse=True)
def files(small_data):
    save_weights(samples.make_solver(SOLVER, CLASSIFIER).net, "w.caffemodel")
    Path("deploy.prototxt").write_text(DEPLOY)


def edit(path, old, new):
    Path(path).write_text(Path(path).read_text().replace(old, new, 1))


@pytest.mark.parametrize(
    ("compiling", "running"),
    [
        ("net.prototxt", "--solver solver.prototxt"),
        ("solver.prototxt", ""),
        ("net.prototxt --solver solver.prototxt", ""),
    ],
)
def test_a_plan_trains_as_train_does(compiling, running, caplog):
    assert caffec("train --solver solver.prototxt") == 0
    assert caffec(f"compile {compiling} --backend cpu -o a.plan") == 0
    expected = stored_weights("run_iter_6.caffemodel")
    Path("run_iter_6.caffemodel").unlink()
    Path("net.prototxt").unlink()
    assert caffec(f"run a.plan train {running} --iterations 4") == 0
    assert caffec(f"run a.plan train {running} --snapshot run_iter_4.solverstate") == 0
    assert_equal(stored_weights("run_iter_6.caffemodel"), expected)
    assert "WARNING" not in caplog.text


def test_a_plan_keeps_its_solvers_test_net_file(caplog):
    Path("test.prototxt").write_text(CLASSIFIER)
    edit("solver.prototxt", "net:", 'test_net: "test.prototxt" train_net:')
    assert caffec("compile solver.prototxt -O0") == 0
    Path("test.prototxt").unlink()
    assert caffec("run solver.plan train") == 0
    assert "Test net output #0: accuracy" in caplog.text


def test_a_plan_without_a_solver_logs_the_default(caplog):
    assert caffec("compile net.prototxt -O0") == caffec("run net.plan train --iterations 2") == 0
    assert "using the default: base_lr: 0.01" in caplog.text
    assert Path("net_iter_2.solverstate").exists()


def test_the_plans_net_is_trained_when_the_solver_names_another(caplog):
    assert caffec("compile net.prototxt -O0") == 0
    assert caffec(f"run net.plan train --solver {write_solver(SOLVER, samples.LINEAR)}") == 0
    assert "warning[other-net]" in caplog.text
    assert "Solving Small" in caplog.text


def test_a_plan_is_scored_and_timed(capsys):
    assert caffec("compile net.prototxt --weights w.caffemodel") == 0
    assert caffec("run net.plan test --iterations 2") == caffec("run net.plan time --iterations 2 --kernels") == 0
    table, log = capsys.readouterr()
    assert "Batch 1, accuracy = " in log
    assert "      conv\tbackward: " in log
    assert "GFLOP/s" in table
    assert [line for line in table.splitlines() if line.split()[:2] == ["conv", "backward"]]


def test_costs_count_products_and_distinct_bytes():
    graph = Graph("float32")
    y = ops.conv(graph.value((2, 3, 5, 5)), graph.value((4, 3, 3, 3)), Window((3, 3), (1, 1), (0, 0), (1, 1)))
    biased = y + ops.broadcast(graph.value((4,)), y.shape, [1])
    assert (cost.flops(y.producer), cost.bytes_moved(y.producer)) == (2 * 72 * 27, 4 * (150 + 108 + 72))
    assert (cost.flops(biased.producer), cost.bytes_moved(biased.producer)) == (72, 4 * (72 + 4 + 72))


def test_forward_reads_and_writes_numpy_files():
    x = samples.IMAGES[:3] / 255
    np.save("x.npy", x)
    np.savez("x.npz", data=x)
    expected = package.load("deploy.prototxt", weights="w.caffemodel").run({"data": x}, ["first", "second"])
    assert caffec("compile deploy.prototxt --weights w.caffemodel") == 0
    assert caffec("run deploy.plan forward --input x.npy -o y.npy") == 0
    samples.assert_close([np.load("y.npy")], [expected["second"]])
    for given in ("x.npz", "data=x.npy"):
        assert caffec(f"run deploy.plan forward --input {given} --blobs first,second -o y.npz") == 0
        assert_equal(list(np.load("y.npz").values()), list(expected.values()))


def test_dump_ir(capsys):
    assert caffec("compile net.prototxt --dump-ir") == 0
    final = capsys.readouterr().out
    assert all(words in final for words in ("graph TRAIN step", '# update "conv"', "graph TEST forward", "engine="))
    assert caffec("compile net.prototxt --phase test --dump-ir=splits") == 0
    assert 'Split "label_data_1_split"' in capsys.readouterr().out
    assert caffec("compile net.prototxt --phase TRAIN --dump-ir=all") == 0
    assert [line[8:] for line in capsys.readouterr().out.splitlines() if line.startswith("# after ")] == PASS_NAMES


def test_compiling_needs_no_data_given_its_shape(capsys):
    shutil.rmtree("db")
    assert caffec("compile net.prototxt") == 1
    assert "--shape" in capsys.readouterr().err
    assert caffec("compile net.prototxt -O0 --shape data=8,1,6,6 --dtype float64 --dump-ir") == 0
    assert "(8, 2, 4, 4)" in capsys.readouterr().out
    assert caffec("run net.plan time --iterations 1") == 0


def test_compiling_generates_no_code_and_importing_loads_nothing():
    script = """import sys, caffec
assert not {"numpy", "google.protobuf"} & set(sys.modules)
from caffec.api.nets import open_net
from caffec.runtime.net import Net
import llvmlite.binding
Net.device = llvmlite.binding.parse_assembly = None
caffec.compile("net.prototxt", weights="w.caffemodel")"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_a_net_with_data_in_one_phase_compiles_for_that_phase(capsys):
    Path("net.prototxt").write_text(samples.data("TRAIN", 4) + samples.BODY + samples.HEAD)
    assert caffec("compile net.prototxt -O0") == 0
    assert list(read_plan("net.plan").states) == ["TRAIN"]
    assert caffec("run net.plan test --weights w.caffemodel") == 1
    assert "TRAIN only" in capsys.readouterr().err


@pytest.mark.parametrize("command", ["compile solver.prototxt", "train -solver solver.prototxt"])
@pytest.mark.parametrize(
    ("file", "old", "new", "advice"),
    [
        ("net.prototxt", "kernel_size", "kernal_size", "kernel_size"),
        ("net.prototxt", '"TanH"', '"Tanh"', "TanH"),
        ("net.prototxt", '"label" top: "accuracy"', '"labl" top: "accuracy"', "label"),
        ("solver.prototxt", "net:", "nett:", "net"),
        ("solver.prototxt", "momentum", "momentun", "momentum"),
        ("solver.prototxt", "momentum", 'type: "Nestrov" momentum', "Nesterov"),
    ],
)
def test_a_mistake_gives_its_place_and_a_suggestion(command, file, old, new, advice, capsys):
    edit(file, old, new)
    text = Path(file).read_text()
    before = text[: text.index(new) + 6 * new.startswith("type")].split("\n")
    assert caffec(command) == 1
    message = capsys.readouterr().err
    assert f"--> {file}:{len(before)}:{len(before[-1]) + 1}\n" in message
    assert f'did you mean "{advice}"' in message


@pytest.mark.parametrize(
    ("command", "words"),
    [
        ("", "no known command"),
        ("train -solver solver.prototxt stray", "stray"),
        ("train -solver solver.prototxt -weights a -snapshot b", "not both"),
        ("train -solver solver.prototxt -gpu first", "GPU's number"),
        ("train -solver solver.prototxt -threads 0", "1 or more"),
        ("test -model net.prototxt -weights w.caffemodel -iterations 0", "1 or more"),
        ("test -model net.prototxt", "no weights"),
        ("time -model net.prototxt -phase VAL", "not a phase"),
        ("compile net.prototxt --dump-ir=fuze", '"fuse"'),
        ("compile net.prototxt --shape dta=1,1,6,6", '"data"'),
        ("compile net.prototxt --shape data=1,-1", "data=8,3,224,224"),
        ("compile net.prototxt --backend cpus", '"cpu"'),
        ("compile net.prototxt -o net.prototxt", "would overwrite"),
        ("run net.prototxt train", "not a plan"),
        ("run deploy.plan forward", "was not given"),
        ("run deploy.plan forward --input net.prototxt", "not a whole .npy"),
        ("run deploy.plan test --snapshot s", "does not take --snapshot"),
        ("extract_features w.caffemodel net.prototxt frist out 1 lmdb", '"first"'),
    ],
)
def test_a_wrong_command_fails_with_its_cause(command, words, capsys):
    assert caffec("compile deploy.prototxt -O0 --weights w.caffemodel") == 0
    assert caffec(command) == 1
    assert words in capsys.readouterr().err


def test_without_a_gpu_the_flag_fails_but_solver_mode_only_warns(monkeypatch, caplog):
    get = backends.get

    def cpu_only(name):
        if name != "cpu":
            raise Diagnostic("no-gpu", "there is no GPU")
        return get(name)

    monkeypatch.setattr(backends, "get", cpu_only)
    edit("solver.prototxt", "momentum", "solver_mode: GPU momentum")
    assert caffec("train -O0 -solver solver.prototxt") == 0
    assert caplog.text.count("warning[") == caplog.text.count("warning[running-on-cpu]") == 1
    assert caffec("train -solver solver.prototxt -gpu 0") == caffec("device_query -gpu 0") == 1
    assert caffec("device_query") == 0


def read_features(path):
    records = list(DatabaseReader(path))
    datums = parse_datums(records, path)
    arrays = [np.reshape(datum.float_data, (datum.channels, datum.height, datum.width)) for datum in datums]
    return [key for key, _ in records], arrays


def test_extract_features_stores_each_item():
    assert caffec("extract_features w.caffemodel net.prototxt data,second images,scores 2 lmdb") == 0
    keys, images = read_features("images")
    assert keys == [b"%010d" % number for number in range(10)]
    samples.assert_close(images, (samples.IMAGES[:10] - 128.0) * 0.01)
    assert read_features("scores")[1][0].shape == (4, 1, 1)


def test_extract_features_agrees_with_caffe(real_caffe):
    words = "w.caffemodel net.prototxt conv {} 2 lmdb"
    subprocess.run([real_caffe / "bin" / "extract_features", *words.format("theirs").split()], check=True)
    assert caffec("extract_features " + words.format("ours")) == 0
    (our_keys, ours), (their_keys, theirs) = read_features("ours"), read_features("theirs")
    assert our_keys == their_keys
    samples.assert_close(ours, theirs)
