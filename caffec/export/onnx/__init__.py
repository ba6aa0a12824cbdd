"""ONNX from a net's ops, before fusion."""

from caffec.export.onnx import detection
from caffec.export.onnx.check import check_export
from caffec.export.onnx.convert import Export, export_any_size, export_onnx
from caffec.export.onnx.image import SizeIsFixed
from caffec.export.onnx.rules import onnx_form

__all__ = ["Export", "SizeIsFixed", "check_export", "detection", "export_any_size", "export_onnx", "onnx_form"]
