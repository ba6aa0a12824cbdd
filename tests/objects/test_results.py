"""An object file gives what `Model.run` gives: on this machine, bit for bit."""

from pathlib import Path

import numpy as np
import pytest

import caffec
from caffec.backends.cpu.native.objects.entry_points import Status
from tests.compiler.nets import GAUSSIAN, conv, dense, given, layer, normal
from tests.objects import programs
from tests.objects.programs import CLASSIFIER, DETECTOR, assert_like_model, feeds_for, link_driver, load, write_net


def test_a_classifier_on_any_number_of_threads():
    files = write_net(CLASSIFIER)
    link_driver(*files, "--threads", 6)
    model = load(files)
    for threads in (0, 1, 2, 3, 5, 9):
        assert_like_model(model, feeds_for(model), threads=threads)


def test_winograds_filters_do_not_swell_the_file():
    files = write_net(
        given("data", 1, 64, 28, 28) + layer("r", "ReLU", "data") + conv("a", "r", 256) + conv("b", "a", 256)
    )
    assert "winograd" in caffec.compile(files[0], phase="TEST").listing
    link_driver(*files)
    assert Path("net.o").stat().st_size < Path("net.caffemodel").stat().st_size + 500_000
    model = load(files)
    assert_like_model(model, feeds_for(model))


LSTM = f"recurrent_param {{ num_output: 5 {GAUSSIAN} }}"
ONES = 'dummy_data_param { shape { dim: [2, 3] } data_filler { type: "constant" value: 1.5 } }'
NETS = {
    "inputs_that_are_outputs_or_unread": given("z", 2, 3)
    + given("a", 2, 3)
    + given("unread", 4)
    + layer("quiet", "Silence", "unread", "")
    + layer("flat", "Reshape", "z", fields="reshape_param { shape { dim: -1 } }")
    + layer("sum", "Eltwise", "z a"),
    "no_kernel": given("data", 2, 3) + layer("flat", "Flatten", "data"),
    "state_carries_over": given("data", 3, 2, 4) + given("cont", 3, 2) + layer("y", "LSTM", "data cont", fields=LSTM),
    "a_constant_data_layer": given("data", 2, 3)
    + layer("ones", "DummyData", fields=ONES)
    + layer("sum", "Eltwise", "data ones"),
    "random_numbers": given("data", 4, 50)
    + layer("some", "Dropout", "data", fields="dropout_param { sample_weights_test: true }"),
    "statistics_of_the_batch": given("data", 4, 3, 2, 2)
    + layer("norm", "BatchNorm", "data", fields="batch_norm_param { use_global_stats: false }"),
}


@pytest.mark.parametrize("name", NETS)
def test_unusual_nets(name):
    files = write_net(NETS[name])
    link_driver(*files)
    model = load(files)
    assert_like_model(model, feeds_for(model, 3))


def test_a_bad_index_fails_that_run_alone():
    table = f"embed_param {{ input_dim: 5 num_output: 3 {GAUSSIAN} }}"
    files = write_net(given("words", 2) + layer("vectors", "Embed", "words", fields=table))
    link_driver(*files)
    good = {"words": [4, 0]}
    first, bad, last = programs.run([good, {"words": [1, 5]}, good], ["vectors"])
    assert bad == Status.INDEX_OUT_OF_RANGE
    for found in (first, last):
        np.testing.assert_array_equal(found["vectors"], load(files).run(good)["vectors"].ravel())


def test_a_detector_gives_as_many_rows_as_it_finds():
    files = write_net(DETECTOR)
    link_driver(*files)
    model = load(files)
    feeds = [{"data": gain * normal(2, 3, 12, 12)} for gain in (4, 0.8, 0, 0.8)]
    rows = [model.run(feed)["found"].shape[2] for feed in feeds]
    assert rows[0] == 80 > rows[1] > rows[2] == 2
    assert_like_model(model, feeds, tolerance=1e-6)


@pytest.mark.parametrize("source", ["flags", "plan"])
def test_int8(source):
    files, samples = (
        write_net(CLASSIFIER + dense("more", "fit", 20_000) + dense("last", "more", 16)),
        normal(4, 3, 80, 80),
    )
    plan = caffec.compile(files[0], weights=files[2], precision="int8", calibrate={"data": samples})
    plan.save("net.plan")
    np.save("samples.npy", samples)
    link_driver(*(["net.plan"] if source == "plan" else [*files, "--precision", "int8", "--calibrate", "samples.npy"]))
    model, feeds = caffec.load(plan), [{"data": samples[:1]}]
    assert not np.array_equal(model.run(feeds[0])["last"], load(files).run(feeds[0])["last"])
    assert_like_model(model, feeds)
    assert Path("net.o").stat().st_size < Path("net.caffemodel").stat().st_size


def test_shapes_and_outputs_are_chosen_as_for_a_plan():
    files = write_net(CLASSIFIER)
    link_driver(*files, "--shape", "data=2,3,9,7", "--outputs", "p1,c1")
    model = load(files, shapes={"data": (2, 3, 9, 7)}, outputs=["p1", "c1"])
    assert_like_model(model, feeds_for(model))
