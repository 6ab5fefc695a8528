"""A classifier works on the CPU in its own precision, whatever the program around it has set."""

import contextlib
import os
from collections.abc import Iterator

import torch

from fastcl._devices import CPU, cpu_by_default
from fastcl._precision import without_autocast

_FIRST_PROCESS = os.getpid()


@contextlib.contextmanager
def working_on_cpu() -> Iterator[None]:
    """It also serves as a decorator."""
    # A forked child would wait for ever for OpenMP threads that only its parent has.
    if os.getpid() != _FIRST_PROCESS and torch.get_num_threads() > 1:
        torch.set_num_threads(1)
    with cpu_by_default(), without_autocast(CPU), torch.no_grad():
        yield
