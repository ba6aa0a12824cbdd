"""Every case that has a layer or a field beyond Caffe 1.0's, written in those that it has."""

import functools

import numpy as np
import pytest

from caffec.compiler.rewrites.spelling import Vocabulary
from caffec.diagnostics import Diagnostic
from caffec.export.caffe_files import fold_net, respell_net
from caffec.grammar import parse_text
from caffec.ir.options import Options
from tests.conformance.case import Case
from tests.conformance.engines import REFERENCE
from tests.conformance.table import entries
from tests.conformance.trial import build, net_text, trial_of
from tests.reference.closeness import assert_close
from tests.reference.experiments import Experiment, run_in_caffe

BVLC = Vocabulary.of(["bvlc"])
NEVER_REFUSED = {
    *("Axpy", "Clip", "ConvolutionDepthwise", "CropCenter", "DepthwiseConvolution", "HardSigmoid", "HardSwish"),
    *("Interp", "Mish", "Normalize", "PriorBox", "ReLU6", "ShuffleChannel", "Swish"),
}


def is_foreign(entry):
    layers = parse_text(entry.layers, "NetParameter").message.layer
    return any(each.type not in BVLC or BVLC.restricted(each) != each for each in layers)


@functools.cache
def foreign_entries():
    return [entry for entry in entries(Case) if entry.module not in ("graphs", "blocks") and is_foreign(entry)]


@functools.cache
def respelt(entry):
    """The files, their inputs and the outputs that they should give, in phase TEST. None if they are refused."""
    trial = trial_of(entry)
    net = build(net_text(entry), "TEST", REFERENCE)
    for param in net.info.params:
        net.weights.assign(param, trial.params[param.key])
    try:
        files = respell_net(net, fold_net(net), BVLC)
    except Diagnostic as refusal:
        assert refusal.code == "cannot-spell" and entry.group in refusal.message, refusal
        assert entry.group not in NEVER_REFUSED, refusal
        return None
    feed = {name: np.float32(x) for name, x in trial.bottoms.items()}
    return files, feed, {files.renamed.get(name, name): x for name, x in net.forward(feed).blobs.items()}


@pytest.mark.parametrize("entry", foreign_entries(), ids=str)
def test_case(entry):
    if respelt(entry):
        files, feed, expected = respelt(entry)
        assert all(each.message.type in BVLC for each in files.layers)
        with files.opened(Options(optimize=False)) as net:
            results = net.forward(feed).blobs
        assert results.keys() == expected.keys()
        assert_close(results, expected, str(entry))


def test_real_caffe_agrees(real_caffe):
    spelt = {entry: respelt(entry) for entry in foreign_entries() if respelt(entry)}
    experiments = []
    for files, feed, _ in spelt.values():
        params = {f"{each.message.name}/{n}": x for each in files.layers for n, x in enumerate(each.arrays)}
        experiments.append(Experiment(files.prototxt(), "TEST", feed, params, backward=False))
    for (entry, (_, _, expected)), outcome in zip(spelt.items(), run_in_caffe(real_caffe, experiments), strict=True):
        assert not outcome.failure, f"{entry}: {outcome.failure}"
        assert_close(outcome.blobs, expected, str(entry))
