"""Continual learning for PyTorch, on native kernels."""

from fastcl import metrics, nn, ops, strategies
from fastcl._stored.pickles import register_old_names as _register_old_names
from fastcl.ops._choice import backend

__version__ = "0.2.0"
__all__ = ["backend", "metrics", "nn", "ops", "strategies"]

_register_old_names()
