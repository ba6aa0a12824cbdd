"""BlobProto to arrays and back."""

import struct

import numpy as np
import pytest

from caffec.diagnostics import Diagnostic
from caffec.formats.blobs import StoredBlob, read_blob_file
from caffec.proto import message_class, new
from tests.formats.samples import blob_bytes


def encoded(array, **options):
    return message_class("BlobProto").FromString(blob_bytes(array, **options))


@pytest.fixture
def read_back(tmp_path):
    def read(message):
        (tmp_path / "blob.binaryproto").write_bytes(message.SerializeToString())
        return read_blob_file(tmp_path / "blob.binaryproto")

    return read


@pytest.mark.parametrize("shape", [(), (0,), (3,), (2, 0, 3), (2, 200), (1, 2, 1, 2, 3)])
def test_round_trip(shape, read_back):
    array = np.random.default_rng(0).standard_normal(shape[::-1], np.float32).T
    message = encoded(array, diff=2 * array)
    assert tuple(message.shape.dim) == shape
    assert list(message.data) == array.ravel().tolist() and list(message.diff) == (2 * array).ravel().tolist()
    np.testing.assert_array_equal(read_back(message).array, array, strict=True)


def test_a_mean_is_written_as_floats_with_four_axes(read_back):
    message = encoded(np.ones((3, 1, 2), np.float64), legacy=True)
    assert message == new("BlobProto", num=1, channels=3, height=1, width=2, data=[1] * 6)
    assert read_back(message).legacy


def test_only_legacy_blobs_fit_with_fewer_axes():
    array = np.zeros((1, 1, 2, 3))
    assert StoredBlob(array, legacy=True).fits((2, 3)) and StoredBlob(array).fits([1, 1, 2, 3])
    assert not StoredBlob(array).fits((2, 3))
    assert not any(StoredBlob(array, legacy=True).fits(shape) for shape in [(3, 2), (6,), (1, 1, 1, 2, 3)])


def test_doubles_take_priority(read_back):
    array = read_back(new("BlobProto", shape={"dim": [1]}, data=[1], double_data=[0.1])).array
    assert array.dtype == np.float64 and array.tolist() == [0.1]


def test_unpacked_and_packed_pieces_join(tmp_path):
    unpacked_shape = b"\x3a\x04\x08\x01\x08\x05"
    data = struct.pack("<BfBfBfBB2fBf", 0x2D, 1, 0x2D, 2, 0x35, 9, 0x2A, 8, 3, 4, 0x2D, 5)
    (tmp_path / "blob").write_bytes(unpacked_shape + data)
    assert read_blob_file(tmp_path / "blob").array.tolist() == [[1, 2, 3, 4, 5]]


@pytest.mark.parametrize("dims", [[3], [-2, -1], [0, 2**62], [1] * 70])
def test_shape_that_does_not_match_the_data(dims, read_back):
    with pytest.raises(Diagnostic, match="shape"):
        read_back(new("BlobProto", shape={"dim": dims}, data=[1, 2]))
