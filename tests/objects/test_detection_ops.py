"""DetectionOutput in ops gives the rows of the host layer."""

import numpy as np
import pytest

from caffec.ir.graph import Kind, Port, row_count
from caffec.ir.unit import Mode, Unit
from tests.compiler.nets import build, given, layer

CODES = "CORNER", "CENTER_SIZE", "CORNER_SIZE"


def draw(seed):
    random = np.random.default_rng(seed)
    images, count, classes, shares = *random.integers([1, 1, 1], [4, 40, 5]).tolist(), bool(random.integers(3))

    def maybe(field, *values):
        return f"{field}: {random.choice(values)} " if random.integers(3) else ""

    settings = (
        f"num_classes: {classes} share_location: {str(shares).lower()} code_type: {random.choice(CODES)} "
        + maybe("background_label_id", -1, 1, 3)
        + maybe("keep_top_k", 0, 1, 5, 12, 1000)
        + maybe("confidence_threshold", 0.1, 0.5, 2)
        + maybe("clip", "true")
        + maybe("variance_encoded_in_target", "true", "false")
        + f"nms_param {{ {maybe('nms_threshold', 0.1, 0.7)} {maybe('top_k', 0, 3, 7, 100)} {maybe('eta', 0.8)} }}"
    )
    corners = random.random((count, 2))
    priors = np.stack([np.hstack([corners, corners + random.random((count, 2))]), np.full((count, 4), 0.2)])
    # Many scores are tied, and a few are not numbers.
    scores = random.choice([*np.linspace(0, 1, 12), np.nan, -np.inf], (images, count * classes))
    offsets = random.standard_normal((images, count * 4 * (1 if shares else classes))) / 3
    feed = {"loc": offsets, "conf": scores, "priors": priors.reshape(1, 2, -1)}
    text = "".join(given(name, *x.shape) for name, x in feed.items())
    text += layer("found", "DetectionOutput", "loc conf priors", fields=f"detection_output_param {{ {settings} }}")
    return text, {name: np.float32(x) for name, x in feed.items()}


@pytest.mark.parametrize(("seed", "optimize"), [*((n, False) for n in range(150)), *((n, True) for n in range(8))])
def test_random_settings(seed, optimize):
    text, feed = draw(seed)
    expected, net = build(text).forward(feed).blobs["found"], build(text, host_calls=False, optimize=optimize)
    unit = Unit(Mode.FORWARD, net.all_layers, tuple((name, x.shape) for name, x in feed.items()), ("found",))
    outputs = net.executor.run(unit, {Port(Kind.BLOB, name): x for name, x in feed.items()}, None, None, {})[0]
    rows = outputs[Port(Kind.BLOB, "found")][:, :, : int(outputs[row_count("found")])]
    assert rows.shape == expected.shape
    np.testing.assert_allclose(rows, expected, rtol=0, atol=1e-6)
