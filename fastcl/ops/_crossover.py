"""Which way of running a recurrent layer is the fastest.

`bench/crossover.py` shows it for a CPU, and `bench/gpu_crossover.py` for a GPU.
"""

import torch
from torch import Tensor

from fastcl.ops import _extension
from fastcl.ops._library import is_eager

_WIDE = 192  # units, from which the products take most of a layer's time
_FEWEST_STEPS = 16  # over all rows. Fewer cannot repay the rounding of the weights to bfloat16.
_AMX_ROWS = 16  # of one of its tiles
_MOST_LOTS = 8  # of rows. At so many, the wide LSTM is level with cuDNN on an H200.

_VECTOR_BITS = {"avx2": 256, "avx512": 512, "avx512bf16": 512}
_HAS_AMX = torch.cpu._is_amx_tile_supported()


def _is_held_back() -> bool:
    """Whether FASTCL_CPU holds the kernels to narrower vectors than torch uses."""
    theirs = torch.backends.cpu.get_cpu_capability().lower()
    return _VECTOR_BITS.get(_extension.instruction_set(), 128) < _VECTOR_BITS.get(theirs, 128)


is_held_back = _is_held_back()


def kernel_is_faster(op: str, x: Tensor, weight: Tensor, sizes: tuple[int, ...]) -> bool:
    """Than the reference in the same precision."""
    width = max(sizes)
    if width < _WIDE or not is_eager():  # A compiled reference would be unrolled.
        return True
    # Over a step or two, writing out a wide LMN's weight gradients is all the work.
    is_short = x.shape[1] <= min(2, width // (2 * _WIDE))
    is_training = weight.requires_grad and torch.is_grad_enabled()
    return not (is_held_back or (op == "lmn" and is_short and is_training))


def cudnn_is_faster(op: str, x: Tensor, dtype: torch.dtype, sizes: tuple[int, ...]) -> bool:
    """The wide kernel takes a batch in lots, one after another, and cuDNN takes it at once."""
    if op != "lstm" or not is_eager():  # That LSTM would break the graph.
        return False
    choice = _extension.cuda_choice(op, x.device, dtype, *sizes)
    return bool(choice.is_wide and len(x) > _MOST_LOTS * choice.rows_at_once)


def bfloat16_is_faster(x: Tensor, sizes: tuple[int, ...]) -> bool:
    """Than float32, in the kernel. Processors with AMX have the instruction, but a slow one."""
    if _HAS_AMX or _extension.instruction_set() != "avx512bf16":
        return False
    return max(sizes) >= _WIDE and x.shape[0] * x.shape[1] >= _FEWEST_STEPS


def amx_is_faster(op: str, x: Tensor, sizes: tuple[int, ...]) -> bool:
    """Whether to take torch's fused LSTM in bfloat16, which multiplies on AMX. The LMN has none."""
    if not _HAS_AMX or op != "lstm" or not is_eager():  # That LSTM would break the graph.
        return False
    return sizes[0] >= _WIDE and x.shape[0] >= _AMX_ROWS
