"""The loop of LSTM and RNN: right for any sizes, the same on any number of threads, and compiled once."""

import dataclasses
import random

import numpy as np
import pytest

from caffec.backends.cpu.native.host import host_target, supported
from caffec.backends.cpu.native.loader import make_schedule
from caffec.diagnostics import InternalError
from caffec.ir.formula import Formula, Term
from caffec.ir.scan import Scan
from caffec.ir.specialise import specialise
from caffec.ir.unit import Mode
from tests.compiler.nets import build, given, gradients, layer, normal
from tests.native import guarded  # noqa: F401 (registers the backend)
from tests.native.nets import FILLERS

WIDEST, *NARROWER = supported()


def recurrent(kind, steps, streams, size, phase="TRAIN", **options):
    states = ["h0", "c0"] if kind == "LSTM" else ["h0"]
    text = "force_backward: true " + given("x", steps, streams, 3) + given("cont", steps, streams)
    text += given("static", streams, 2) + "".join(given(name, 1, streams, size) for name in states)
    fields = f"recurrent_param {{ num_output: {size} expose_hidden: true {FILLERS} }}"
    text += layer(
        "r", kind, " ".join(["x cont static", *states]), " ".join(["y", *(f"{x}_out" for x in states)]), fields
    )
    return build(text, phase, **options)


def results(kind, steps, streams, size, phase="TRAIN", **options):
    net = recurrent(kind, steps, streams, size, phase, **options)
    cont = np.random.default_rng(0).choice([0, 0.5, 1, 1, 1], (steps, streams))
    feed = {"x": normal(steps, streams, 3), "cont": cont, "static": normal(streams, 2, seed=1)}
    feed |= {
        name: normal(1, streams, size, seed=seed) for seed, name in enumerate(["h0", "c0"][: 1 + (kind == "LSTM")])
    }
    tops = net.forward(feed, record=phase == "TRAIN").blobs
    if phase == "TEST":
        return tops
    return tops | net.backward({"y": normal(steps, streams, size, seed=2)}, observe=["x", "static"]) | gradients(net)


@pytest.mark.parametrize(
    ("options", "count"),
    [({}, 16), ({"dtype": "float64"}, 4), *(({"instruction_set": name}, 4) for name in NARROWER)],
    ids=str,
)
def test_random_shapes_match_the_reference_and_stay_in_their_buffers(options, count):
    draw = random.Random(str(options))
    for _ in range(count):
        sizes = draw.randint(1, 6), draw.choice([1, 2, 7, 23, 101]), draw.choice([1, 5, 64, 141, 290])
        case = draw.choice(["LSTM", "RNN"]), *sizes, draw.choice(["TRAIN", "TRAIN", "TEST"])
        expected = results(*case, optimize=False, dtype="float64")
        actual = results(*case, backend="guarded", threads=draw.randint(1, 3), **options)
        tolerance = 1e-11 if options.get("dtype") == "float64" else 2e-5
        for name, wanted in expected.items():
            atol = tolerance * np.abs(wanted).max()
            np.testing.assert_allclose(actual[name], wanted, rtol=0, atol=atol, err_msg=f"{name} of {case}")


@pytest.mark.parametrize(("streams", "size"), [(1, 200), (20, 200), (40, 30)])
def test_results_are_the_same_on_any_number_of_threads(streams, size):
    expected = results("LSTM", 25, streams, size, threads=1)
    for threads in (2, 3, 7):
        np.testing.assert_equal(results("LSTM", 25, streams, size, threads=threads), expected)


def test_threads_share_the_time_steps_of_a_wide_layer_with_no_launch_for_each():
    def launches(steps):
        graph = recurrent("LSTM", steps, 1, 200, "TEST").graphs(Mode.FORWARD)[0]
        nodes = [node for node in graph.nodes if isinstance(node.op, Scan)]
        return [(len(each.tasks) > 1, each.rounds) for each in make_schedule(nodes, host_target(), 2).launches]

    assert launches(5000) == [(False, 1), (True, 5000), (False, 1)]


@pytest.mark.parametrize("kind", ["LSTM", "RNN"])
@pytest.mark.parametrize(("phase", "mode"), [("TEST", Mode.FORWARD), ("TRAIN", Mode.RECORD)])
def test_one_program_serves_any_number_of_steps_and_streams(kind, phase, mode):
    net = recurrent(kind, 9, 4, 5, phase)
    (unit,) = net.declared_units(mode)
    program = net.programs.compiler.compile(unit, (0, 1))
    for steps, streams in [(1, 4), (2, 2), (5, 3), (10_000, 64)]:
        (other,) = recurrent(kind, steps, streams, 5, phase).declared_units(mode)
        assert specialise(program, other.sizes), (steps, streams)


def test_a_long_sequence_equals_its_pieces():
    fields = f"recurrent_param {{ num_output: 4 {FILLERS} }}"
    text = given("x", 1, 1, 2) + given("cont", 1, 1) + layer("y", "LSTM", "x cont", fields=fields)
    x = normal(20_000, 1, 2)

    def run(parts):
        net = build(text)
        return np.vstack([net.forward({"x": part, "cont": np.ones(part.shape[:2])}).blobs["y"] for part in parts])

    np.testing.assert_array_equal(run([x]), run(np.split(x, 10)))


SUM = Formula((Term("operand", (0,)), Term("operand", (2,)), Term("add", (0, 1))), (2, 2))
FITTING = [(4, 4), (1, 3, 4), (7, 3, 4)]


@pytest.mark.parametrize(
    ("changes", "shapes"),
    [
        ({"blocks": 2}, FITTING),
        ({"fed": 2}, [(8, 4), *FITTING[1:]]),
        ({"states": 2}, FITTING),
        ({"body": Formula((Term("operand", (3,)),), (0,))}, FITTING),
        ({}, [(4, 4), (1, 2, 4), (7, 3, 4)]),
        ({}, [*FITTING, (6, 3, 4)]),
        ({}, [*FITTING[:2], (0, 3, 4)]),
    ],
)
def test_a_scan_that_does_not_fit_its_operands_is_refused(changes, shapes):
    op = Scan(SUM, blocks=1, fed=1, states=1, reverse=False)
    assert op.infer(FITTING) == FITTING[1:]
    with pytest.raises(InternalError, match="does not fit"):
        dataclasses.replace(op, **changes).infer(shapes)
