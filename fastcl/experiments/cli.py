"""The entry point that the scripts of earlier installations name."""

from fastcl.cli import main

__all__ = ["main"]
