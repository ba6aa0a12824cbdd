"""A write that fails or is stopped gives one message, and leaves what was there and nothing else."""

import contextlib
import errno
import os
import re
import resource
import signal
import subprocess
import sys
from pathlib import Path

import h5py
import numpy as np
import pytest

import caffe
from caffec.backends.cache import cached
from caffec.diagnostics import Diagnostic
from caffec.formats.atomic import all_or_none, replacing
from caffec.formats.state import read_state
from caffec.runtime.data.writer import create_database
from tests.data.conftest import _in_a_scratch_folder
from tests.data.test_arrays import output_layer, write_batch
from tests.training import samples
from tests.training.samples import CAFFEC, FIXED, caffec, small_data, write_solver

__all__ = ["_in_a_scratch_folder", "small_data"]

TRAIN = "train -O0 -solver solver.prototxt"
WIDE = (
    samples.rows() + samples.dense("wide", "x", 2000) + samples.dense("fit", "wide", 3) + samples.squared_error("fit")
)
ADAM = 'type: "Adam" momentum: 0.9 base_lr: 0.001 lr_policy: "fixed" max_iter: 2'


@contextlib.contextmanager
def files_limited_to(size):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def contents():
    return {str(path): path.is_file() and path.read_bytes() for path in Path().rglob("*")}


def fatal_lines(log):
    return re.findall(r"^F\d{4} [\d:.]{15} +\d+ \S+:\d+\] (.*)$", log, re.MULTILINE)


def assert_fails_harmlessly(line, limit, capsys):
    before = contents()
    with files_limited_to(limit):
        status = caffec(line)
    log = capsys.readouterr().err
    [cause] = fatal_lines(log)
    assert status == 1 and cause.startswith("error[cannot-write]") and cause.endswith("File too large")
    assert "Traceback" not in log and ".partial" not in log and contents() == before


@pytest.mark.parametrize(("format", "suffix"), [("BINARYPROTO", ""), ("HDF5", ".h5")])
def test_a_state_that_does_not_fit_leaves_the_old_pair(format, suffix, capsys):
    write_solver(f"{ADAM} snapshot_format: {format}", WIDE)
    assert caffec(TRAIN) == 0
    assert_fails_harmlessly(TRAIN, os.path.getsize(f"run_iter_2.caffemodel{suffix}") + 1000, capsys)


@pytest.mark.parametrize(
    "line",
    [
        "compile deploy.prototxt -o old.plan",
        "export deploy.prototxt -weights w.caffemodel -o old.prototxt",
        "draw deploy.prototxt -o old.svg",
        "upgrade_net_proto_binary w.caffemodel old.caffemodel",
        "compute_image_mean db old.binaryproto",
        "extract_features w.caffemodel net.prototxt conv,first a,b 2 lmdb",
        "run deploy.plan forward -O0 -weights w.caffemodel -input x.npy -blobs conv -output old.npy",
        "run deploy.plan forward -O0 -weights w.caffemodel -input x.npy -blobs conv -output old.npz",
    ],
)
def test_a_command_whose_output_does_not_fit(line, capsys):
    Path("deploy.prototxt").write_text(samples.DEPLOY)
    Path("net.prototxt").write_text(samples.CLASSIFIER)
    caffe.Net("deploy.prototxt", caffe.TEST).save("w.caffemodel")
    np.save("x.npy", np.ones((1, 1, 6, 6), np.float32))
    assert caffec("compile deploy.prototxt") == 0
    for suffix in ("plan", "prototxt", "caffemodel", "svg", "binaryproto", "npy", "npz"):
        Path(f"old.{suffix}").write_text("old")
    assert_fails_harmlessly(line, 140, capsys)


@pytest.mark.parametrize("backend", ["lmdb", "leveldb"])
def test_a_database_that_does_not_fit(backend):
    if backend == "leveldb":
        pytest.importorskip("plyvel")
    before = contents()
    refused = pytest.raises(Diagnostic, match=r'cannot write "new": File too large$')
    with files_limited_to(50_000), refused, create_database("new", backend) as database:
        database.put("key", bytes(100_000))
    assert contents() == before


def test_features_appear_together_and_do_not_hold_back_the_net_s_own_file(monkeypatch):
    output = 'layer { name: "o" type: "HDF5Output" bottom: "x" bottom: "y" hdf5_output_param { file_name: "o.h5" } }'
    Path("net.prototxt").write_text(samples.LINEAR + output)
    caffe.Net("net.prototxt", caffe.TEST).save("w.caffemodel")
    fail_rename_to("a", monkeypatch)
    assert caffec("extract_features w.caffemodel net.prototxt x,fit a,b 2 lmdb") == 1
    assert not os.path.exists("a") and not os.path.exists("b") and len(stored_rows("o.h5")) == 8


def fail_rename_to(name, monkeypatch):
    replace, failures = Path.replace, [OSError(errno.ENOSPC, "full")]

    def failing(source, target):
        if target.name == name and failures:
            raise failures.pop()
        return replace(source, target)

    monkeypatch.setattr(Path, "replace", failing)


def write_pair(text):
    with all_or_none():
        for name in ("model", "state"):
            with replacing(name) as temporary:
                temporary.write_text(text)


def test_a_failed_rename_brings_the_old_pair_back(monkeypatch):
    write_pair("old")
    before = contents()
    fail_rename_to("state", monkeypatch)
    with pytest.raises(Diagnostic, match='"state": No space'):
        write_pair("new")
    assert contents() == before


def test_ctrl_c_between_the_renames_waits_for_the_last(monkeypatch):
    write_pair("old")
    before, replace = contents(), Path.replace
    monkeypatch.setattr(Path, "replace", lambda *paths: (replace(*paths), signal.raise_signal(signal.SIGINT)))
    with pytest.raises(KeyboardInterrupt):
        write_pair("new")
    assert contents() == before | {"model": b"new", "state": b"new"}


def test_a_cache_entry_that_does_not_fit_only_costs_time(monkeypatch):
    monkeypatch.setattr("caffec.backends.cache.folder", lambda: Path("cache"))
    with files_limited_to(100):
        assert cached("kernel", lambda: bytes(200)) == bytes(200)
    assert os.listdir("cache") == []
    assert cached("kernel", lambda: b"made") == cached("kernel", lambda: b"made again") == b"made"


@pytest.mark.parametrize("name", ["run_iter_2.solverstate", "run_iter_4.caffemodel", "run_iter_5.caffemodel"])
def test_a_protected_snapshot_is_found_before_training(name, capsys):
    write_solver(f"{FIXED} max_iter: 5 snapshot: 2 display: 1")
    Path(name).touch(0o444)
    before = contents()
    assert caffec(TRAIN) == 1
    log = capsys.readouterr().err
    assert f'"{name}": it is write-protected' in log and "Iteration 0" not in log and contents() == before


def test_protected_snapshots_that_a_run_will_not_write_do_not_stop_it():
    write_solver(f"{FIXED} max_iter: 6 snapshot: 2")
    assert caffec(f"{TRAIN} -iterations 2") == 0
    for name in ("2.caffemodel", "2.solverstate", "3.caffemodel", "8.caffemodel", "4.caffemodel.h5"):
        Path(f"run_iter_{name}").touch()
        Path(f"run_iter_{name}").chmod(0o444)
    assert caffec(f"{TRAIN} -snapshot run_iter_2.solverstate") == 0
    assert read_state("run_iter_6.solverstate").iteration == 6


def test_protected_plans_and_weights_stay():
    Path("deploy.prototxt").write_text(samples.DEPLOY)
    for name in ("deploy.plan", "w.caffemodel"):
        Path(name).touch(0o444)
    before = contents()
    assert caffec("compile deploy.prototxt") == 1
    with pytest.raises(Diagnostic, match="write-protected"):
        caffe.Net("deploy.prototxt", caffe.TEST).save("w.caffemodel")
    assert contents() == before


STOPPED_WRITER = """
import os, signal, sys
from caffec.formats.atomic import replacing
from caffec.runtime.data.writer import create_database
for number in (signal.SIGTERM, signal.SIGHUP):
    signal.signal(number, signal.SIG_DFL)
signal.signal(signal.SIGINT, signal.default_int_handler)
with replacing("mean"), create_database("new") as database:
    database.put("key", b"value")
    database.flush()
    if not (worker := os.fork()):
        signal.raise_signal(signal.SIGTERM)
    os.waitpid(worker, 0)
    assert sum(name.startswith(".partial") for name in os.listdir()) == 2
    signal.raise_signal(int(sys.argv[1]))
"""


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_a_stopped_writer_leaves_nothing_hidden(number):
    before = contents()
    done = subprocess.run([sys.executable, "-c", STOPPED_WRITER, str(int(number))], capture_output=True, text=True)
    assert done.returncode == -number, done.stderr
    assert contents() == before


def test_an_ignored_hang_up_stays_ignored():
    handler = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    try:
        with replacing("file") as temporary:
            signal.raise_signal(signal.SIGHUP)
            temporary.write_text("whole")
        assert Path("file").read_text() == "whole" and signal.getsignal(signal.SIGHUP) is signal.SIG_IGN
    finally:
        signal.signal(signal.SIGHUP, handler)


def test_a_full_log_file_costs_one_warning(capsys):
    write_solver(f"{FIXED} max_iter: 60 display: 1")
    with files_limited_to(3000):
        status = caffec(f"{TRAIN} -log_dir .")
    log = capsys.readouterr().err
    assert status == 0 and log.count("cannot write a log") == 1 and "Traceback" not in log


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
def test_full_standard_streams():
    write_solver(f"{FIXED} max_iter: 2")
    with open("/dev/full", "w") as full:
        assert subprocess.run([*CAFFEC, *TRAIN.split()], stderr=full).returncode == 0
        done = subprocess.run([*CAFFEC, "--version"], stdout=full, stderr=subprocess.PIPE, text=True)
    assert os.path.exists("run_iter_2.solverstate")
    assert done.returncode == 1 and len(done.stderr.splitlines()) == len(fatal_lines(done.stderr)) == 1


@pytest.mark.parametrize(
    ("statement", "cause"),
    [
        ("raise ValueError('no boxes')", "ValueError: no boxes"),
        ("open('boxes.txt')", "FileNotFoundError"),
        ("raise SystemExit('no boxes')", "SystemExit: no boxes"),
    ],
)
def test_a_python_layer_s_exception_is_fatal_as_in_glog(statement, cause, capsys, monkeypatch):
    module = f"import caffe\nclass Boxes(caffe.Layer):\n    def setup(self, bottom, top):\n        {statement}\n"
    name = "raises_" + cause.partition(":")[0]
    Path(f"{name}.py").write_text(module)
    monkeypatch.syspath_prepend(os.getcwd())
    layer = f'layer {{ name: "b" type: "Python" top: "b" python_param {{ module: "{name}" layer: "Boxes" }} }}'
    write_solver(f"{FIXED} max_iter: 1", samples.LINEAR + layer)
    with pytest.raises(SystemExit) as ended:
        sys.exit(caffec(f"{TRAIN} -log_dir ."))
    assert ended.value.code == 1
    for log in (capsys.readouterr().err, Path("caffec.INFO").read_text()):
        [line] = fatal_lines(log)
        assert cause in line and log.count("Traceback") == 1 and f'{name}.py", line 4, in setup' in log


def test_a_diagnostic_keeps_its_layout_under_the_prefix(capsys):
    write_solver("max_itr: 1")
    assert caffec(f"{TRAIN} -log_dir .") == 1
    for log in (capsys.readouterr().err, Path("caffec.INFO").read_text()):
        [line] = fatal_lines(log)
        assert line.startswith("error[unknown-field]") and "\n3 | max_itr: 1\n  | ^^^^^^^\n" in log


def stored_rows(path="out.h5"):
    with h5py.File(path, "r") as file:
        assert len(file["data"]) == len(file["label"])
        return file["data"][:, 0, 0, 0].tolist()


def test_output_that_does_not_fit_keeps_its_rows_and_can_go_on():
    Path("out.h5").write_text("an earlier run")
    layer = output_layer()
    with files_limited_to(1000), pytest.raises(Diagnostic, match="File too large"):
        write_batch(layer, 1)
    assert Path("out.h5").read_text() == "an earlier run"
    write_batch(layer, 1)
    before = contents()
    large = [np.arange(150_000, dtype=np.float32).reshape(-1, 3), np.zeros(50_000, np.float32)]
    for limit in (1000, os.path.getsize("out.h5") + 100_000):
        with files_limited_to(limit), pytest.raises(Diagnostic, match="File too large"):
            layer.forward(large)
        assert contents() == before and layer.position() == {"rows": 2}
    layer.forward(large)
    assert stored_rows() == [1, 1, *range(0, 150_000, 3)]


def test_seeking_back_takes_a_failed_step_s_rows_out():
    layer = output_layer()
    for kept in ([], [1, 1]):
        position = layer.position()
        write_batch(layer, 9)
        layer.seek(position)
        assert stored_rows() == kept
        write_batch(layer, 1)
    assert stored_rows() == [1, 1, 1, 1]


def test_output_goes_on_beside_a_reader_and_spares_a_writer():
    layer = output_layer()
    write_batch(layer, 1)
    with h5py.File("out.h5", "r") as reader:
        write_batch(layer, 2)
        write_batch(layer, 3)
        assert reader["data"][:, 0, 0, 0].tolist() == [1, 1] and stored_rows() == [1, 1, 2, 2, 3, 3]
    with h5py.File("out.h5", "r+"), pytest.raises(Diagnostic, match="open for writing"):
        write_batch(layer, 4)
    with h5py.File("out.h5", "r"):
        write_batch(output_layer(), 5)
    assert stored_rows() == [5, 5]


@pytest.mark.parametrize("settings", [{"mode": "r"}, {"mode": "r", "locking": False}, {"mode": "r+"}])
def test_a_snapshot_that_the_script_has_open_is_read(settings):
    solver = caffe.get_solver(write_solver(f"{FIXED} snapshot_format: HDF5"))
    solver.step(1)
    solver.snapshot()
    with h5py.File("run_iter_1.caffemodel.h5", **settings) as model, h5py.File("run_iter_1.solverstate.h5", **settings):
        bias = model["data/fit/1"]
        if settings["mode"] == "r+":
            bias[...] = 7
        solver.step(1)
        solver.restore("run_iter_1.solverstate.h5")
        assert solver.iter == 1 and solver.net.params["fit"][1].data.tolist() == bias[()].tolist()
        solver.snapshot()
