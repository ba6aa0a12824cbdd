"""Plan files and the Python API."""

import json
import random
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import caffec
from caffec.api.planning import read_plan
from caffec.formats.blobs import StoredBlob
from caffec.formats.weights import StoredLayer, WeightsFile
from caffec.ir.net import NetState
from caffec.runtime.loading import save_weights
from tests.training import samples
from tests.training.samples import assert_close, refusal

NET = 'input: "x" input_shape { dim: [1, 5] }\n' + samples.dense("fit", "x", 3)


@pytest.fixture
def linear():
    """Writes `a.plan`, and gives the function that it computes."""
    net = samples.make_solver().net
    save_weights(net, "w.caffemodel")
    Path("deploy.prototxt").write_text(NET)
    caffec.compile("deploy.prototxt", weights="w.caffemodel", optimize=False).save("a.plan")
    weights, bias = samples.live_weights(net)
    return lambda x: x @ weights.T + bias


def rewrite(name, change):
    with zipfile.ZipFile("a.plan") as source, zipfile.ZipFile("b.plan", "w", zipfile.ZIP_DEFLATED) as target:
        for entry in source.namelist():
            target.writestr(entry, change(source.read(entry)) if entry == name else source.read(entry))
    return "b.plan"


def is_refused(path):
    try:
        caffec.load(path).run({"x": samples.ROWS})
    except caffec.Diagnostic:
        return True
    return False


def test_a_plan_a_file_and_a_prototxt_give_the_same_model(linear):
    plan = caffec.compile("deploy.prototxt", weights=["w.caffemodel"], backend="cpu")
    for model in (
        caffec.load(plan),
        caffec.load("a.plan", threads=2),
        caffec.load("deploy.prototxt", weights="w.caffemodel"),
    ):
        assert (model.inputs, model.outputs) == ({"x": (1, 5)}, ["fit"])
        assert_close([model.run({"x": samples.ROWS})["fit"]], [linear(samples.ROWS)])


def test_threads_may_share_a_model_with_inputs_of_any_batch(linear):
    model = caffec.load("deploy.prototxt", weights="w.caffemodel")
    batches = [samples.ROWS[number % 7 : number % 7 + 1 + number % 3] for number in range(200)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda x: model.run({"x": x})["fit"], batches))
    assert_close(results, list(map(linear, batches)))


@pytest.mark.parametrize(
    ("inputs", "code"),
    [
        ({}, "missing-input"),
        ({"X": samples.ROWS}, "unknown-input"),
        ({"x": samples.ROWS, "fit": samples.TARGETS}, "unknown-input"),
        (samples.ROWS, "bad-input"),
        ({"x": [["a"] * 5]}, "bad-input"),
        ({"x": None}, "bad-input"),
        ({"x": samples.ROWS[0]}, "bad-input"),
        ({"x": samples.TARGETS}, "weights-do-not-fit"),
    ],
)
def test_bad_inputs_are_refused_and_the_model_goes_on(inputs, code, linear):
    model = caffec.load("a.plan")
    assert refusal(model.run, inputs).code == code
    assert_close([model.run({"x": samples.ROWS.tolist()})["fit"]], [linear(samples.ROWS)])


def test_an_error_in_a_plan_shows_the_line_of_the_net_inside(linear):
    message = refusal(caffec.load("a.plan").run, {"x": samples.TARGETS}).render()
    assert "--> a.plan/net.prototxt:" in message
    assert 'name: "fit"' in message


def test_a_plan_holds_readable_parts_and_is_reproducible(linear):
    caffec.compile("deploy.prototxt", weights="w.caffemodel", optimize=False).save("again.plan")
    assert Path("again.plan").read_bytes() == Path("a.plan").read_bytes()
    with zipfile.ZipFile("a.plan") as archive:
        assert {"manifest.json", "net.prototxt", "steps.txt", "weights/0", "weights/1"} < set(archive.namelist())
        assert b"engine=reference" in archive.read("steps.txt")
    assert not is_refused(rewrite("steps.txt", lambda text: text.replace(b"@", b"@99")))


@pytest.mark.parametrize(
    ("entry", "change", "code"),
    [
        ("manifest.json", lambda text: text.replace(b'"version": 2', b'"version": 3'), "newer-plan"),
        ("manifest.json", lambda text: b"{}", "not-a-plan"),
        ("manifest.json", lambda text: b"[" * 100_000, "damaged-plan"),
        ("net.prototxt", lambda text: b" " * 20_000_000, "file-too-large"),
        ("weights/0", lambda data: bytes(20_000_000), "damaged-plan"),
    ],
)
def test_a_bad_plan_is_explained(entry, change, code, linear):
    assert refusal(caffec.load, rewrite(entry, change)).code == code


def test_a_changed_weight_is_noticed(linear):
    whole = Path("a.plan").read_bytes()
    with zipfile.ZipFile("a.plan") as archive:
        weights = archive.read("weights/0")
    Path("b.plan").write_bytes(whole.replace(weights, weights[::-1]))
    assert refusal(caffec.load, "b.plan").code == "damaged-plan"


def test_a_plan_keeps_its_states_and_how_its_weights_were_stored(linear):
    plan = caffec.compile("deploy.prototxt", level=2, stages=["deploy"], optimize=False)
    blob = StoredBlob(np.ones((1, 1, 3, 5), np.float32), legacy=True)
    plan.weights = [WeightsFile("old.h5", [StoredLayer("fit", [blob, None], owned_only=True)])]
    plan.save("b.plan")
    again = read_plan("b.plan")
    assert again.state("TEST") == NetState("TEST", 2, ("deploy",))
    (stored,) = again.weights[0].layers
    assert (stored.owned_only, stored.blobs[0].legacy, stored.blobs[1]) == (True, True, None)


def test_a_mutated_plan_runs_or_is_refused(linear):
    draw, whole = random.Random(0), Path("a.plan").read_bytes()

    def mutate(data):
        place = draw.randrange(len(data))
        return data[:place] + draw.choice([b"", b"9", b"-", draw.randbytes(1)]) + data[place + 1 :]

    outcomes = set()
    for _ in range(150):
        Path("c.plan").write_bytes(mutate(whole) if draw.random() < 0.9 else whole[: draw.randrange(len(whole))])
        outcomes |= {is_refused("c.plan"), is_refused(rewrite(draw.choice(["manifest.json", "net.prototxt"]), mutate))}
    assert outcomes == {True, False}


def variants(value):
    """Copies of a JSON value, each with one part replaced by something of another kind or size."""
    yield from (None, -1, 10**30, "text", [[]], {"a": 1})
    if isinstance(value, dict):
        yield from ({**value, key: variant} for key in value for variant in variants(value[key]))
    if isinstance(value, list) and value:
        yield from ([variant, *value[1:]] for variant in variants(value[0]))


def test_any_value_in_the_manifest_runs_or_is_refused(linear):
    caffec.compile("deploy.prototxt", weights="w.caffemodel", optimize=False, shapes={"x": (2, 5)}).save("a.plan")
    with zipfile.ZipFile("a.plan") as archive:
        texts = map(json.dumps, variants(json.loads(archive.read("manifest.json"))))
    assert {is_refused(rewrite("manifest.json", lambda _, text=text: text)) for text in texts} == {True, False}
