"""The short way to the CPU kernels, for inference on plain, contiguous tensors.

The general way of an op serves autograd, tracers, GPUs and every dtype, and names what is wrong
with an argument. That takes longer than a kernel needs for a whole short sequence. So a call that
needs none of it goes to csrc/direct.h, which checks the tensors and runs the same kernel.
"""

from typing import Any

import torch
from torch.autograd import forward_ad

from fastcl._devices import CPU
from fastcl.ops import _crossover, _extension
from fastcl.ops._choice import current_backend
from fastcl.ops._library import is_eager

_ops = None if _extension.module is None else _extension.module.cpu.Direct(torch)


def try_directly(op: str, *arguments: Any, is_detached: bool = False) -> Any:
    """The results of "lmn", "lstm" or "score", or None if the call must take the general way."""
    is_open = (
        is_eager()
        and forward_ad._current_level < 0
        and not torch.is_autocast_enabled("cpu")
        and current_backend() != "torch"
        and _extension.module is not None
        and not _extension.bad_setting
        and not _extension.is_cuda(CPU)  # The tests' emulator poses as one.
        and not _crossover.is_held_back
    )
    if not is_open:
        return None
    is_recording = not is_detached and torch.is_grad_enabled()
    results = getattr(_ops, op)(torch.get_num_threads(), is_recording, *arguments)
    _extension.launch_count += results is not None
    return results
