import pytest

from tests.data.conftest import _in_a_scratch_folder

pytest.importorskip("onnx")
pytest.importorskip("onnxruntime")

__all__ = ["_in_a_scratch_folder"]
