"""Decides whether a call runs its kernel or its reference."""

import operator
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from fastcl._devices import CPU
from fastcl._errors import one_line
from fastcl._precision import at_least_float32, wants_exact_float32, widened, without_autocast
from fastcl.ops import _extension, _guard
from fastcl.ops._choice import current_backend
from fastcl.ops._library import untraced

_warned: set[str] = set()


def use_kernel(
    op: str, device: torch.device, dtype: torch.dtype, *sizes: int, is_faster: bool = True
) -> bool:
    """Whether `op` runs natively. Raises if it must and cannot.

    `sizes` are those that decide whether the op fits a GPU. On a CPU, `auto` takes a kernel only if
    it `is_faster`.
    """
    name = current_backend()
    if name == "torch":
        return False
    if _extension.bad_setting:
        raise ValueError(_extension.bad_setting)
    if _extension.is_cuda(device):
        sizes = _constants(sizes)
    elif device == CPU and _extension.module is not None:
        return is_faster or name == "native"
    else:
        sizes = ()
    obstacle = _obstacle(op, device, dtype, sizes, name == "auto")
    if obstacle and name == "native":
        raise RuntimeError(obstacle)
    return not obstacle


def use_cpu_kernel(op: str, like: torch.Tensor) -> bool:
    """For an op with no CUDA kernel. Its reference serves other devices, under any backend."""
    device = like.device
    is_served = device.type == "cpu" and not _extension.is_cuda(device)
    return is_served and use_kernel(op, device, like.dtype)


def takes_wide_kernel(
    op: str, device: torch.device, dtype: torch.dtype, sizes: tuple[int, ...]
) -> bool:
    """For a recurrence that runs natively on a GPU."""
    return _is_wide(op, device, dtype, _constants(sizes))


def outgrows_gpu(op: str, like: torch.Tensor, *sizes: int) -> bool:
    """Whether `op` would take its CUDA kernel, were it not for these sizes."""
    if not _extension.is_cuda(like.device) or current_backend() == "torch":
        return False
    return _extension.cuda is not None and not _serves(
        op, like.device, like.dtype, _constants(sizes)
    )


def with_fallback(
    op: str, kernel: Callable[..., Any], reference: Callable[..., Any], empty: Callable[..., Any]
) -> Callable[..., Any]:
    """`kernel`, unless the GPU refuses its launch, as it may even after the first-use check.

    `auto` then runs the `reference` in at least float32. Its results are copied into the tensors
    that `empty` makes, since a compiled graph relies on their dtypes and strides.
    """

    def run(*arguments: Any) -> Any:
        try:
            return kernel(*arguments)
        except _extension.CudaKernelError as error:
            if current_backend() == "native":
                raise
            _warn_once(f"a launch of fastcl's {op} kernel was refused: {one_line(error)}.")
        results = empty(*arguments)
        targets = tree_leaves(results)
        with torch.no_grad(), without_autocast(targets[0].device):
            values = reference(*tree_map_only(torch.Tensor, widened, arguments))
            for target, value in zip(targets, tree_leaves(values), strict=True):
                target.copy_(value)
        return results

    return run


def _constants(sizes: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(operator.index(size) for size in sizes)  # Makes torch.compile guard on them.


@untraced
def _is_wide(op: str, device: torch.device, dtype: torch.dtype, sizes: tuple[int, ...]) -> bool:
    return _extension.cuda_choice(op, device, dtype, *sizes).is_wide


@untraced
def _serves(op: str, device: torch.device, dtype: torch.dtype, sizes: tuple[int, ...]) -> bool:
    return _extension.cuda_choice(op, device, dtype, *sizes).serves


@untraced
def _obstacle(
    op: str, device: torch.device, dtype: torch.dtype, sizes: tuple[int, ...], warns: bool
) -> str:
    """Why no kernel can run, or an empty string. Only a flaw in the installation warns."""
    if _extension.module is None:
        flaw = (
            f"fastcl has no native kernels: {_extension.missing_because}. "
            "Reinstall it with FASTCL_BUILD=cpu to build them or see why that fails."
        )
    elif not _extension.is_cuda(device):
        return f'no native kernel serves the device {device}; use backend("auto")'
    elif _extension.cuda is None:
        flaw = (
            "fastcl was built without CUDA kernels. "
            "Reinstall it with nvcc on the PATH and FASTCL_BUILD=cuda."
        )
    else:
        # The narrow check comes first, since a GPU that has none of our code fails every question.
        if not (fault := _guard.fault(op, device, at_least_float32(dtype))):
            choice = _extension.cuda_choice(op, device, dtype, *sizes)
            if refusal := _refusal(op, device, dtype, sizes, choice):
                return refusal
            if not (choice.is_wide and (fault := _guard.fault(op, device, dtype, *sizes))):
                return ""
        flaw = f"fastcl's {op} kernel failed its check on {device} in {dtype}: {fault}."

    if warns:
        _warn_once(flaw)
    return flaw


def _warn_once(flaw: str) -> None:
    if flaw not in _warned:
        _warned.add(flaw)
        warnings.warn(f"{flaw} Running on pure PyTorch, which is slower.", RuntimeWarning, 5)


def _refusal(
    op: str, device: torch.device, dtype: torch.dtype, sizes: tuple[int, ...], choice: Any
) -> str:
    if not choice.serves:
        return (
            f"sizes {sizes} are too large for the {op} kernel on {device} in {dtype}; "
            'use backend("auto")'
        )
    if choice.is_wide and dtype == torch.float32 and wants_exact_float32():
        return (
            f"at sizes {sizes} the {op} kernel keeps 16 bits of each product, and TF32 is off for "
            'cuDNN; turn that on, or use backend("auto")'
        )
    return ""
