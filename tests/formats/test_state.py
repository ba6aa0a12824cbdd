"""Solver states, and damage to them and to caffemodels."""

import random

import numpy as np
import pytest

from caffec.diagnostics import Diagnostic
from caffec.formats import state
from caffec.formats.state import SolverSnapshot, read_state, write_state
from caffec.formats.weights import LayerWeights, read_weights, write_weights
from caffec.proto import message_class, new

HISTORY = [np.float32([[1, 2], [3, 4]]), np.array(5, np.float32), np.array([0.1])]
EXTRA = {"type": "Adam", "seed": 2**63, "losses": [0.1], "hidden": {"a/b": np.int64([1, 2]), "c": np.ones(1)}}
SNAPSHOT = SolverSnapshot(300, "dossier é/n_iter_300.caffemodel", 2, HISTORY, EXTRA)


@pytest.mark.parametrize("hdf5", [False, True])
def test_round_trip(tmp_path, hdf5):
    write_state(tmp_path / "s", SNAPSHOT, hdf5)
    loaded = read_state(tmp_path / "s")
    np.testing.assert_equal(vars(loaded), vars(SNAPSHOT))
    assert [each.dtype for each in loaded.history] == [each.dtype for each in HISTORY]
    assert loaded.extra["hidden"]["a/b"].dtype == np.int64


def test_protobuf_reads_caffes_fields(tmp_path):
    write_state(tmp_path / "s", SNAPSHOT)
    message = message_class("SolverState").FromString((tmp_path / "s").read_bytes())
    assert (message.iter, message.learned_net, message.current_step) == (300, SNAPSHOT.learned_net, 2)
    assert message.history[0].data == [1, 2, 3, 4]


@pytest.mark.parametrize("hdf5", [False, True])
def test_a_state_cut_anywhere_is_an_error(tmp_path, hdf5):
    write_state(tmp_path / "s", SNAPSHOT, hdf5)
    whole = (tmp_path / "s").read_bytes()
    for size in range(len(whole) - 1, -1, -397 if hdf5 else -1):
        (tmp_path / "s").write_bytes(whole[:size])
        with pytest.raises(Diagnostic):
            read_state(tmp_path / "s")


@pytest.mark.parametrize("hdf5", [False, True])
def test_a_newer_release_is_named(tmp_path, monkeypatch, hdf5):
    with monkeypatch.context() as patch:
        patch.setattr(state, "_EXTRA_VERSION", 99)
        write_state(tmp_path / "s", SNAPSHOT, hdf5)
    with pytest.raises(Diagnostic, match="newer-state"):
        read_state(tmp_path / "s")


@pytest.mark.parametrize("read", [read_state, read_weights])
def test_damaged_files_give_a_result_or_a_diagnostic(tmp_path, read):
    file = tmp_path / "file"
    if read is read_state:
        write_state(file, SolverSnapshot(1, "w", 0, HISTORY * 3, {"type": "SGD"}))
    else:
        write_weights(file, "n", [LayerWeights(new("LayerParameter", name="a", type="b"), HISTORY)] * 2)
    whole, rng, outcomes = file.read_bytes(), random.Random(3), set()
    for _ in range(1500):
        damaged = bytearray(whole)
        for _ in range(rng.randrange(1, 4)):
            start = rng.randrange(len(damaged))
            damaged[start : start + rng.choice([1, 1, 1, 0, 2])] = rng.randbytes(1)
        file.write_bytes(damaged)
        try:
            read(file)
            outcomes.add("read")
        except Diagnostic as error:
            outcomes.add(error.code)
    assert {"read", "truncated-file", "damaged-file"} <= outcomes
