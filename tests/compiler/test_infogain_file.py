"""InfogainLoss with its matrix in a file."""

import numpy as np
import pytest

from caffec.diagnostics import Diagnostic
from tests.compiler.nets import build, given, layer, normal
from tests.formats.samples import blob_bytes

INPUTS = given("scores", 2, 3) + given("label", 2)
FROM_FILE = INPUTS + layer("loss", "InfogainLoss", "scores label", fields='infogain_loss_param { source: "gains" }')
GAINS = np.abs(normal(1, 1, 3, 3))
SAVED = blob_bytes(GAINS, legacy=True)


@pytest.fixture
def file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path / "gains"


def test_the_file_is_read_when_the_net_is_made(file):
    file.write_bytes(SAVED)
    net = build(FROM_FILE, optimize=False)
    file.unlink()
    fed = build(INPUTS + given("gains", 3, 3) + layer("loss", "InfogainLoss", "scores label gains"), optimize=False)
    feed = {"scores": normal(4, 3), "label": [0, 2, 1, 2]}
    assert net.forward(feed).loss == fed.forward(feed | {"gains": GAINS}).loss > 0


@pytest.mark.parametrize(("content", "code"), [(SAVED[:-3], "bad-blob"), (b"", "shape-mismatch")])
def test_a_damaged_file_is_refused(file, content, code):
    file.write_bytes(content)
    with pytest.raises(Diagnostic, match=code):
        build(FROM_FILE, optimize=False)
