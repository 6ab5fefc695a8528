"""Loads the compiled extension, and calls its kernels on tensors."""

import contextlib
import ctypes
import importlib.machinery
import importlib.util
import os
import pkgutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fastcl._devices import CPU
from fastcl._precision import FLOATS, HALVES
from fastcl.ops._library import untraced

INTERFACE = 11  # Must equal the number in csrc/module.cpp.
_TYPE_NAMES = {dtype: str(dtype).removeprefix("torch.") for dtype in FLOATS}


def _load() -> tuple[Any, str]:
    """The extension, or None and the reason."""
    # Python started in a clone imports the clone, whose build lives in the installed copy.
    folders = pkgutil.extend_path([str(Path(__file__).parents[1])], "fastcl")
    spec = importlib.machinery.PathFinder.find_spec("fastcl._C", folders)
    if spec is None or spec.loader is None:
        return None, "it was installed without them (no C++ compiler, or FASTCL_BUILD=none)"
    try:
        extension = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(extension)
    except ImportError as error:
        return None, f"they failed to load ({error})"
    if extension.interface != INTERFACE:
        return None, "they were built from another version of fastcl"
    return extension, ""


def _torch_openmp() -> int:
    """The address of GOMP_parallel in torch's own OpenMP runtime, or 0."""
    if not torch.backends.openmp.is_available():
        return 0
    try:
        # A lookup in a library also searches the libraries that it links.
        entry = ctypes.CDLL(torch._C.__file__).GOMP_parallel
    except (AttributeError, OSError):
        return 0
    return ctypes.cast(entry, ctypes.c_void_p).value or 0


def _apply_instruction_set() -> str:
    """Obeys FASTCL_CPU. Returns what is wrong with it, to be raised on first use."""
    wanted, offered = os.environ.get("FASTCL_CPU"), module.cpu.instruction_sets()
    if wanted and wanted not in offered:
        return f"FASTCL_CPU must be one of {', '.join(offered)} on this processor, got {wanted!r}"
    module.cpu.use_instruction_set(wanted or offered[0])
    return ""


module, missing_because = _load()
cuda: Any = getattr(module, "cuda", None)
openmp = _torch_openmp()
bad_setting = ""
if module is not None:
    module.cpu.use_openmp(openmp)
    bad_setting = _apply_instruction_set()
    if hasattr(os, "register_at_fork"):
        # A forked child would wait for ever for OpenMP threads that only its parent has.
        os.register_at_fork(after_in_child=lambda: module.cpu.use_openmp(0))


@untraced
def instruction_set() -> str:
    """That of the CPU kernels in use, or an empty string."""
    return "" if module is None else module.cpu.instruction_set()


class CudaKernelError(RuntimeError):
    """The CUDA runtime refused one of our own calls."""


def is_cuda(device: torch.device) -> bool:
    # The first test is only there for speed. ROCm also calls itself CUDA.
    return device != CPU and device.type == "cuda" and torch.version.hip is None


def is_capturing(device: torch.device) -> bool:
    with torch.cuda.device(device):
        return torch.cuda.is_current_stream_capturing()


@contextlib.contextmanager
def cuda_target(device: torch.device) -> Iterator[tuple[int, int]]:
    """The index of `device` and its current stream. Leaves torch's current device as it was."""
    with torch.cuda.device(device):
        yield device.index, torch.cuda.current_stream().cuda_stream


def cuda_choice(op: str, device: torch.device, dtype: torch.dtype, *sizes: int) -> Any:
    """What the table in csrc/cuda/table.cu says: its `Choice` in csrc/cuda/kernels.h."""
    with cuda_target(device) as (index, _):
        return _call_cuda(dtype, f"choose_{op}", index, *sizes)


def wide_workspace(op: str, like: Tensor, *sizes: int) -> Tensor | None:
    """The scratch of one launch of the wide CUDA kernel, or None if another kernel takes `op`."""
    if not is_cuda(like.device):
        return None
    choice = cuda_choice(op, like.device, like.dtype, *sizes)
    return like.new_empty(choice.workspace_bytes, dtype=torch.uint8) if choice.is_wide else None


launch_count = 0  # Lets a run report whether it used any kernel.


def launch(kernel: str, like: Tensor, *arguments: Any) -> Any:
    """Runs `kernel` for the dtype and device of `like`."""
    global launch_count
    launch_count += 1
    if is_cuda(device := like.device):
        with cuda_target(device) as target:
            return _call_cuda(like.dtype, kernel, target, *arguments)
    return _function(module.cpu, like.dtype, kernel)(torch.get_num_threads(), *arguments)


def _call_cuda(dtype: torch.dtype, name: str, *arguments: Any) -> Any:
    try:
        return _function(cuda, dtype, name)(*arguments)
    except RuntimeError as error:
        raise CudaKernelError(*error.args) from None


def _function(kernels: Any, dtype: torch.dtype, name: str) -> Any:
    return getattr(getattr(kernels, _TYPE_NAMES[dtype]), name)


def contiguous(*tensors: Tensor | None) -> list[Tensor | None]:
    """Keep the result in a variable until the kernel has run: it may own copies."""
    return [None if tensor is None else tensor.contiguous() for tensor in tensors]


def same_bits(first: Tensor, second: Tensor) -> bool:
    """For plain CPU tensors. `torch.equal` takes ten times as long."""
    if first.dtype != second.dtype or first.shape != second.shape:
        return False
    if module is None or not (first.is_contiguous() and second.is_contiguous()):
        return torch.equal(first, second)
    return module.cpu.same_bytes(first.data_ptr(), second.data_ptr(), first.nbytes)


def new_state(like: Tensor, batch: int, width: int) -> Tensor:
    """For the state that a layer hands on, which csrc/arguments.h keeps in at least float32."""
    if like.dtype in HALVES:
        return like.new_empty(batch, width, dtype=torch.float32)
    return like.new_empty(batch, width)


def addresses(*tensors: Tensor | None) -> list[int]:
    return [0 if tensor is None else tensor.data_ptr() for tensor in tensors]


def strided(grad: Tensor | None) -> tuple[int, ...]:
    """An incoming gradient [B, T, width] as it is, since autograd often sends stride 0."""
    return (0, 0, 0, 0) if grad is None else (grad.data_ptr(), *grad.stride())
