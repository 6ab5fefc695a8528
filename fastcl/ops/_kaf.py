"""The kernel activation function, which keeps only its input for the backward pass."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import softplus

from fastcl._precision import without_autocast
from fastcl.ops._backend import use_cpu_kernel
from fastcl.ops._extension import addresses, launch
from fastcl.ops._library import are_plain, is_eager


class Basis(NamedTuple):
    """Copies of a kernel, on evenly spaced points from -boundary to boundary."""

    kernel: str
    points: int
    boundary: float

    def grid(self, dtype: torch.dtype, device: torch.device | str) -> Tensor:
        return torch.linspace(
            -self.boundary, self.boundary, self.points, dtype=dtype, device=device
        )

    def values(self, x: Tensor) -> Tensor:
        """[..., points]."""
        offsets = x[..., None] - self.grid(x.dtype, x.device)
        if self.kernel == "softplus":
            return softplus(offsets, threshold=40)
        return (offsets.square() * -self._bandwidth()).exp()

    def slopes(self, x: Tensor, values: Tensor) -> Tensor:
        offsets = x[..., None] - self.grid(x.dtype, x.device)
        if self.kernel == "softplus":
            return offsets.sigmoid()
        return offsets * (-2 * self._bandwidth()) * values

    def _bandwidth(self) -> float:
        return 1 / (8 * (2 * self.boundary / (self.points - 1)) ** 2)


def kaf(x: Tensor, alpha: Tensor, basis: Basis, dim: int) -> Tensor:
    """Mixes the basis by `alpha` [units, points], for the units in dimension `dim` of `x`."""
    dtype = torch.promote_types(x.dtype, alpha.dtype)
    x, alpha = x.movedim(dim, -1).to(dtype), alpha.to(dtype).expand(x.shape[dim], basis.points)
    if is_eager() and are_plain((x, alpha)):
        is_native = x.numel() > 0 and alpha.is_cpu and use_cpu_kernel("kaf", x)
        return _Recomputing.apply(x, alpha, basis, dim % x.ndim, is_native).movedim(-1, dim)
    # A compiler fuses the formula itself, and torch.func can transform it.
    return kaf_reference(x, alpha, basis).movedim(-1, dim)


def kaf_reference(x: Tensor, alpha: Tensor, basis: Basis) -> Tensor:
    """With the units last."""
    return (basis.values(x) * alpha).sum(-1)


class _Recomputing(torch.autograd.Function):
    """The units are last. `dim` is where the caller had them, and so where they lie in memory."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, alpha: Tensor, basis: Basis, dim: int, native: bool) -> Tensor:
        ctx.save_for_backward(x, alpha)
        ctx.save_for_forward(x, alpha)
        ctx.basis, ctx.dim, ctx.native = basis, dim, native
        return _launch(x, alpha, basis, dim, None)[0] if native else kaf_reference(x, alpha, basis)

    @staticmethod
    def backward(ctx: Any, incoming: Tensor) -> Any:
        (x, alpha), basis = ctx.saved_tensors, ctx.basis
        # The formula also serves a second derivative, and batched gradients.
        if ctx.native and not torch.is_grad_enabled() and is_eager() and are_plain((incoming,)):
            return *_launch(x, alpha, basis, ctx.dim, incoming), None, None, None
        with without_autocast(x.device):
            values = basis.values(x)
            grad_x = incoming * (basis.slopes(x, values) * alpha).sum(-1)
            return grad_x, (incoming[..., None] * values).sum_to_size(alpha.shape), None, None, None

    @staticmethod
    def jvp(ctx: Any, change_x: Tensor, change_alpha: Tensor, *_: Any) -> Tensor:
        x, alpha = ctx.saved_tensors
        values = ctx.basis.values(x)
        by_x = change_x * (ctx.basis.slopes(x, values) * alpha).sum(-1)
        return by_x + (values * change_alpha).sum(-1)


def _launch(
    x: Tensor, alpha: Tensor, basis: Basis, dim: int, incoming: Tensor | None
) -> tuple[Tensor, Tensor | None]:
    """The output, or with `incoming`, the gradients of `x` and `alpha`."""
    if (alpha.dtype, alpha.shape) != (x.dtype, (x.shape[-1], basis.points)) or not alpha.is_cpu:
        raise RuntimeError("KAF's alpha was moved or cast between forward and backward")
    dim = x.ndim - 1 if x.is_contiguous() else dim  # as in the channels-last layout
    x, alpha = x.movedim(-1, dim).contiguous(), alpha.contiguous()
    incoming = None if incoming is None else incoming.movedim(-1, dim).contiguous()
    result, grad_alpha = torch.empty_like(x), None if incoming is None else torch.empty_like(alpha)
    sizes = math.prod(x.shape[:dim]), x.shape[dim], math.prod(x.shape[dim + 1 :]), basis.points
    arrays = addresses(x, alpha, incoming, result, grad_alpha)
    launch("kaf", x, sizes, basis.boundary, basis.kernel == "gaussian", *arrays)
    return result.movedim(dim, -1).detach(), grad_alpha
