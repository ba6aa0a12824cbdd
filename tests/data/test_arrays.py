"""HDF5Data, HDF5Output and MemoryData."""

import os
import subprocess
import sys
from pathlib import Path

import h5py
import numpy as np
import pytest

from caffec.diagnostics import Diagnostic
from caffec.runtime.data import hdf5_file
from tests.data import samples
from tests.data.samples import labels, write_hdf5

OUTPUT = 'type: "HDF5Output" bottom: "fc/é" bottom: "y" hdf5_output_param { file_name: "out.h5" }'
MEMORY = f'type: "MemoryData" {samples.TOPS} memory_data_param {{ batch_size: 2 channels: 1 height: 1 width: 3 }}'


def hdf5_layer(fields="batch_size: 5", transform=""):
    return samples.make(samples.layer_text("HDF5Data", f'source: "files.txt" {fields}', transform))


def output_layer():
    return samples.make(OUTPUT, bottoms=[(2, 3), (2,)])


def write_batch(layer, value):
    layer.forward([np.full((2, 3), value, np.float32), np.full(2, value, np.float32)])


def test_rows_run_on_across_files():
    write_hdf5(compression="gzip")
    source = hdf5_layer()
    assert source.shapes == [(5, 2, 3), (5,)]
    assert labels(source) == [0, 1, 2, 3, 4]
    data, _ = source.forward([])
    assert (data.dtype, data[:, 1, 2].tolist()) == (np.float32, [5, 6, 0, 1, 2])


def test_shuffling_keeps_rows_whole_and_files_together():
    write_hdf5((30, 30))
    source = hdf5_layer("batch_size: 6 shuffle: true")
    batches = [source.forward([]) for _ in range(80)]
    assert all((data == label[:, None, None]).all() for data, label in batches)
    epochs = np.array([label for _, label in batches]).reshape(8, 2, 30)
    assert (np.sort(epochs.reshape(8, 60)) == np.arange(60)).all()
    assert (np.ptp(epochs, axis=2) == 29).all()
    assert len({epoch.tobytes() for epoch in epochs}) == 8
    assert set(epochs[:, 0, 0] // 30) == {0, 1}


def test_a_file_far_larger_than_memory_is_read_by_the_row():
    with h5py.File("my data.h5", "w") as file:
        file.create_dataset("data", (10**6, 10**5), "f4", chunks=(1, 10**5), fillvalue=3)
        file.create_dataset("label", (10**6,), "f4", fillvalue=1)
    Path("files.txt").write_bytes(b"\xef\xbb\xbfmy data.h5\r\n\r\n")
    assert hdf5_layer("batch_size: 1").forward([])[0].sum() == 3e5


@pytest.mark.parametrize(
    ("datasets", "message"),
    [
        ({"data": np.zeros((2, 3, 2)), "label": [0, 1]}, r'\(3, 2\) in "1.h5", but \(2, 3\) in "0.h5"'),
        ({"data": np.zeros((2, 2, 3)), "label": [0]}, '1 rows in "label", but 2'),
        ({"data": np.zeros((2, 2, 3)), "labels": [0, 1]}, 'did you mean "labels"'),
        ({"data": np.zeros((2, 2, 3)), "label": [b"a", b"b"]}, "not an array of numbers"),
        (None, '"1.h5" cannot be read'),
    ],
)
def test_bad_hdf5_files(datasets, message):
    write_hdf5()
    Path("1.h5").write_text("text")
    if datasets:
        with h5py.File("1.h5", "w") as file:
            file.update(datasets)
    with pytest.raises(Diagnostic, match=message):
        hdf5_layer().forward([])


@pytest.fixture
def large(monkeypatch):
    """Every file counts as large, and a window holds 80 rows."""
    limits = {"_MAX_WHOLE_VALUES": 0, "_MAX_SMALL_VALUES": 1000, "_WINDOW_VALUES": 480, "_MIN_BLOCK_VALUES": 1}
    for name, limit in limits.items():
        monkeypatch.setattr(hdf5_file, name, limit)


def rewrite_elsewhere():
    subprocess.run([sys.executable, "-c", "import h5py; h5py.File('0.h5', 'w')['data'] = [2]"], check=True)


def test_an_ordinary_file_is_read_whole_and_closed():
    write_hdf5((1000,))
    source = hdf5_layer()
    rewrite_elsewhere()
    h5py.File("0.h5", "w").close()
    assert labels(source, 200) == list(range(1000))


def test_a_large_file_that_changes_is_an_error_and_its_writer_succeeds(large):
    write_hdf5((1000,))
    source = hdf5_layer()
    labels(source)
    rewrite_elsewhere()
    with pytest.raises(Diagnostic, match="changed while it was being read"):
        for _ in range(10):
            data, label = source.forward([])
            assert (data[:, 0, 0] == label).all()


@pytest.mark.parametrize("mode", ["r", "r+"])
@pytest.mark.parametrize("is_large", [False, True])
def test_the_script_may_have_the_file_open(mode, is_large, request):
    if is_large:
        request.getfixturevalue("large")
    write_hdf5((1000,), chunks=(10, 2, 3))
    with h5py.File("0.h5", mode) as file:
        if mode == "r+":
            file["data"][0] = 7
        assert hdf5_layer().forward([])[0][:2, 0, 0].tolist() == [7 * (mode == "r+"), 1]
        assert file["label"][3] == 3


def test_a_file_is_read_anew_at_each_turn():
    write_hdf5((4, 4))
    source = hdf5_layer("batch_size: 2")
    assert labels(source, 3) == [0, 1, 2, 3, 4, 5]
    write_hdf5((2, 6))
    assert labels(source, 5) == [6, 7, 0, 1, 2, 3, 4, 5, 6, 7]


def test_a_bad_file_fails_its_own_batch_only():
    write_hdf5((4, 4))
    os.rename("1.h5", "aside")
    source = hdf5_layer("batch_size: 2")
    assert labels(source, 2) == [0, 1, 2, 3]
    with pytest.raises(Diagnostic, match=r'"1\.h5" cannot be read'):
        source.forward([])
    os.rename("aside", "1.h5")
    assert labels(source) == [4, 5]


@pytest.mark.parametrize(("chunk_rows", "reads_per_epoch"), [(7, 143), (25, 112)])
def test_a_large_shuffled_file_is_read_by_the_chunk(large, monkeypatch, chunk_rows, reads_per_epoch):
    write_hdf5((1000,), chunks=(chunk_rows, 1, 3), compression="gzip")
    source, reads, read_rows = hdf5_layer("batch_size: 8 shuffle: true"), [], hdf5_file._read_rows
    monkeypatch.setattr(hdf5_file, "_read_rows", lambda *arguments: reads.append(0) or read_rows(*arguments))
    data, label = map(np.concatenate, zip(*(source.forward([]) for _ in range(250)), strict=True))
    source.close()
    assert (data[:, 1, 2] == label).all()
    first, second = label.reshape(2, 1000).tolist()
    assert sorted(first) == sorted(second) == list(range(1000)) and first != second
    assert np.ptp(first[:40]) > 400
    # A third epoch's first window is prefetched.
    assert len(reads) <= 2 * reads_per_epoch + 12
    resumed = hdf5_layer("batch_size: 8 shuffle: true")
    resumed.seek({"records": 1400})
    assert labels(resumed, 20) == second[400:560]


@pytest.mark.parametrize("storage", [{}, {"chunks": (1, 2, 3), "compression": "gzip"}])
def test_a_large_file_stored_by_the_row_has_the_order_of_a_small_one(storage, request):
    write_hdf5((1000,), **storage)
    expected = hdf5_layer("batch_size: 50 shuffle: true").forward([])
    request.getfixturevalue("large")
    np.testing.assert_equal(hdf5_layer("batch_size: 50 shuffle: true").forward([]), expected)


def test_saved_positions_keep_their_meaning():
    write_hdf5((3, 0, 40, 4))
    source = hdf5_layer("batch_size: 8 shuffle: true")
    source.seek({"records": 1030})
    # As release 53c4571 gives them.
    assert labels(source) == [45, 46, 44, 43, 6, 16, 37, 3]


def test_hdf5_data_refuses_a_transform():
    with pytest.raises(Diagnostic, match="does not transform"):
        hdf5_layer(transform="scale: 2")


def test_output_appends_and_resumes_without_repeating_rows():
    layer = output_layer()
    assert not os.path.exists("out.h5")
    write_batch(layer, 1)
    write_batch(layer, 2)
    position = layer.position()
    write_batch(layer, 3)
    write_batch(layer, 3)
    resumed = output_layer()
    resumed.seek(position)
    write_batch(resumed, 4)
    with h5py.File("out.h5") as file:
        assert (file["data"].shape, file["label"].shape) == ((6, 3, 1, 1), (6, 1, 1, 1))
        assert file["data"][:, 2, 0, 0].tolist() == file["label"][:, 0, 0, 0].tolist() == [1, 1, 2, 2, 4, 4]
        assert file["data"].attrs["blob"] == "fc/é"


def test_output_of_another_shape_loses_nothing():
    layer = output_layer()
    write_batch(layer, 1)
    with pytest.raises(Diagnostic, match="cannot append rows"):
        layer.forward([np.zeros((2, 3)), np.zeros((2, 2))])
    with h5py.File("out.h5") as file:
        assert len(file["data"]) == len(file["label"]) == 2


def test_memory_data_cycles_through_live_arrays():
    source = samples.make(MEMORY)
    assert source.shapes == [(2, 1, 1, 3), (2,)]
    with pytest.raises(Diagnostic, match="no data yet"):
        source.forward([])
    data = np.zeros((4, 1, 1, 3), np.float32)
    source.set_arrays(data, np.arange(4))
    assert labels(source, 3) == [0, 1, 2, 3, 0, 1]
    data[2] = 7
    batch, label = source.forward([])
    assert (batch.ravel().tolist(), label.shape) == ([7, 7, 7, 0, 0, 0], (2, 1, 1, 1))
    labels(source)
    source.set_arrays(data, np.arange(4, 8))
    assert labels(source) == [4, 5]


def test_memory_data_deals_to_ranks_and_resumes():
    source = samples.make(MEMORY, "TRAIN", rank=1, ranks=2)
    source.seek({"records": 4})
    source.set_arrays(np.zeros((8, 1, 1, 3)), np.arange(8))
    assert labels(source, 2) == [5, 7, 1, 3]


@pytest.mark.parametrize(
    ("shape", "count", "message"),
    [((2, 3), 2, "rows of"), ((2, 1, 1, 3), 3, "one label for each"), ((3, 1, 1, 3), 3, "number of batches")],
)
def test_bad_arrays(shape, count, message):
    with pytest.raises(Diagnostic, match=message):
        samples.make(MEMORY).set_arrays(np.zeros(shape), np.zeros(count))
