"""From an ONNX file to Caffe's layers. Importing this package needs the extra `onnx`."""

from caffec.importers.onnx import elementwise, reductions, resizing, shaping, windows  # noqa: F401 (they register rules)
from caffec.importers.onnx.convert import convert
from caffec.importers.onnx.reading import read_model
from caffec.importers.onnx.running import larger_batch_runs, sample_runs

__all__ = ["convert", "larger_batch_runs", "read_model", "sample_runs"]
