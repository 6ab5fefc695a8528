"""Half precisions and autocast, which the ops compute in float32."""

import contextlib
from contextlib import AbstractContextManager
from typing import Any, TypeVar

import torch
from torch import Tensor

HALVES = (torch.float16, torch.bfloat16)
FLOATS = (torch.float32, torch.float64, *HALVES)

_MaybeTensor = TypeVar("_MaybeTensor", Tensor, Tensor | None)


def widened(tensor: _MaybeTensor) -> _MaybeTensor:
    return tensor.float() if tensor is not None and tensor.dtype in HALVES else tensor


def narrowed(result: Tensor, dtype: torch.dtype) -> Tensor:
    return result if result.dtype == dtype else result.to(dtype)


def may_mix(first: Tensor, second: Tensor) -> bool:
    """Under autocast, earlier layers hand half-precision inputs to float32 weights."""
    return torch.float64 not in (first.dtype, second.dtype) and _is_autocasting(first.device.type)


def without_autocast(device: torch.device) -> AbstractContextManager[Any]:
    if _is_autocasting(device.type):
        return torch.autocast(device.type, enabled=False)
    return contextlib.nullcontext()


def _is_autocasting(device_type: str) -> bool:
    return device_type != "meta" and torch.is_autocast_enabled(device_type)
