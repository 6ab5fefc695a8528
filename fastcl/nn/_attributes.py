"""Reads a module's parameters quickly."""

from typing import Any

from torch import nn


def attributes(module: nn.Module, *names: str) -> Any:
    """Their values, as a tuple. `nn.Module` takes as long to find six as a kernel for one frame."""
    parameters = module._parameters
    # One that is pruned or parametrized is no parameter any more.
    return tuple([parameters[n] if n in parameters else getattr(module, n) for n in names])
