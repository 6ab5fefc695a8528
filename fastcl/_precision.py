"""Half precisions, autocast and TF32."""

import contextlib
from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import Any, TypeVar

import torch
from torch import Tensor

HALVES = (torch.float16, torch.bfloat16)
FLOATS = (torch.float32, torch.float64, *HALVES)

_MaybeTensor = TypeVar("_MaybeTensor", Tensor, Tensor | None)


def widened(tensor: _MaybeTensor) -> _MaybeTensor:
    return tensor.float() if tensor is not None and tensor.dtype in HALVES else tensor


def as_real(tensor: Tensor) -> Tensor:
    """A view in which each complex number is two real ones, in a last dimension."""
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def at_least_float32(dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if dtype in HALVES else dtype


def cast(tensor: _MaybeTensor, dtype: torch.dtype) -> _MaybeTensor:
    return tensor if tensor is None or tensor.dtype == dtype else tensor.to(dtype)


def wants_exact_float32() -> bool:
    """Whether the user has turned TF32 off for cuDNN's recurrent layers."""
    cudnn: Any = torch.backends.cudnn
    # Torch 2.9 gave each kind of layer its own switch, and the old one raises if those differ.
    precision = getattr(getattr(cudnn, "rnn", None), "fp32_precision", None)
    return not cudnn.allow_tf32 if precision is None else precision != "tf32"


def may_mix(first: Tensor, second: Tensor) -> bool:
    """Under autocast, earlier layers hand half-precision inputs to float32 weights."""
    return torch.float64 not in (first.dtype, second.dtype) and _is_autocasting(first.device.type)


def autocast_dtype(weight: Tensor) -> torch.dtype:
    """That in which torch would multiply by `weight`."""
    dtype = weight.dtype
    device_type = "cpu" if weight.is_cpu else weight.device.type  # The latter is slow to ask for.
    if dtype != torch.float64 and _is_autocasting(device_type):
        return torch.get_autocast_dtype(device_type)
    return dtype


def autocast_in_force(device_type: str) -> torch.dtype | None:
    return torch.get_autocast_dtype(device_type) if _is_autocasting(device_type) else None


def without_autocast(device: torch.device) -> AbstractContextManager[Any]:
    if _is_autocasting(device.type):
        return torch.autocast(device.type, enabled=False)
    return contextlib.nullcontext()


@contextlib.contextmanager
def without_tf32() -> Iterator[None]:
    """For products and convolutions. By default, cuDNN rounds those of float32 to ten bits."""
    backends: Any = torch.backends
    switches = backends.cuda.matmul, backends.cudnn.conv
    before = [switch.fp32_precision for switch in switches]
    for switch in switches:
        switch.fp32_precision = "ieee"
    try:
        yield
    finally:
        for switch, precision in zip(switches, before, strict=True):
            switch.fp32_precision = precision


def _is_autocasting(device_type: str) -> bool:
    return device_type != "meta" and torch.is_autocast_enabled(device_type)
