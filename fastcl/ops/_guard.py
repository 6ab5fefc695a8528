"""Checks each CUDA kernel against its reference before its first use on a device.

Drivers and GPUs vary far beyond what any test run covers, and a wrong gradient raises nothing.
"""

import math
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor

from fastcl.ops import _extension
from fastcl.ops._choice import backend

MakeInput = Callable[..., Tensor]  # from sizes to a tensor of that shape
Trial = Callable[[MakeInput], Sequence[Tensor]]

# In float32, the user may have allowed TF32 for the products around a kernel.
_TOLERANCE = {torch.float32: 5e-3, torch.float64: 1e-9}

trials: dict[str, Trial] = {}
_faults: dict[tuple[str, torch.device, torch.dtype], str] = {}
_this_thread = threading.local()


def trial_of(op: str) -> Callable[[Trial], Trial]:
    """Registers a function that runs `op` on tiny inputs, and returns all its results."""
    return lambda trial: trials.setdefault(op, trial)


def fault(op: str, device: torch.device, dtype: torch.dtype) -> str:
    """What is wrong with this kernel, or an empty string."""
    key = (op, device, dtype)
    if key not in _faults:
        # A check must read results, which a graph capture forbids. It waits for the next call.
        if getattr(_this_thread, "is_trial", False) or _extension.is_capturing(device):
            return ""
        # A new thread has none of the caller's modes: no autocast, no_grad, vmap or tracing.
        with ThreadPoolExecutor(1) as pool:
            _faults[key] = pool.submit(_compare, trials[op], device, dtype).result()
    return _faults[key]


def _compare(trial: Trial, device: torch.device, dtype: torch.dtype) -> str:
    _this_thread.is_trial = True
    with backend("torch"):
        expected = trial(lambda *shape: _values(shape).to(dtype))
    try:
        with backend("native"):
            actual = [value.cpu() for value in trial(lambda *s: _values(s).to(device, dtype))]
    except torch.OutOfMemoryError:
        raise  # This says nothing about the kernel.
    except RuntimeError as error:
        return str(error).splitlines()[0]
    for ours, theirs in zip(actual, expected, strict=True):
        if not (ours - theirs).abs().max() <= _TOLERANCE[dtype] * theirs.abs().max():
            return "its result differs from the PyTorch reference's"
    return ""


def _values(shape: Sequence[int]) -> Tensor:
    """Irregular values that use no random generator."""
    index = torch.arange(math.prod(shape), dtype=torch.float64, device="cpu") + sum(shape)
    return 0.5 * index.square().sin().view(shape)
