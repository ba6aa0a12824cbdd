"""Every case through ONNX: run in ONNX Runtime and OpenCV 4 at two batch sizes, and held to TensorRT's limits."""

import dataclasses
import functools

import numpy as np
import pytest

from caffec.diagnostics import Diagnostic
from caffec.export.comparison import declared_inputs
from caffec.export.onnx import export_onnx
from caffec.export.onnx.check import Session, zero_states
from tests.conformance.case import Case
from tests.conformance.engines import REFERENCE
from tests.conformance.oracle import expected_tops
from tests.conformance.runner import Runner
from tests.conformance.table import entries
from tests.conformance.trial import draw_bottoms, trial_of
from tests.export.engines import OpenCVSession, beyond_tensorrt
from tests.reference.closeness import assert_close

onnx = pytest.importorskip("onnx")
pytest.importorskip("onnxruntime")

# The only reasons for which a case may be refused, by the words of the refusal.
EXEMPT = {
    "draws random numbers": "an ONNX engine would draw other numbers, and a deploy net draws none",
    "is of type Filter": "it is a host layer, whose tops' sizes depend on the data",
    "is of type Python": "it is the user's Python code",
    "adapts its threshold by eta": "NonMaxSuppression has one threshold",
    "the net has no outputs": "an ONNX graph needs one",
}
# Cases that export, but that ONNX need not get right.
UNDEFINED = dict.fromkeys(
    ["pooling.Pooling.nan_is_passed_over", "pooling.Pooling.global_nan_is_passed_over"],
    "ONNX does not say how MaxPool treats a NaN",
)


# What OpenCV 4 refuses, by how the case's name starts. It must refuse these, and get all others right.
NOT_IN_OPENCV = {
    "convolution.Deconvolution.three_spatial_axes": "its ConvTranspose has two spatial axes",
    "forks.DetectionOutput.": "it has no NonMaxSuppression, and no output whose size depends on the data",
    "recorded_forks.ROIAlign.": "it has no RoiAlign",
    "shaping.Parameter.": "it runs no net without an input",
}

every_case = pytest.mark.parametrize("entry", [each for each in entries(Case) if str(each) not in UNDEFINED], ids=str)


def run_passes(session, export, bottoms, batch, passes):
    feed = zero_states(export, batch) | {name: np.asarray(array, np.float32) for name, array in bottoms.items()}
    for _ in range(passes):
        results = session.run(feed)
        feed |= {name: results[f"{name}_out"] for name in feed if name not in bottoms}
    return {blob: results[name] for blob, name in export.output_names.items()}


@functools.cache
def exported(entry):
    """The export, its model, and runs of (batch size, inputs, expected tops). None if it is rightly refused."""
    trial = trial_of(entry)
    runner = Runner(trial, REFERENCE, probed=False)
    for key, array in trial.params.items():
        runner.net.weights.assign(runner.params[key], array)
    try:
        export = export_onnx(runner.net)
    except Diagnostic as refusal:
        assert refusal.code == "not-exportable" and any(words in refusal.message for words in EXEMPT), refusal
        return None
    axis, declared = export.batch, declared_inputs(runner.net)
    batch = axis.size_in(declared)
    # What a data layer gives is an input of the export.
    runs = [(batch, runner.inputs(trial, declared), expected_tops(entry))]
    if axis.inputs and declared.keys() == trial.bottoms.keys():
        larger = draw_bottoms(entry, list(axis.shapes(declared, batch + axis.step).values()))
        tops = runner.forward(dataclasses.replace(trial, bottoms=larger))
        runs.append((batch + axis.step, larger, {name: tops[f"top {name}"] for name in export.output_names}))
    return export, export.model(), runs


def assert_right(session, entry):
    export, _, runs = exported(entry)
    for batch, bottoms, expected in runs:
        assert_close(run_passes(session, export, bottoms, batch, entry.case.passes), expected, f"batch {batch}")


@every_case
def test_case_through_onnx(entry):
    if exported(entry):
        export, model, _ = exported(entry)
        assert export.batch.inputs or entry.module != "recurrent", export.fixed_because
        onnx.checker.check_model(model, full_check=True)
        assert_right(Session(model), entry)
        assert not beyond_tensorrt(model)


@every_case
def test_case_through_opencv(entry, cv2):
    if exported(entry):
        session = OpenCVSession(cv2, exported(entry)[1])
        if str(entry).startswith(tuple(NOT_IN_OPENCV)):
            with pytest.raises(cv2.error):
                assert_right(session, entry)
        else:
            assert_right(session, entry)
