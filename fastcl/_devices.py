"""What code must mind on an accelerator: its dtypes, its queue, and torch's global defaults."""

import contextlib
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager

import torch
from torch import Tensor

CPU = torch.device("cpu")
Count = int | Tensor  # On an accelerator it stays a tensor, since reading it would mean a wait.


def as_count(value: Tensor) -> Count:
    return int(value) if value.is_cpu else value


def has_float64(device: torch.device) -> bool:
    """Apple's GPUs lack it, and so do some of Intel's."""
    if device.type in ("cpu", "cuda", "meta"):
        return True
    try:
        torch.zeros(1, dtype=torch.float64, device=device)
    except (RuntimeError, TypeError):
        return False
    return True


def in_float64(tensor: Tensor) -> Tensor:
    """On its own device if that can hold it, and else on the CPU."""
    return (tensor if has_float64(tensor.device) else tensor.cpu()).double()


def sent(tensor: Tensor, device: torch.device) -> Tensor:
    """`tensor` on `device`. A plain upload would wait for all the work that is queued there.

    CUDA has read ordinary host memory by the time that it returns. It reads pinned memory later,
    as does a graph that is being captured, and MPS makes no promise. So those take the plain way.
    """
    if tensor.device == device or not tensor.is_cpu or device.type == "mps" or not _is_plain():
        return tensor.to(device)
    is_captured = device.type == "cuda" and torch.cuda.is_current_stream_capturing()
    return tensor.to(device, non_blocking=not (is_captured or tensor.is_pinned()))


def _is_plain() -> bool:
    return not (torch.compiler.is_compiling() or torch._C._are_functorch_transforms_active())


@contextlib.contextmanager
def cpu_by_default() -> Iterator[None]:
    """Undoes `torch.set_default_device`, for work on the host. It also serves as a decorator."""
    is_needed = torch.get_default_device().type != "cpu"  # A device's context slows every call.
    with torch.device("cpu") if is_needed else contextlib.nullcontext():
        yield


def kept_random_state(
    device: torch.device, indices: Iterable[int] | None = None
) -> AbstractContextManager[None]:
    """Restores the global generators of the CPU and of `device`, or of its kind at `indices`."""
    if not hasattr(getattr(torch, device.type, None), "get_rng_state"):
        return torch.random.fork_rng(devices=[])
    return torch.random.fork_rng([*(indices or [device.index or 0])], device_type=device.type)


@contextlib.contextmanager
def seeded(device: torch.device, seed: int) -> Iterator[None]:
    """For code that takes no generator. The global ones are restored afterwards."""
    with kept_random_state(device):
        torch.default_generator.manual_seed(seed)
        if device.type != "cpu":
            state = torch.Generator(device).manual_seed(seed).get_state()
            torch.get_device_module(device).set_rng_state(state, device)
        yield
