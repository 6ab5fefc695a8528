"""The pull of weights toward their anchors: a quadratic penalty and its gradient, in one pass."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastcl.ops._backend import use_cpu_kernel
from fastcl.ops._extension import addresses, launch
from fastcl.ops._library import are_plain, is_eager


class Term(NamedTuple):
    """Tensors of one shape. `result` may be any of the others."""

    x: Tensor
    anchor: Tensor
    weight: Tensor
    base: Tensor | None = None
    result: Tensor | None = None


@torch.no_grad()
def pull(terms: Sequence[Term], start: Tensor, scale: float = 1.0) -> Tensor:
    """Returns `start` plus the sum of `weight * (x - anchor)^2`, with no gradient.

    Each `result` becomes `base + scale * weight * (x - anchor)`, where a missing base is 0.
    """
    native, others = _split(terms)
    start = _by_kernel(native, start, scale) if native else start
    for x, anchor, weight, base, result in others:
        distance = x - anchor
        force = weight * distance
        start = start + distance.mul_(force).sum().to(start.device)
        if result is not None:
            result.copy_(force.mul_(scale) if base is None else base.add(force, alpha=scale))
    return start


def penalty(terms: Sequence[Term], scale: float, start: Tensor) -> Tensor:
    """`start` plus `scale` times the sum that `pull` takes, with a gradient for each `x`."""
    if not torch.is_grad_enabled():
        return start + scale * pull(terms, torch.zeros_like(start))
    native, others = _split(terms)
    if native:
        start = start + _Penalty.apply(scale, *(tensor for term in native for tensor in term[:3]))
    for x, anchor, weight, *_ in others:
        start = start + scale * (weight * (x - anchor).square()).sum().to(start.device)
    return start


def _by_kernel(terms: Sequence[Term], start: Tensor, scale: float) -> Tensor:
    arrays, sizes = [addresses(*term) for term in terms], [term.x.numel() for term in terms]
    return start + launch("pull", terms[0].x, arrays, sizes, scale)


def _split(terms: Sequence[Term]) -> tuple[list[Term], list[Term]]:
    """Those that one call of the kernel can take, and the others."""
    if not (terms and is_eager() and use_cpu_kernel("pull", terms[0].weight)):
        return [], list(terms)
    native: list[Term] = []
    others: list[Term] = []
    dtype = terms[0].weight.dtype
    for term in terms:
        x, layout = term.x, (term.x.shape, term.x.stride())
        is_dense = x.is_contiguous() or x.is_contiguous(memory_format=torch.channels_last)
        fits = (
            is_dense
            and are_plain(term)
            and all(
                own is None
                or (own.dtype is dtype and own.is_cpu and (own.shape, own.stride()) == layout)
                for own in term
            )
        )
        (native if fits else others).append(term)
    return native, others


def _terms_of(tensors: Sequence[Tensor]) -> list[Term]:
    return [Term(*tensors[first : first + 3]) for first in range(0, len(tensors), 3)]


def _with_gradients(terms: list[Term], scale: float) -> tuple[Tensor, list[Tensor]]:
    grads = [torch.empty_like(term.x) for term in terms]
    terms = [Term(*term[:3], None, grad) for term, grad in zip(terms, grads, strict=True)]
    return _by_kernel(terms, grads[0].new_zeros(()), 2 * scale).mul_(scale), grads


class _Penalty(torch.autograd.Function):
    """The pass that finds the value also writes the gradient, for the first backward pass."""

    @staticmethod
    def forward(ctx: Any, scale: float, *tensors: Tensor) -> Tensor:
        ctx.save_for_backward(*tensors)
        ctx.save_for_forward(*tensors)
        ctx.scale = scale
        value, ctx.grads = _with_gradients(_terms_of(tensors), scale)
        return value

    @staticmethod
    def backward(ctx: Any, incoming: Tensor) -> Any:
        terms, grads, ctx.grads = _terms_of(ctx.saved_tensors), ctx.grads, None
        if torch.is_grad_enabled() or not (is_eager() and are_plain((incoming,))):
            factor = 2 * ctx.scale * incoming
            grads = [factor * weight * (x - anchor) for x, anchor, weight, *_ in terms]
        else:
            grads = grads or _with_gradients(terms, ctx.scale)[1]
            if incoming != 1:
                torch._foreach_mul_(grads, incoming)
        return None, *(own for grad in grads for own in (grad, None, None))

    @staticmethod
    def jvp(ctx: Any, _: None, *changes: Tensor) -> Any:
        pairs = zip(_terms_of(ctx.saved_tensors), changes[::3], strict=True)
        products = ((own.weight * (own.x - own.anchor) * change).sum() for own, change in pairs)
        return 2 * ctx.scale * sum(products)
