"""The pull of weights toward their anchors: a quadratic penalty and its gradient, in one pass."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastcl._foreach import copies, for_pairs
from fastcl._precision import HALVES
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


_Run = Callable[[Sequence[Term], float], float | Tensor]
_LOT = 2**25  # values that the reference takes at once, about, which bounds its scratch


@torch.no_grad()
def pull(terms: Sequence[Term], start: Tensor, scale: float = 1.0) -> Tensor:
    """Returns `start` plus the sum of `weight * (x - anchor)^2`, with no gradient.

    Each `result` becomes `base + scale * weight * (x - anchor)`, where a missing base is 0. If a
    weight is negative, the sum tells only whether all is finite.
    """
    for run, lot in _lots(terms):
        start = start + _placed(run(lot, scale), start)
    return start


def penalty(terms: Sequence[Term], scale: float, start: Tensor) -> Tensor:
    """`start` plus `scale` times the sum that `pull` takes, with a gradient for each `x`."""
    if not torch.is_grad_enabled():
        return start + scale * pull(terms, torch.zeros_like(start))
    for run, lot in _lots(terms):
        tensors = [tensor for term in lot for tensor in term[:3]]
        if is_eager() and are_plain(tensors):
            value = _Penalty.apply(run, scale, *tensors)
        else:
            value = scale * sum((own.weight * (own.x - own.anchor).square()).sum() for own in lot)
        start = start + _placed(value, start)
    return start


def _placed(value: Any, start: Tensor) -> Any:
    return value.to(start.device) if isinstance(value, Tensor) else value


def _by_kernel(terms: Sequence[Term], scale: float) -> float:
    arrays, sizes = [addresses(*term) for term in terms], [term.x.numel() for term in terms]
    return launch("pull", terms[0].x, arrays, sizes, scale)


def _by_foreach(terms: Sequence[Term], scale: float) -> Tensor:
    """The reference. On a GPU it takes a few launches, however many terms there are."""
    xs, anchors, weights, _, _ = zip(*terms, strict=True)
    distances = copies(xs)
    torch._foreach_sub_(distances, _widened(anchors))
    forces = torch._foreach_mul(distances, weights)
    torch._foreach_mul_(distances, forces)
    # There is no `foreach` sum. On a CPU, which has no launches to save, a norm rounds much worse.
    sums = [own.sum() for own in distances] if xs[0].is_cpu else torch._foreach_norm(distances, 1)
    total = torch.stack(sums).sum()
    pairs = list(zip(forces, terms, strict=True))
    if results := [(term.result, force) for force, term in pairs if term.result is not None]:
        torch._foreach_mul_(forces, scale)
        if based := [(force, term.base) for force, term in pairs if term.base is not None]:
            targets, bases = zip(*based, strict=True)
            torch._foreach_add_(targets, _widened(bases))
        for_pairs(torch._foreach_copy_, results)
    return total


def _widened(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Arithmetic on two dtypes would take a launch for each tensor."""
    return copies(tensors) if any(own.dtype in HALVES for own in tensors) else list(tensors)


def _lots(terms: Sequence[Term]) -> Iterator[tuple[_Run, list[Term]]]:
    """Those that one call can take together, each with that call."""
    may_be_native = bool(terms) and is_eager() and use_cpu_kernel("pull", terms[0].weight)
    native: list[Term] = []
    others: dict[Any, list[Term]] = {}
    size = 0
    for term in terms:
        if may_be_native and _suits_kernel(term, terms[0].weight.dtype):
            native.append(term)
        else:
            size += term.x.numel()
            others.setdefault((term.x.device, term.weight.dtype, size // _LOT), []).append(term)
    if native:
        yield _by_kernel, native
    for lot in others.values():
        yield _by_foreach, lot


def _suits_kernel(term: Term, dtype: torch.dtype) -> bool:
    x, layout = term.x, (term.x.shape, term.x.stride())
    is_dense = x.is_contiguous() or x.is_contiguous(memory_format=torch.channels_last)
    return (
        is_dense
        and are_plain(term)
        and all(
            own is None
            or (own.dtype is dtype and own.is_cpu and (own.shape, own.stride()) == layout)
            for own in term
        )
    )


def _terms_of(tensors: Sequence[Tensor]) -> list[Term]:
    return [Term(*tensors[first : first + 3]) for first in range(0, len(tensors), 3)]


def _with_gradients(run: _Run, terms: list[Term], scale: float) -> tuple[Tensor, list[Tensor]]:
    grads = [torch.empty_like(term.x, dtype=term.weight.dtype) for term in terms]
    terms = [Term(*term[:3], None, grad) for term, grad in zip(terms, grads, strict=True)]
    return grads[0].new_zeros(()).add_(run(terms, 2 * scale)).mul_(scale), grads


class _Penalty(torch.autograd.Function):
    """The pass that finds the value also writes the gradient, for the first backward pass."""

    @staticmethod
    def forward(ctx: Any, run: _Run, scale: float, *tensors: Tensor) -> Tensor:
        ctx.save_for_backward(*tensors)
        ctx.save_for_forward(*tensors)
        ctx.run, ctx.scale = run, scale
        value, ctx.grads = _with_gradients(run, _terms_of(tensors), scale)
        return value

    @staticmethod
    def backward(ctx: Any, incoming: Tensor) -> Any:
        terms, grads, ctx.grads = _terms_of(ctx.saved_tensors), ctx.grads, None
        if torch.is_grad_enabled() or not (is_eager() and are_plain((incoming,))):
            factor = 2 * ctx.scale * incoming
            grads = [factor * weight * (x - anchor) for x, anchor, weight, *_ in terms]
        else:
            grads = grads or _with_gradients(ctx.run, terms, ctx.scale)[1]
            if not incoming.is_cpu or incoming != 1:  # On a GPU, asking would mean a wait.
                torch._foreach_mul_(grads, incoming)
            if any(term.x.dtype in HALVES for term in terms):
                grads = copies(grads, [term.x.dtype for term in terms])
        return None, None, *(own for grad in grads for own in (grad, None, None))

    @staticmethod
    def jvp(ctx: Any, _run: None, _scale: None, *changes: Tensor) -> Any:
        pairs = zip(_terms_of(ctx.saved_tensors), changes[::3], strict=True)
        products = ((own.weight * (own.x - own.anchor) * change).sum() for own, change in pairs)
        return 2 * ctx.scale * sum(products)
