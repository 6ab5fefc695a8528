"""The shapes at which a CPU kernel would lose to its twin, as `bench/crossover.py` measures them.

A kernel first copies its weights into its own layout, which few steps cannot repay. It then gives
each thread whole batch rows, so with few rows and weights that outgrow the cache, every thread
reads all weights where torch would share them out.
"""

from torch import Tensor

from fastcl.ops._library import is_eager

_CACHE_BYTES = 2**21
_FEW_ROWS = 8


def lmn_pays(x: Tensor, H: int, M: int, is_training: bool) -> bool:
    if not is_eager():  # A compiled twin would unroll its loop.
        return True
    (B, T, _), weights = x.shape, M * (2 * H + M)
    is_short = min(16, weights / 2**15) > T
    if is_training:
        return not is_short
    return not (is_short and B * T < 128) and not _starves(x, weights)


def lstm_pays(x: Tensor, H: int) -> bool:
    """Its twin copies the weights too, so only long sequences can lose."""
    return not is_eager() or x.shape[1] < 32 or not _starves(x, 4 * H * H)


def _starves(x: Tensor, weights: int) -> bool:
    return len(x) < _FEW_ROWS and weights * x.element_size() > _CACHE_BYTES
