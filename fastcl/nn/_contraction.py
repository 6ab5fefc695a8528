"""Turns any square matrix into one that lengthens no vector, with a few products on its device."""

import torch
from torch import Tensor, nn

from fastcl._precision import cast, widened, without_autocast
from fastcl.ops._extension import same_bits
from fastcl.ops._library import is_eager

_LARGEST = 1.9  # At 2 the cubic is back at a size of 1, and steep.


def contraction(w: Tensor, rounding: torch.dtype | None = None) -> Tensor:
    """`w` with each singular value s turned into (3s - s³) / 2, a step toward orthogonality.

    That is at most 1 in size for any s up to 2, and a matrix that nears 2 is first scaled down.
    Dividing by the largest s would be simpler, but one growing direction would then make the
    memory forget in all the others. The gain stays at most 1 when the result is rounded to
    `rounding`, which by default is the dtype of `w`.
    """
    dtype, w = w.dtype, widened(w)
    with without_autocast(w.device):
        w = w * (_LARGEST / _norm_bound(w.detach())).clamp(max=1)
        margin = (
            1 - torch.finfo(rounding or dtype).eps / 2
        )  # Rounding must not lift the gain above 1.
        return cast(torch.addmm(w, w, w.T @ w, beta=1.5 * margin, alpha=-0.5 * margin), dtype)


def _norm_bound(w: Tensor) -> Tensor:
    """At least the largest singular value, and at most the 16th root of `len(w)` times that."""
    size = torch.linalg.vector_norm(w).clamp(min=1)  # The power must not overflow.
    w = w / size
    return size * torch.linalg.vector_norm(torch.linalg.matrix_power(w.T @ w, 4)) ** 0.125


class Contraction:
    """`contraction`, which on a CPU is not worked out again for a frozen or resting parameter."""

    def __init__(self) -> None:
        self._latest: tuple[Tensor, Tensor] | None = None

    def __call__(self, w: Tensor, rounding: torch.dtype) -> Tensor:
        is_learning = w.requires_grad and torch.is_grad_enabled()
        is_plain = is_eager() and type(w) is nn.Parameter and w.is_cpu and rounding == w.dtype
        if is_learning or not is_plain:
            return contraction(w, rounding)
        # Values are compared, since nothing else shows every way in which they can change.
        latest = self._latest
        if latest is None or not same_bits(latest[0], w):
            with torch.inference_mode(False):  # A later graph may want to keep the result.
                latest = self._latest = w.detach().clone(), contraction(w.detach())
        return latest[1]
