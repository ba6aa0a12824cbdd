"""A model in a program with several processes, many input sizes, or too little memory."""

import gc
import multiprocessing
import pickle
import weakref
from pathlib import Path

import numpy as np
import pytest

import caffec
from caffec.runtime import eviction, footprint
from tests.compiler.nets import build, conv, dense, given, layer, normal

LSTM = 'recurrent_param { num_output: 4 weight_filler { type: "gaussian" } }'


def load(text, tmp_path):
    path = Path(tmp_path, "net.prototxt")
    path.write_text(text)
    model = caffec.load(path)
    path.unlink()
    return model


def test_a_pickled_model_needs_no_file_and_goes_on_from_its_state(tmp_path):
    model = load(given("x", 2, 1, 3) + given("cont", 2, 1) + layer("h", "LSTM", "x cont", fields=LSTM), tmp_path)
    feed = {"x": normal(2, 1, 3), "cont": np.ones((2, 1))}
    first = model.run(feed)["h"]
    copy = pickle.loads(pickle.dumps(model))
    second = model.run(feed)["h"]
    assert not np.allclose(first, second)
    np.testing.assert_array_equal(copy.run(feed)["h"], second)


@pytest.mark.filterwarnings("ignore:.*multi-threaded.*fork:DeprecationWarning")
@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_pool_of_processes_runs_a_model(method, tmp_path):
    model = load(given("x", 1, 3, 16, 16) + conv("y", "x", 16), tmp_path)
    feeds = [{"x": normal(1, 3, 16, 16, seed=seed)} for seed in range(3)]
    expected = [model.run(feed)["y"] for feed in feeds]
    with multiprocessing.get_context(method).Pool(2) as pool:
        np.testing.assert_array_equal([found["y"] for found in pool.map_async(model.run, feeds).get(60)], expected)


def test_a_dropped_model_is_freed_at_once(tmp_path):
    gc.disable()
    try:
        model = load(given("x", 1, 3, 16, 16) + conv("y", "x", 16), tmp_path)
        model.run({"x": normal(1, 3, 16, 16)})
        references = [weakref.ref(part) for part in (model._net, model._net.executor._arena, model._net.weights)]
        del model
        assert [reference() for reference in references] == [None] * 3
    finally:
        gc.enable()


def test_programs_for_past_sizes_are_dropped_by_the_memory_that_they_hold(monkeypatch):
    monkeypatch.setattr(eviction, "_MAX_SUPERSEDED_BYTES", 0)
    net = build(given("x", 1, 3, 8, 8) + conv("y", "x"))
    first = net.forward({"x": normal(1, 3, 8, 8)}).blobs["y"]
    for size in range(9, 40):
        net.forward({"x": normal(1, 3, size, 48 - size)})
    assert len(net.executor._entries) < 10
    np.testing.assert_array_equal(net.forward({"x": normal(1, 3, 8, 8)}).blobs["y"], first)


GREEDY = given("x", 64, 256) + dense("small", "x", 8) + dense("wide", "small", 100_000) + dense("last", "wide", 2)


def test_a_net_that_cannot_fit_is_refused_with_its_largest_layers(monkeypatch):
    monkeypatch.setattr(footprint, "usable_memory", lambda: 16 << 20)
    with pytest.raises(caffec.Diagnostic) as caught:
        build(GREEDY).forward({"x": normal(64, 256)})
    assert caught.value.code == "out-of-memory"
    assert caught.value.notes[1].startswith('the largest layers: "wide"')


def test_an_allocation_that_fails_is_explained_and_the_net_still_runs(monkeypatch):
    net, feed = build(GREEDY), {"x": normal(64, 256)}
    allocate = type(net.device).allocate

    def refusing(device, size):
        if size > 16 << 20:
            raise MemoryError
        return allocate(device, size)

    monkeypatch.setattr(type(net.device), "allocate", refusing)
    with pytest.raises(caffec.Diagnostic, match="not that much is left"):
        net.forward(feed)
    few = {"x": feed["x"][:2]}
    np.testing.assert_allclose(net.forward(few).blobs["last"], build(GREEDY).forward(few).blobs["last"], rtol=1e-4)
