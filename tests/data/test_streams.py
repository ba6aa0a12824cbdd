"""What every file-backed source promises: resuming, dealing records to ranks, and a tidy thread."""

import gc
import json
import multiprocessing
import os
import threading
import weakref

import numpy as np
import pytest

from caffec.diagnostics import Diagnostic
from tests.data import samples

AUGMENT = "crop_size: 6 mirror: true"


@pytest.fixture(params=["lmdb", "leveldb", "images", "windows", "hdf5"])
def build(request):
    if request.param == "leveldb":
        pytest.importorskip("plyvel")
    if request.param.endswith("db"):
        samples.write_arrays(samples.noise(7, 2, 9, 8), backend=request.param)
        kind, fields, transform = "Data", 'source: "db"', AUGMENT
    elif request.param == "hdf5":
        samples.write_hdf5((3, 0, 40, 4))
        kind, fields, transform = "HDF5Data", 'source: "files.txt" shuffle: true', ""
    elif request.param == "images":
        samples.write_images()
        kind, fields, transform = "ImageData", 'source: "list.txt" shuffle: true rand_skip: 4', AUGMENT
    else:
        samples.write_images(1)
        samples.write_windows([f"{n + 1} {n / 8} {n} 1 {n + 5} 9" for n in range(8)])
        kind, fields, transform = "WindowData", 'source: "windows.txt" fg_fraction: 0.2', AUGMENT

    def build(batch_size, phase="TRAIN", **context):
        text = samples.layer_text(kind, f"{fields} batch_size: {batch_size}", transform)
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


def test_a_dropped_layer_takes_its_thread_with_it(build):
    before = threading.enumerate()
    source = build(2)
    source.forward([])
    [thread] = new_threads(before)
    reference = weakref.ref(source)
    del source
    thread.join(10)
    assert not thread.is_alive()
    assert reference() is None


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
