"""Continual learning for PyTorch, on native kernels."""

from fastcl import metrics, nn, ops, strategies
from fastcl.ops._choice import backend

__version__ = "0.2.0"
__all__ = ["backend", "metrics", "nn", "ops", "strategies"]
