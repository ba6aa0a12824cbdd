import gc
import os
import shutil
import sys
import tempfile
import weakref
from pathlib import Path

import numpy as np
import pytest

from caffec.diagnostics import Diagnostic
from caffec.proto import message_class
from caffec.runtime.data.datums import serialize_array, serialize_encoded
from caffec.runtime.data.images import encode_image
from caffec.runtime.data.writer import create_database
from tests.data import samples
from tests.data.samples import data_layer, labels, noise, write_arrays, write_mean, write_records

RAMP = np.arange(20, dtype=np.uint8).reshape(1, 4, 5)


def test_records_come_in_bytewise_key_order_and_wrap_inside_a_batch(backend):
    with create_database("db", backend) as database:
        for number in (2, 10, 1):
            database.put(str(number), serialize_array(RAMP, label=number))
    source = data_layer("batch_size: 4")
    assert source.shapes == [(4, 1, 4, 5), (4,)]
    assert labels(source, 2) == [1, 10, 2, 1, 10, 2, 1, 10]


@pytest.mark.parametrize("declared", ["", "backend: LMDB", "backend: LEVELDB"])
def test_the_format_is_detected_and_the_folder_is_left_alone(backend, declared):
    write_arrays([RAMP] * 3, backend=backend)
    Path("db/lock.mdb").unlink(missing_ok=True)
    before = samples.folder_contents("db")
    for path in [*Path("db").iterdir(), Path("db")]:
        path.chmod(0o555)
    source = data_layer(f"batch_size: 2 {declared}")
    assert labels(source, 2) == [0, 1, 2, 0]
    source.close()
    Path("db").chmod(0o755)
    assert samples.folder_contents("db") == before


def test_two_layers_read_one_database_independently(backend):
    write_arrays([RAMP] * 5, backend=backend)
    first, second = data_layer(), data_layer()
    assert (labels(first, 2), labels(second)) == ([0, 1, 2, 3], [0, 1])
    first.close()
    assert labels(second, 3) == [2, 3, 4, 0, 1, 2]


def test_a_database_rebuilt_under_the_same_name_is_read_afresh(backend):
    write_arrays([RAMP], backend=backend)
    old = data_layer()
    shutil.rmtree("db")
    write_arrays([RAMP] * 2, backend=backend)
    assert (labels(data_layer()), labels(old)) == ([0, 1], [0, 0])


def test_a_layer_in_a_reference_cycle_is_collected_and_lets_go(backend):
    write_arrays([RAMP] * 5, backend=backend)
    source = data_layer("batch_size: 2 prefetch: 0")
    labels(source)
    source.cycle, reference = source, weakref.ref(source)
    del source
    gc.collect()
    assert reference() is None
    assert labels(data_layer()) == [0, 1]


def test_leveldb_leaves_no_temporary_files(monkeypatch):
    pytest.importorskip("plyvel")
    write_arrays([RAMP], backend="leveldb")
    os.mkdir("scratch")
    monkeypatch.setattr(tempfile, "tempdir", os.path.abspath("scratch"))
    source = data_layer()
    labels(source)
    source.close()
    gc.collect()
    assert os.listdir("scratch") == []


def test_leveldb_without_plyvel_names_the_extra(monkeypatch):
    os.mkdir("db")
    Path("db/CURRENT").touch()
    monkeypatch.setitem(sys.modules, "plyvel", None)
    with pytest.raises(Diagnostic, match=r"caffec\[leveldb\]"):
        data_layer()


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_central_crop_mean_value_and_scale(dtype):
    write_arrays([RAMP])
    data, label = data_layer("batch_size: 1", "crop_size: 2 mean_value: 1 scale: 0.5", dtype=dtype).forward([])
    assert data.tolist() == [[[[2.5, 3], [5, 5.5]]]]
    assert data.dtype == label.dtype == dtype


def test_the_mean_file_is_indexed_at_the_source_pixel_and_test_mirrors_too():
    write_arrays([3 * RAMP])
    write_mean(RAMP)
    data, _ = data_layer("batch_size: 32", 'crop_size: 2 mirror: true mean_file: "mean.binaryproto"').forward([])
    assert {tuple(image.ravel()) for image in data} == {(12, 14, 22, 24), (14, 12, 24, 22)}


def test_training_crops_reach_every_offset_about_equally():
    write_arrays([RAMP])
    data, _ = data_layer("batch_size: 1200", "crop_size: 2", phase="TRAIN").forward([])
    corners, counts = np.unique(data[:, 0, 0, 0], return_counts=True)
    assert corners.tolist() == [0, 1, 2, 3, 5, 6, 7, 8, 10, 11, 12, 13]
    assert 60 < counts.min() <= counts.max() < 140


def test_bytes_win_over_floats_and_the_label_top_is_optional():
    datum = message_class("Datum")
    size = {"channels": 2, "height": 1, "width": 1, "float_data": [0.5, -1]}
    write_records([datum(**size).SerializeToString(), datum(**size, data=b"\1\2").SerializeToString()])
    source = samples.make(samples.layer_text("Data", 'source: "db" batch_size: 2', tops='top: "x"'))
    [data] = source.forward([])
    assert data.ravel().tolist() == [0.5, -1, 1, 2]


@pytest.mark.parametrize(
    ("transform", "values"),
    [("", [10, 20, 200]), ("force_color: true", [10, 20, 200]), ("force_gray: true", [72])],
)
def test_encoded_records(transform, values):
    write_records([serialize_encoded(encode_image(np.array([[[10, 20, 200]]], np.uint8), "png"), 7)])
    data, label = data_layer("batch_size: 1", transform).forward([])
    assert (data.ravel().tolist(), label.tolist()) == (values, [7])


def test_mixed_sizes_need_a_crop_or_a_batch_of_one():
    write_arrays([noise(1, 4, 5), noise(1, 6, 3)])
    single = data_layer("batch_size: 1")
    assert [single.forward([])[0].shape for _ in range(2)] == [(1, 1, 4, 5), (1, 1, 6, 3)]
    assert data_layer(transform="crop_size: 3").forward([])[0].shape == (2, 1, 3, 3)
    with pytest.raises(Diagnostic, match=r'"key001" of "db" is \(1, 6, 3\).*"key000".*\(1, 4, 5\)'):
        data_layer().forward([])


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        (None, "is not a Datum"),
        ({}, r"has the shape \(0, 0, 0\)"),
        ({"channels": 1, "height": 4, "width": 5, "data": b"abc"}, "holds 3 values"),
        ({"channels": 1, "height": 4, "width": 5, "data": bytes(80)}, "float_data"),
        ({"encoded": True, "data": b"<html>"}, "not an image"),
    ],
)
def test_a_bad_record_fails_its_own_batch_by_key(fields, message):
    bad = b"\xff\xff" if fields is None else message_class("Datum")(**fields).SerializeToString()
    write_records([serialize_array(RAMP)] * 3 + [bad])
    source = data_layer()
    source.forward([])
    for _ in range(2):
        with pytest.raises(Diagnostic, match=f'(?s)layer "feed".*"key003".*{message}'):
            source.forward([])
    assert source.position() == {"records": 2}


def test_missing_and_empty_databases(backend):
    with pytest.raises(Diagnostic, match='"db" does not exist'):
        data_layer()
    os.mkdir("db")
    with pytest.raises(Diagnostic, match="not a folder that holds an LMDB"):
        data_layer()
    os.rmdir("db")
    write_records([], backend=backend)
    with pytest.raises(Diagnostic, match='"db" holds no records'):
        data_layer()


@pytest.mark.parametrize("size", [0, 100, 50_000])
def test_a_truncated_lmdb_is_refused(size):
    write_arrays(noise(100, 1, 30, 30))
    os.truncate("db/data.mdb", size)
    with pytest.raises(Diagnostic, match='cannot read the database "db"'):
        data_layer()


@pytest.mark.parametrize(
    ("fields", "transform", "message"),
    [
        ("batch_size: 0", "", "batch_size of at least 1"),
        ("batch_size: 4000000000", "", "batch of more than"),
        ("batch_size: 1", "crop_size: 5", "only 4 by 5"),
        ("batch_size: 1", "mean_value: [1, 2]", "2 mean values for 1 channels"),
        ("batch_size: 1", 'mean_file: "mean.binaryproto"', r"mean of shape \(1, 2, 2\)"),
        ("batch_size: 1", 'mean_file: "absent"', "absent"),
        ("batch_size: 1", 'mean_file: "mean.binaryproto" mean_value: 1', "both mean_file and mean_value"),
        ("batch_size: 1", "force_color: true force_gray: true", "both force_color and force_gray"),
    ],
)
def test_bad_fields(fields, transform, message):
    write_arrays([RAMP])
    write_mean(np.ones((1, 2, 2)))
    with pytest.raises(Diagnostic, match=f'layer "feed".*{message}'):
        data_layer(fields, transform)


def test_fields_that_caffe_ignores_warn_and_change_nothing(caplog):
    write_arrays([RAMP, 2 * RAMP])
    data, _ = data_layer("batch_size: 1 rand_skip: 9 scale: 3 crop_size: 2", "force_color: true").forward([])
    np.testing.assert_array_equal(data, [RAMP])
    for field in ("rand_skip", "scale", "crop_size"):
        assert f"ignores data_param.{field}" in caplog.text
    assert "ignores transform_param.force_color" in caplog.text
