"""What every file-backed source promises: resuming, dealing records to ranks, and a tidy thread."""

import contextlib
import gc
import json
import multiprocessing
import os
import subprocess
import sys
import threading
import time
import weakref
from pathlib import Path

import numpy as np
import pytest

from caffec.diagnostics import Diagnostic
from caffec.layers.host import HostContext
from caffec.runtime.data import loader, transform
from caffec.runtime.data.datums import serialize_encoded
from tests.data import odd_images, samples

AUGMENT = "crop_size: 6 mirror: true"


@pytest.fixture(params=["lmdb", "leveldb", "images", "windows", "hdf5"])
def build(request):
    if request.param == "leveldb":
        pytest.importorskip("plyvel")
    if request.param.endswith("db"):
        samples.write_arrays(samples.noise(7, 2, 9, 8), backend=request.param)
        kind, fields, augment = "Data", 'source: "db"', AUGMENT
    elif request.param == "hdf5":
        samples.write_hdf5((3, 0, 40, 4))
        kind, fields, augment = "HDF5Data", 'source: "files.txt" shuffle: true', ""
    elif request.param == "images":
        samples.write_images()
        kind, fields, augment = "ImageData", 'source: "list.txt" shuffle: true rand_skip: 4', AUGMENT
    else:
        samples.write_images(1)
        samples.write_windows([f"{n + 1} {n / 8} {n} 1 {n + 5} 9" for n in range(8)])
        kind, fields, augment = "WindowData", 'source: "windows.txt" fg_fraction: 0.2', AUGMENT

    def build(batch_size, phase="TRAIN", **context):
        text = samples.layer_text(kind, f"{fields} batch_size: {batch_size}", augment)
        return samples.make(text, phase, **context)

    return build


def take(source, batches):
    return [np.concatenate(tops) for tops in zip(*(source.forward([]) for _ in range(batches)), strict=True)]


def new_threads(before):
    return set(threading.enumerate()) - set(before)


def test_seek_carries_on_exactly(build):
    unbroken, resumed = build(4, seed=5), build(4, seed=5)
    take(unbroken, 13)
    position = json.loads(json.dumps(unbroken.position()))
    expected = take(unbroken, 5)
    for _ in range(2):
        resumed.seek(position)
        np.testing.assert_equal(take(resumed, 5), expected)


def test_a_change_of_working_directory_changes_nothing(build, tmp_path_factory, monkeypatch):
    expected, source = take(build(4), 15), build(4)
    monkeypatch.chdir(tmp_path_factory.mktemp("elsewhere"))
    np.testing.assert_equal(take(source, 15), expected)


def test_a_damaged_position_is_refused(build):
    with pytest.raises(Diagnostic, match="cannot resume"):
        build(4).seek({"records": -1})


def test_the_seed_decides_the_draws(build):
    assert not np.array_equal(take(build(8, seed=1), 2)[0], take(build(8, seed=2), 2)[0])


def test_two_ranks_see_what_one_process_sees(build):
    whole = take(build(16), 4)
    for rank in range(2):
        np.testing.assert_equal(take(build(8, rank=rank, ranks=2), 4), [top[rank::2] for top in whole])


def test_every_rank_sees_everything_in_test(build):
    np.testing.assert_equal(take(build(3, "TEST", rank=1, ranks=2), 2), take(build(3, "TEST"), 2))


def test_the_thread_runs_from_the_first_forward_until_close(build):
    before = threading.enumerate()
    source = build(2)
    assert not new_threads(before)
    source.forward([])
    assert len(new_threads(before)) == 1
    source.close()
    assert not new_threads(before)


@pytest.fixture
def no_collector():
    gc.collect()
    gc.disable()
    yield
    gc.enable()


def open_files():
    return [target for link in Path("/proc/self/fd").glob("*") if os.getcwd() in (target := os.path.realpath(link))]


def test_a_dropped_layer_lets_go_at_once(build, no_collector):
    before = threading.enumerate()
    source = build(2)
    source.forward([])
    while not source.prefetched():
        source.forward([])
        time.sleep(0.01)
    batch = weakref.ref(source.prefetched()[0])
    del source
    assert (new_threads(before), batch(), open_files()) == (set(), None, [])


@pytest.mark.parametrize("taken", [1, 2])
def test_a_layer_with_a_bad_record_lets_go_at_once(no_collector, taken):
    good = serialize_encoded(odd_images.jpeg(), 0)
    samples.write_records([good, good, good, serialize_encoded(b"<html>", 0)])
    before = threading.enumerate()
    source = samples.data_layer()
    for _ in range(taken):
        with contextlib.suppress(Diagnostic):
            source.forward([])
    assert open_files()
    del source
    assert (new_threads(before), open_files()) == (set(), [])


def test_any_number_of_workers_gives_the_same_batches(build, monkeypatch):
    monkeypatch.setattr(loader, "_max_workers", lambda: 1)
    expected = take(build(16), 6)
    monkeypatch.setattr(loader, "_max_workers", lambda: 5)
    monkeypatch.setattr(loader, "_MIN_TASK_SECONDS", 0)
    monkeypatch.setattr(transform, "_VALUES_PER_TASK", 1)
    np.testing.assert_equal(take(build(16), 6), expected)


def test_workers_run_together_and_raise_the_earliest_error(monkeypatch):
    monkeypatch.setattr(loader, "_MIN_TASK_SECONDS", 0)
    workers, together = loader.Workers(), threading.Barrier(3)
    workers.count = 3

    def fail(item):
        if item:
            together.wait(10)
            raise ValueError(item)

    with pytest.raises(ValueError, match=r"^1$"):
        workers.map(fail, range(9))


def test_an_interrupt_at_any_line_can_be_undone(build):
    expected, source = take(build(3), 60)[0], build(3)

    def interrupt(frame, event, argument):
        nonlocal lines
        if event == "line" and Path(frame.f_code.co_filename).name in ("loader.py", "stream.py"):
            lines -= 1
            if lines < 0:
                raise KeyboardInterrupt
        return interrupt

    for batch in range(60):
        position, lines = source.position(), batch
        tracer = sys.gettrace()
        try:
            sys.settrace(interrupt)
            source.forward([])
        except KeyboardInterrupt:
            pass
        finally:
            sys.settrace(tracer)
        source.seek(position)
        np.testing.assert_equal(source.forward([])[0], expected[3 * batch : 3 * batch + 3])
    assert lines > 0


def test_reseeding_decides_later_draws_and_is_resumed(build):
    def reseeded(seed):
        source = build(4, seed=1)
        take(source, 3)
        source.reseed(HostContext(seed=seed))
        return source

    source, resumed = reseeded(2), build(4, seed=2)
    assert source.position()["records"] == 12
    resumed.seek(json.loads(json.dumps(source.position())))
    expected = take(source, 30)
    np.testing.assert_equal(take(resumed, 30), expected)
    np.testing.assert_equal(take(reseeded(2), 30), expected)
    np.testing.assert_equal(take(reseeded(1), 30), [top[12:] for top in take(build(4, seed=1), 33)])
    assert not np.array_equal(take(reseeded(3), 30)[0], expected[0])


def test_a_position_without_seeds_goes_with_the_latest_seed(build):
    unbroken, resumed = build(4, seed=2), build(4, seed=1)
    take(unbroken, 3)
    resumed.reseed(HostContext(seed=2))
    resumed.seek(unbroken.position())
    np.testing.assert_equal(take(resumed, 5), take(unbroken, 5))


@pytest.mark.parametrize(("kind", "listed"), [("ImageData", "list.txt"), ("HDF5Data", "files.txt")])
def test_reseeding_leaves_every_epoch_whole(kind, listed):
    samples.write_images(12)
    samples.write_hdf5((3, 5, 4))
    source = samples.make(samples.layer_text(kind, f'source: "{listed}" batch_size: 2 shuffle: true'))
    seen = []
    for seed in range(36):
        source.reseed(HostContext(seed=seed))
        seen += samples.labels(source)
    assert (np.sort(np.reshape(seen, (6, 12))) == np.arange(12)).all()


def test_dummy_data_repeats_its_draws_after_the_same_seed():
    text = 'type: "DummyData" top: "x" dummy_data_param { shape { dim: 3 } data_filler { type: "gaussian" } }'
    source, resumed, draws = samples.make(text), samples.make(text), []
    for seed in (5, 5, 6):
        source.reseed(HostContext(seed=seed))
        draws.append(take(source, 2)[0].tolist())
    assert draws[0] == draws[1] != draws[2]
    resumed.seek(source.position())
    np.testing.assert_equal(take(resumed, 1), take(source, 1))


def test_prefetch_0_needs_no_thread():
    samples.write_arrays(samples.noise(3, 1, 2, 2))
    before = threading.enumerate()
    source = samples.data_layer("batch_size: 2 prefetch: 0")
    assert samples.labels(source, 2) == [0, 1, 2, 0]
    assert not new_threads(before)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_parent_and_child_both_carry_on_after_a_fork(build):
    expected = take(build(3), 12)[0][3:]
    source = build(3)
    source.forward([])

    def carry_on():
        np.testing.assert_equal(take(source, 11)[0], expected)
        source.close()
        gc.collect(0)

    child = multiprocessing.get_context("fork").Process(target=carry_on, daemon=True)
    child.start()
    child.join(20)
    assert child.exitcode == 0
    carry_on()


EXIT = """
import atexit, threading, caffe
atexit.register(lambda: print(net.forward()["data"].shape))
net, other = caffe.Net("net.prototxt", caffe.TEST), caffe.Net("net.prototxt", caffe.TEST)
net.forward()
running = threading.Event()
def infer():
    while other.forward():
        running.set()
threading.Thread(target=infer, daemon=True).start()
running.wait()
"""


def test_exit_is_quiet_while_a_daemon_thread_takes_batches():
    samples.write_images()
    text = samples.layer_text("ImageData", 'source: "list.txt" batch_size: 8 new_height: 300 new_width: 300')
    Path("net.prototxt").write_text(f'layer {{ name: "feed" {text} }}')
    done = subprocess.run([sys.executable, "-c", EXIT], capture_output=True, text=True, timeout=60)
    assert (done.returncode, done.stdout, "Traceback" in done.stderr) == (0, "(8, 3, 300, 300)\n", False)
