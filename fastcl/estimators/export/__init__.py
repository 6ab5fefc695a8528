"""Writes a classifier for other runtimes. Each writer reads one `Description`, and nothing else."""

from fastcl.estimators.export.description import Description, described
from fastcl.estimators.export.onnx_file import as_onnx

__all__ = ["Description", "as_onnx", "described"]
