"""Input past a limit of docs/limits.md is refused by name, before it costs time or memory."""

import h5py
import numpy as np
import pytest

from caffec.backends.cpu.cores import usable_memory
from caffec.compiler.net import describe, filter_layers
from caffec.formats.weights import read_weights
from caffec.runtime import footprint
from tests.compiler.nets import build, dense, given, layer
from tests.training.samples import FIXED, make_solver, refusal

IMAGE, LINE = given("x", 2, 3, 8, 8), given("x", 1, 1, 10**7)
SEQUENCE = given("x", 10**6, 1, 2) + given("cont", 10**6, 1)
WIDE = given("x", 1, 10**8) + given("label", 1)
CONV = "convolution_param { num_output: 1 kernel_size: 3 %s }"


@pytest.mark.parametrize(
    ("inputs", "kind", "bottoms", "fields", "words"),
    [
        (SEQUENCE, "LSTM", "x cont", "recurrent_param { num_output: 1000 }", "(1000000, 4000)"),
        (SEQUENCE, "RNN", "x cont", "recurrent_param { num_output: 3000 }", "(1000000, 3000)"),
        (IMAGE, "LRN", "x", "lrn_param { local_size: 1000001 }", "limit of 1,023"),
        (IMAGE, "Convolution", "x", CONV % "stride: 4294967295", "stride of 4,294,967,295"),
        (IMAGE, "Convolution", "x", CONV % "pad: 60000 stride: 60000", "(2, 3, 120008, 120008)"),
        (IMAGE, "Convolution", "x", CONV % "dilation: 30000 stride: 65000", "(2, 3, 60001, 60001)"),
        (IMAGE, "Pooling", "x", "pooling_param { kernel_size: 70000 stride: 70000 }", "kernel of 70,000"),
        (IMAGE, "Tile", "x", "tile_param { tiles: 2147483647 }", "needs a blob of shape"),
        (IMAGE, "SPP", "x", "spp_param { pyramid_height: 4294967295 }", "cannot cut"),
        (LINE, "Im2col", "x", CONV % "", "a table of"),
        (WIDE, "SoftmaxWithLoss", "x label", "", "a table of"),
        (IMAGE, "Concat", "x " * 10_001, "", "10,001 bottoms"),
    ],
    ids=lambda value: value[:24],
)
def test_a_layer_past_a_limit_is_named(inputs, kind, bottoms, fields, words):
    problem = refusal(lambda: build(inputs + layer("big", kind, bottoms, fields=fields), "TRAIN").forward())
    assert problem.message.startswith('layer "big"')
    assert words in problem.message
    assert problem.span.line == inputs.count("\n") + 1


@pytest.mark.parametrize(("module", "limit"), [(filter_layers, "MAX_LAYERS"), (describe, "MAX_OPS")])
def test_a_net_past_a_limit_is_refused_where_it_passes_it(module, limit, monkeypatch):
    monkeypatch.setattr(module, limit, 4)
    text = IMAGE + "".join(layer(f"step{number}", "TanH", "x", "x") for number in range(9))
    problem = refusal(build, text)
    assert problem.code == "over-limit"
    assert problem.span.line in (5, 6)


@pytest.mark.parametrize("optimize", [False, True])
def test_a_stride_far_past_the_image_costs_no_memory(optimize):
    text = given("x", 2, 9, 4, 4) + layer("y", "Pooling", "x", fields="pooling_param { kernel_size: 2 stride: 65535 }")
    y = build(text, optimize=optimize).forward({"x": np.ones((2, 9, 4, 4))}).blobs["y"]
    np.testing.assert_array_equal(y, np.broadcast_to([[1, 0], [0, 0]], (2, 9, 2, 2)))


@pytest.fixture
def little_memory(monkeypatch):
    monkeypatch.setattr(footprint, "usable_memory", lambda: 10 * 2**20)


@pytest.mark.parametrize(
    ("text", "purpose"),
    [
        (IMAGE + dense("big", "x", 10**7), "weights 7.2 GiB"),
        (layer("big", "DummyData", fields="dummy_data_param { shape { dim: 2000000000 } }"), "data batches 7.5 GiB"),
        (IMAGE + layer("big", "Tile", "x", fields="tile_param { tiles: 1000000 }"), "blobs 2.9 GiB"),
        (
            layer("big", "Data", fields='data_param { source: "db" batch_size: 1 prefetch: 99999 }'),
            "data batches 13.7 MiB",
        ),
    ],
    ids=["weights", "batch", "blobs", "prefetch"],
)
def test_a_net_too_large_for_memory_opens_but_does_not_run(text, purpose, little_memory, small_data):
    problem = refusal(build(text).forward)
    assert problem.code == "out-of-memory"
    assert problem.message.startswith('layer "big"')
    assert purpose in problem.notes[0]


def test_solver_history_counts(little_memory):
    net = given("x", 1, 1000) + dense("big", "x", 1000, "loss_weight: 1")
    make_solver(FIXED, net).net.forward()
    assert "solver history 7.6 MiB" in refusal(make_solver(f'{FIXED} type: "Adam"', net).step).notes[0]


@pytest.mark.parametrize(
    ("line", "file"), [("0::/jobs/one", "jobs/memory.max"), ("4:memory:/one", "memory/one/memory.limit_in_bytes")]
)
def test_a_control_group_limits_memory(line, file, tmp_path):
    for path, text in [("proc/self/cgroup", line), (f"sys/fs/cgroup/{file}", "123456\n")]:
        (tmp_path / path).parent.mkdir(parents=True)
        (tmp_path / path).write_text(text)
    assert usable_memory(tmp_path) == 123456


@pytest.mark.parametrize("way", ["link", "storage", "virtual"])
def test_hdf5_weights_cannot_reach_into_other_files(way):
    with h5py.File("other.h5", "w") as other:
        other["numbers"] = np.ones(4, np.float32)
    with h5py.File("weights.h5", "w") as file:
        group = file.create_group("data/fit")
        if way == "link":
            group["0"] = h5py.ExternalLink("other.h5", "numbers")
        elif way == "storage":
            group.create_dataset("0", (4,), np.float32, external=[("other.h5", 0, 16)])
        else:
            layout = h5py.VirtualLayout((4,), np.float32)
            layout[:] = h5py.VirtualSource("other.h5", "numbers", (4,))
            group.create_virtual_dataset("0", layout)
    assert refusal(read_weights, "weights.h5").code == "external-data"


def test_a_long_chain_of_views_compiles():
    text = given("x0", 1, 1, 2, 2) + given("like", 1, 1, 2, 2)
    text += "".join(layer(f"x{number + 1}", "Crop", f"x{number} like") for number in range(1200))
    x = np.arange(4).reshape(1, 1, 2, 2)
    np.testing.assert_array_equal(build(text, verify_passes=False).forward({"x0": x}).blobs["x1200"], x)
