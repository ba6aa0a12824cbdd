"""The conformance table on the pretended GPU. On a real one, the table's own tests run the same engines."""

import dataclasses

import pytest

from caffec.backends.cuda import kernels
from tests.conformance import test_cases
from tests.conformance.case import Case, Rejects
from tests.conformance.engines import CUDA32
from tests.conformance.table import entries


def on_cuda(kind):
    return [each for each in test_cases.on_engines(kind) if each.values[1].options.backend == "cuda"]


@pytest.mark.parametrize(("entry", "engine"), on_cuda(Case))
def test_case(host_gpu, entry, engine, caplog):
    test_cases.test_case(entry, engine, caplog)


@pytest.mark.parametrize(("entry", "engine"), on_cuda(Rejects))
def test_rejection(host_gpu, entry, engine):
    test_cases.test_rejection(entry, engine)


@pytest.mark.parametrize("entry", [entry for entry in entries(Case) if "convolution_param" in entry.layers], ids=str)
def test_case_without_cudnn(any_gpu, entry, caplog, monkeypatch):
    monkeypatch.setattr(kernels, "TABLE", dataclasses.replace(kernels.TABLE, choose_engine=lambda layer: "caffe"))
    test_cases.test_case(entry, CUDA32, caplog)
