"""ONNX's own tests of each operator that the importer claims: none is wrong, and the manual lists what is refused."""

import functools
import re
import warnings
from pathlib import Path

import numpy as np
import onnx
import pytest

from caffec.diagnostics import Diagnostic
from caffec.importers.onnx.rules import rules
from tests.importers.models import Trial, assert_right_in_caffe, imported, run_files

MANUAL = (Path(__file__).parents[2] / "docs/import.md").read_text(encoding="utf-8")
# Refusals that hold for every operator: of types other than floats, and of tensors without elements.
GENERAL = "computes in|is of type|has no elements|Caffe cannot hold|is not a tensor|is a sequence|is damaged"
# Their cases in ONNX's tests leave out an operand's type, or are all refused for another output or type.
UNTESTED = {"LayerNormalization", "SequenceAt", "SplitToSequence"}


@functools.cache
def cases():
    """By operator."""
    from onnx.backend.test.case.node import collect_testcases

    found = {name: [] for name in rules}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for case in collect_testcases():
            kinds = {node.op_type for node in case.model.graph.node}
            if len(kinds) == 1 and kinds <= found.keys() and "_expanded" not in case.name:
                found[kinds.pop()].append(case)
    return found


def as_array(x):
    return onnx.numpy_helper.to_array(x) if isinstance(x, onnx.TensorProto) else np.asarray(x)


def trial(case):
    """All inputs but the first become constants, as weights and settings are in a net. Only the first output counts."""
    (first, *others), outputs = case.data_sets[0]
    model = onnx.ModelProto.FromString(case.model.SerializeToString())
    graph = model.graph
    for declaration, x in zip(graph.input[1:], others, strict=True):
        graph.initializer.append(onnx.numpy_helper.from_array(as_array(x), declaration.name))
    if graph.node[0].op_type != "Split":
        del graph.output[1:]
    files = imported(model, "bvlc,Permute")
    expected = {each.name: np.float64(as_array(x)) for each, x in zip(graph.output, outputs, strict=False)}
    return Trial(files, {graph.input[0].name: np.float32(as_array(first))}, expected)


@pytest.mark.parametrize("operator", list(rules))
def test_operator(operator):
    assert re.search(rf"\b{operator}\b", MANUAL)
    row = "".join(line for line in MANUAL.partition("## What is refused")[2].splitlines() if operator in line)
    passed = 0
    for case in cases()[operator]:
        try:
            files, feed, expected = trial(case)
        except Diagnostic as refusal:
            if not re.search(GENERAL, str(refusal)):
                assert row, f"the manual does not say that {refusal.notes}"
            continue
        for name, x in run_files(files, feed).items():
            assert x.shape == expected[name].shape, case.name
            noise = 1e-6 * np.abs(x[np.isfinite(x)]).max(initial=0)
            np.testing.assert_allclose(x, expected[name], case.rtol, case.atol + noise, err_msg=case.name)
        passed += 1
    assert passed or operator in UNTESTED


def test_real_caffe_agrees(real_caffe):
    trials = {}
    for case in (case for each in cases().values() for case in each):
        try:
            files, feed, _ = trial(case)
        except Diagnostic:
            continue
        if "Permute" not in files.prototxt():
            trials[case.name] = Trial(files, feed, run_files(files, feed))
    assert len(trials) > 400
    assert_right_in_caffe(real_caffe, trials)
