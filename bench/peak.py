"""The processor's peak, as a baseline that does as many multiply-adds and nothing else."""

import ctypes
import functools
import os
import subprocess
import tempfile
from pathlib import Path

import torch

PEAK = "the processor's peak"


def at_peak(multiply_adds):
    """A call that does so many in float32, on torch's number of threads."""
    return functools.partial(
        _library().multiply_add, ctypes.c_long(multiply_adds), torch.get_num_threads()
    )


@functools.cache
def _library():
    source = Path(__file__).with_suffix(".cpp")
    options = "-O3", "-march=native", "-ffp-contract=fast", "-shared", "-fPIC", "-pthread"
    with tempfile.TemporaryDirectory() as folder:
        target = f"{folder}/peak.so"
        subprocess.run([os.environ.get("CXX", "c++"), *options, source, "-o", target], check=True)
        return ctypes.CDLL(target)
