"""Tensors in, tensors out. Each op runs a native kernel or its PyTorch reference."""

from fastcl.ops._lmn import lmn
from fastcl.ops._projection import gem_project

__all__ = ["gem_project", "lmn"]
