"""`caffec check` raises no false alarm on a trained model, for a photograph."""

import numpy as np
import pytest

from caffec.cli.main import main
from tests.corpus.manifest import for_each_row, is_deploy_net
from tests.corpus.test_trained_models import feed_for, is_trained, without_data_sets

MAX_QUICK_SIZE = 20_000


@for_each_row(is_trained)
def test_trained_model_is_within_bounds(row, corpus, tmp_path, capsys, request):
    path, net, inputs = corpus / row["file"], tmp_path / "net.prototxt", tmp_path / "inputs.npz"
    net.write_text(path.read_text() if is_deploy_net(row) else without_data_sets(path))
    feed = feed_for(corpus, net)
    if max(array.size for array in feed.values()) > MAX_QUICK_SIZE and not request.config.getoption("--full-corpus"):
        pytest.skip("the reference is slow on large images: add --full-corpus")
    np.savez(inputs, **feed)
    phase = "TEST" if is_deploy_net(row) else "TRAIN"
    assert (
        main(["check", str(net), f"--weights={corpus / row['weights']}", f"--input={inputs}", f"--phase={phase}"]) == 0
    )
    assert "All within bounds" in capsys.readouterr().out
