"""Continual learning for PyTorch, on native kernels."""

import sys
from typing import TYPE_CHECKING

from fastcl._lazy import imported_on_use as _imported_on_use
from fastcl._stored.old_names import register_old_names as _register_old_names

__version__ = "0.3.0"
__all__ = ["backend", "metrics", "nn", "ops", "strategies"]

_register_old_names()

# Torch takes seconds to import, and `fastcl --help` needs none of it.
if TYPE_CHECKING or "torch" in sys.modules:  # An exported program needs the operators.
    from fastcl import metrics, nn, ops, strategies
    from fastcl.ops._choice import backend
else:
    _HOMES = {name: f"fastcl.{name}" for name in __all__} | {"backend": "fastcl.ops._choice"}
    __getattr__ = _imported_on_use(__name__, _HOMES)
