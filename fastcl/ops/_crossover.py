"""The shapes at which a CPU kernel would lose to its reference.

As `bench/crossover.py` shows, a kernel first copies its weights into its own layout, which
few steps cannot repay. It then gives each thread whole batch rows, so with few rows and weights
that outgrow the cache, every thread reads all weights where torch would share them out. And where
products dominate, it cannot keep up if FASTCL_CPU holds it to narrower vectors than torch uses.
"""

import math

import torch
from torch import Tensor

from fastcl.ops import _extension
from fastcl.ops._library import is_eager

_CACHE_BYTES = 2**21
_FEW_ROWS = 8


def _most_weights() -> float:
    widths = {"avx2": 1, "avx512": 2}
    ours = _extension.module.cpu.instruction_set() if _extension.module else ""
    theirs = torch.backends.cpu.get_cpu_capability().lower()
    return 2**17 if widths.get(ours, 0) < widths.get(theirs, 0) else math.inf


_MOST_WEIGHTS = _most_weights()


def lmn_is_faster(x: Tensor, H: int, M: int, is_training: bool) -> bool:
    if _extension.is_cuda(x.device) or not is_eager():  # A compiled reference would be unrolled.
        return True
    (B, T, _), weights = x.shape, M * (2 * H + M)
    if weights > _MOST_WEIGHTS:
        return False
    is_short = min(16, weights / 2**15) > T
    if is_training:
        return not is_short
    return not (is_short and B * T < 128) and not _starves(x, weights)


def lstm_is_faster(x: Tensor, H: int) -> bool:
    if _extension.is_cuda(x.device) or not is_eager():  # Its reference would break the graph.
        return True
    weights = 4 * H * H
    # That reference copies the weights too, so only long sequences can starve.
    return weights <= _MOST_WEIGHTS and (x.shape[1] < 32 or not _starves(x, weights))


def _starves(x: Tensor, weights: int) -> bool:
    return len(x) < _FEW_ROWS and weights * max(x.element_size(), 4) > _CACHE_BYTES
