"""Decides how a recurrent layer runs: on its kernel or its reference, and in which precision."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.autograd import forward_ad

from fastcl._precision import HALVES, at_least_float32, autocast_dtype
from fastcl.ops import _crossover, _extension
from fastcl.ops._backend import takes_wide_kernel, use_kernel
from fastcl.ops._choice import current_backend


class Plan(NamedTuple):
    is_native: bool
    dtype: torch.dtype  # of the inputs and weights, as the kernel or the reference takes them
    in_bfloat16: bool = False  # A CPU kernel then rounds the factors of its float32 arrays itself.


def plan_recurrence(op: str, x: Tensor, weight: Tensor, *sizes: int) -> Plan:
    """For the "lmn" with `sizes` H and M, or for the "lstm" with H."""
    device, exact = weight.device, at_least_float32(weight.dtype)
    if forward_ad._current_level >= 0:
        return _for_forward_mode(op, exact)
    wanted = autocast_dtype(weight)
    if _extension.is_cuda(device):
        plan = _gpu_plan(op, device, wanted, sizes)
        may_choose = plan.is_native and current_backend() == "auto"
        if may_choose and _crossover.cudnn_is_faster(op, x, plan.dtype, sizes):
            return Plan(False, exact)
        return plan

    wants_bfloat16 = wanted == torch.bfloat16 and weight.is_cpu
    if wants_bfloat16 and _crossover.amx_is_faster(op, x, sizes) and current_backend() != "native":
        return Plan(False, wanted)
    is_faster = _crossover.kernel_is_faster(op, x, weight, sizes)
    is_native = use_kernel(op, device, exact, *sizes, is_faster=is_faster)
    in_bfloat16 = is_native and wants_bfloat16 and _crossover.bfloat16_is_faster(x, sizes)
    return Plan(is_native, exact, in_bfloat16)


def rounding_of_memory(w_mm: Tensor, H: int) -> torch.dtype:
    """The dtype that an LMN will round `w_mm` to. Under autocast, only a wide one on a GPU does."""
    wanted, device = autocast_dtype(w_mm), w_mm.device
    if wanted == w_mm.dtype or not _extension.is_cuda(device):
        return w_mm.dtype
    is_rounded = _gpu_plan("lmn", device, wanted, (H, len(w_mm))).dtype == wanted
    return wanted if is_rounded else w_mm.dtype


def _gpu_plan(op: str, device: torch.device, wanted: torch.dtype, sizes: tuple[int, ...]) -> Plan:
    """Only the wide kernel takes half precision."""
    is_native = use_kernel(op, device, wanted, *sizes)
    if is_native and wanted in HALVES and takes_wide_kernel(op, device, wanted, sizes):
        return Plan(True, wanted)
    return Plan(is_native, at_least_float32(wanted))


def _for_forward_mode(op: str, dtype: torch.dtype) -> Plan:
    if current_backend() == "native":
        raise RuntimeError(
            f"the native {op.upper()} has no forward-mode derivative; "
            'use backend("auto") or backend("torch")'
        )
    return Plan(False, dtype)
