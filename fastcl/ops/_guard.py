"""Checks each CUDA kernel against its reference before its first use on a device.

Drivers and GPUs vary far beyond what any test run covers, and a wrong gradient raises nothing.
"""

import math
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor

from fastcl._devices import cpu_by_default
from fastcl._precision import widened
from fastcl.ops import _extension
from fastcl.ops._choice import backend

MakeInput = Callable[..., Tensor]  # from sizes to a tensor of that shape
Trial = Callable[..., Sequence[Tensor]]  # takes a `MakeInput`, and for a wide layer B and its sizes

# In float32, the user may have allowed TF32 for the products around a kernel.
_TOLERANCE = {torch.float32: 5e-3, torch.float64: 1e-9, torch.float16: 1e-2, torch.bfloat16: 5e-2}

trials: dict[str, Trial] = {}
_faults: dict[tuple[str, torch.device, torch.dtype, tuple[int, ...]], str] = {}
_this_thread = threading.local()


def trial_of(op: str) -> Callable[[Trial], Trial]:
    """Registers a function that runs `op` on tiny inputs, and returns all its results."""
    return lambda trial: trials.setdefault(op, trial)


def trial_lengths(batch: int, steps: int) -> Tensor:
    """Every length in turn, on the CPU."""
    return steps - 3 * torch.arange(batch, device="cpu") % steps


def fault(op: str, device: torch.device, dtype: torch.dtype, *sizes: int) -> str:
    """What is wrong with this kernel, or an empty string.

    The wide kernel's code and its blocks depend on a layer's `sizes`, so it is checked at each,
    with a batch that fills every row of its tiles and then needs a second round.
    """
    key = (op, device, dtype, sizes)
    if key not in _faults:
        # A check must read results, which a graph capture forbids. It waits for the next call.
        if getattr(_this_thread, "is_trial", False) or _extension.is_capturing(device):
            return ""
        # A new thread has none of the caller's modes: no autocast, no_grad, vmap or tracing.
        with ThreadPoolExecutor(1) as pool:
            _faults[key] = pool.submit(_compare, op, device, dtype, sizes).result()
    return _faults[key]


def _compare(op: str, device: torch.device, dtype: torch.dtype, sizes: Sequence[int]) -> str:
    """Only a refused launch or a wrong result is a fault. Other errors are raised, and not kept."""
    _this_thread.is_trial = True
    _use(device)  # An error of earlier work shows here, and is not laid to the kernel.
    trial = trials[op]
    if sizes:
        sizes = _extension.cuda_choice(op, device, dtype, *sizes).rows_at_once + 1, *sizes
    with backend("torch"), cpu_by_default():
        expected = trial(lambda *shape: widened(_values(shape).to(dtype)), *sizes)
    try:
        with backend("native"):
            results = trial(lambda *shape: _values(shape).to(device, dtype), *sizes)
            actual = [value.cpu() for value in results]
    except RuntimeError as error:
        _require_survival(device, error)
        if isinstance(error, _extension.CudaKernelError):
            return str(error).splitlines()[0]
        raise
    for ours, theirs in zip(actual, expected, strict=True):
        if not (ours - theirs).abs().max() <= _TOLERANCE[dtype] * theirs.abs().max():
            return "its result differs from the PyTorch reference's"
    return ""


def _use(device: torch.device) -> None:
    torch.ones((), device=device).item()


def _require_survival(device: torch.device, cause: RuntimeError) -> None:
    """An illegal access ends all use of a GPU in its process, so no fallback can follow it."""
    try:
        _use(device)
    except torch.OutOfMemoryError:
        return
    except RuntimeError:
        raise RuntimeError(
            f"the check of a fastcl kernel left {device} unusable ({str(cause).splitlines()[0]}). "
            "Start Python again with FASTCL_BACKEND=torch."
        ) from cause


def _values(shape: Sequence[int]) -> Tensor:
    """Irregular values that use no random generator."""
    index = torch.arange(math.prod(shape), dtype=torch.float64, device="cpu") + sum(shape)
    return 0.5 * index.square().sin().view(shape)
