"""The Linear Memory Network recurrence."""

from typing import Any

import torch
from torch import Tensor

from fastcl._checks import check_state, check_tensors
from fastcl._precision import at_least_float32, cast, without_autocast
from fastcl.ops import _extension
from fastcl.ops._autograd import (
    differentiate_operator,
    eager_form,
    first_order_only,
    input_gradient,
    records_graph,
)
from fastcl.ops._backend import with_fallback
from fastcl.ops._direct import try_directly
from fastcl.ops._extension import addresses, contiguous, launch, new_state, strided, wide_workspace
from fastcl.ops._guard import MakeInput, trial_lengths, trial_of
from fastcl.ops._lengths import checked_lengths
from fastcl.ops._library import define, is_eager
from fastcl.ops._lmn_reference import Triple, lmn_deltas, lmn_reference
from fastcl.ops._recurrence import plan_recurrence
from fastcl.ops._weight_gradients import linear_gradients

Weights = tuple[Tensor, Tensor, Tensor, Tensor, Tensor | None, Tensor | None]


def lmn(
    x: Tensor,
    w_xh: Tensor,
    w_mh: Tensor,
    w_hm: Tensor,
    w_mm: Tensor,
    b_h: Tensor | None = None,
    b_m: Tensor | None = None,
    *,
    m0: Tensor | None = None,
    lengths: Tensor | None = None,
) -> Triple:
    """Runs a Linear Memory Network over a batch of sequences.

        h[t] = tanh(w_xh x[t] + w_mh m[t-1] + b_h)
        m[t] = w_hm h[t] + w_mm m[t-1] + b_m

    Args:
        x: Inputs, [B, T, D].
        w_xh, w_mh, w_hm, w_mm: Weights as in `nn.Linear`: [H, D], [H, M], [M, H] and [M, M].
        b_h, b_m: Optional biases, [H] and [M].
        m0: The memory before the first step, [B, M]; zero by default.
        lengths: Optional integers [B], each in 1..T, in any order. Padding may hold anything.

    Returns:
        `memory` [B, T, M] and `hidden` [B, T, H], both zero past a sequence's end, and `last`
        [B, M], each sequence's final memory. They have the dtype of the weights.
    """
    memory, hidden, last = continue_lmn(x, (w_xh, w_mh, w_hm, w_mm, b_h, b_m), m0, lengths)
    return memory, hidden, cast(last, memory.dtype)


def continue_lmn(
    x: Tensor, weights: Weights, m0: Tensor | None, lengths: Tensor | None, name: str = "m0"
) -> Triple:
    """As `lmn`, but `last` keeps at least float32, so that a later call can go on from it exactly.

    Errors call `m0` by this `name`.
    """
    if results := try_directly("lmn", x, lengths, weights, m0):
        return results
    B, H, M = _checked_sizes(x, weights)
    w_xh, dtype = weights[0], weights[0].dtype
    if m0 is not None:
        check_state(name, m0, (B, M), w_xh)
    lengths = checked_lengths(lengths, x)

    plan = plan_recurrence("lmn", x, w_xh, H, M)
    inputs: list[Any] = [cast(value, plan.dtype) for value in (x, *weights)]
    inputs += cast(m0, at_least_float32(dtype)), lengths
    if not plan.is_native:
        with without_autocast(x.device):
            memory, hidden, last = lmn_reference(*inputs)
    elif not is_eager():
        memory, hidden, last = _Recurrence.apply(*inputs, plan.in_bfloat16)
    elif records_graph(inputs):
        memory, hidden, last = _EagerRecurrence.apply(*inputs, plan.in_bfloat16)
    else:
        memory, hidden, last = _forward(*inputs, plan.in_bfloat16)
    return cast(memory, dtype), cast(hidden, dtype), last


def _checked_sizes(x: Tensor, weights: Weights) -> tuple[int, int, int]:
    """B, H and M."""
    w_xh, w_mh, w_hm, w_mm, b_h, b_m = weights
    biases = ("b_h", b_h, "H"), ("b_m", b_m, "M")
    sizes = check_tensors(
        ("w_xh", w_xh, "HD"),
        ("x", x, "BTD"),
        ("w_mm", w_mm, "MM"),
        ("w_mh", w_mh, "HM"),
        ("w_hm", w_hm, "MH"),
        *[bias for bias in biases if bias[1] is not None],
    )
    if 0 in sizes.values():
        for letter, name in (("T", "x"), ("D", "x"), ("H", "w_xh"), ("M", "w_mm")):
            if sizes[letter] == 0:
                raise ValueError(f"{name} must have {letter} >= 1, got {letter} = 0")
    return sizes["B"], sizes["H"], sizes["M"]


@trial_of("lmn")
def _trial(make: MakeInput, B: int = 2, H: int = 9, M: int = 7) -> list[Tensor]:
    weights = [make(*shape) / shape[1] ** 0.5 for shape in ((H, 2), (H, M), (M, H), (M, M))]
    *inputs, m0 = (
        value.requires_grad_() for value in (make(B, 5, 2), *weights, make(H), make(M), make(B, M))
    )
    results = lmn(*inputs, m0=m0, lengths=trial_lengths(B, 5))
    incoming = [make(*result.shape) for result in results]
    return [*results, *torch.autograd.grad(results, [*inputs, m0], incoming)]


class _Recurrence(torch.autograd.Function):
    """The kernels, with the arguments of `lmn_reference`."""

    generate_vmap_rule = True

    @staticmethod
    def forward(
        x: Tensor,
        w_xh: Tensor,
        w_mh: Tensor,
        w_hm: Tensor,
        w_mm: Tensor,
        b_h: Tensor | None,
        b_m: Tensor | None,
        m0: Tensor | None,
        lengths: Tensor | None,
        in_bfloat16: bool,
    ) -> Triple:
        return _forward(x, w_xh, w_mh, w_hm, w_mm, b_h, b_m, m0, lengths, in_bfloat16)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Triple) -> None:
        x, w_xh, w_mh, w_hm, w_mm, _, _, m0, lengths, ctx.in_bfloat16 = inputs
        ctx.save_for_backward(x, w_xh, w_mh, w_hm, w_mm, m0, lengths, output[0], output[1])
        ctx.set_materialize_grads(False)

    @staticmethod
    def backward(ctx: Any, grad_memory: Any, grad_hidden: Any, grad_last: Any) -> Any:
        x, w_xh, w_mh, w_hm, w_mm, m0, lengths, memory, hidden = ctx.saved_tensors
        needs_x, needs_xh, needs_mh, needs_hm, needs_mm, needs_bh, needs_bm, needs_m0 = (
            ctx.needs_input_grad[:8]
        )
        in_bfloat16 = ctx.in_bfloat16
        run = _BackwardInGraph.apply if torch.is_grad_enabled() else _backward
        delta_h, delta_m, grad_m0 = run(
            grad_memory, grad_hidden, grad_last, hidden, lengths, w_mh, w_hm, w_mm, in_bfloat16
        )

        grad_x = grad_xh = grad_mh = grad_hm = grad_mm = grad_bh = grad_bm = None
        if needs_x:
            grad_x = input_gradient(delta_h, w_xh, in_bfloat16)
        if needs_xh or needs_mh or needs_bh:
            grad_xh, grad_mh, grad_bh = linear_gradients(
                delta_h, x, memory, m0, lengths, in_bfloat16
            )
        if needs_hm or needs_mm or needs_bm:
            grad_hm, grad_mm, grad_bm = linear_gradients(
                delta_m, hidden, memory, m0, lengths, in_bfloat16
            )
        grad_bh, grad_bm = grad_bh if needs_bh else None, grad_bm if needs_bm else None
        grad_m0 = grad_m0 if needs_m0 else None
        return grad_x, grad_xh, grad_mh, grad_hm, grad_mm, grad_bh, grad_bm, grad_m0, None, None


def _launch_forward(
    x: Tensor,
    w_xh: Tensor,
    w_mh: Tensor,
    w_hm: Tensor,
    w_mm: Tensor,
    b_h: Tensor | None,
    b_m: Tensor | None,
    m0: Tensor | None,
    lengths: Tensor | None,
    in_bfloat16: bool = False,
) -> Triple:
    (B, T, D), (H, M) = x.shape, w_mh.shape
    memory, hidden, last = _forward_results(x, w_xh, w_mh)
    if not _extension.is_cuda(x.device):
        problem = contiguous(lengths, w_mh, w_hm, w_mm, None, None)
        inputs = contiguous(x, w_xh, b_h, b_m, m0)
    else:
        with without_autocast(x.device):
            problem = _prepare_gpu(hidden, x, (w_xh, w_mh, w_hm, w_mm, b_h, b_m), m0, lengths)
        inputs = contiguous(None, None, None, b_m, m0)
    arrays = addresses(*inputs, hidden, memory, last)
    launch("lmn_forward", x, (B, T, H, M), addresses(*problem), *arrays, D, in_bfloat16)
    return memory, hidden, last


def _prepare_gpu(
    hidden: Tensor, x: Tensor, weights: Weights, m0: Tensor | None, lengths: Tensor | None
) -> list[Tensor | None]:
    """Writes the input's product to `hidden`, and returns the arrays of an `LmnProblem`."""
    w_xh, w_mh, w_hm, w_mm, b_h, b_m = weights
    bias = hidden.new_zeros(()) if b_h is None else b_h
    torch.addmm(bias, x.flatten(0, 1), w_xh.T, out=hidden.flatten(0, 1))
    workspace = wide_workspace("lmn", x, *w_mh.shape)
    if workspace is None:  # Neighbouring threads take neighbouring outputs.
        return contiguous(lengths, w_mh.T, w_hm.T, w_mm.T, None, None)
    if m0 is not None:
        hidden[:, 0] += m0 @ cast(w_mh, m0.dtype).T
    return contiguous(lengths, None, None, None, _folded(w_mh, w_hm, w_mm, b_m), workspace)


def _folded(w_mh: Tensor, w_hm: Tensor, w_mm: Tensor, b_m: Tensor | None) -> Tensor:
    """A whole step as one affine map, for the wide kernel. csrc/cuda/wide/lmn.cu explains it."""
    bias = w_mm.new_zeros(len(w_mm)) if b_m is None else b_m
    with without_autocast(w_mm.device):
        to_memory = torch.cat([w_hm, w_mm, bias[:, None]], 1)
        return torch.cat([w_mh @ to_memory, to_memory])


def _forward_results(x: Tensor, w_xh: Tensor, w_mh: Tensor, *_: Any) -> Triple:
    (B, T, _D), (H, M) = x.shape, w_mh.shape
    return x.new_empty(B, T, M), x.new_empty(B, T, H), new_state(x, B, M)


def _launch_backward(
    grad_memory: Tensor | None,
    grad_hidden: Tensor | None,
    grad_last: Tensor | None,
    hidden: Tensor,
    lengths: Tensor | None,
    w_mh: Tensor,
    w_hm: Tensor,
    w_mm: Tensor,
    in_bfloat16: bool = False,
) -> Triple:
    if not w_mh.dtype == w_hm.dtype == w_mm.dtype == hidden.dtype or w_mh.device != hidden.device:
        raise RuntimeError("the LMN's weights were moved or cast between forward and backward")
    results = _backward_results(grad_memory, grad_hidden, grad_last, hidden, lengths, w_mh)
    if (workspace := wide_workspace("lmn", hidden, *w_mh.shape)) is None:
        problem = contiguous(lengths, w_mh, w_hm, w_mm, None, None)
    else:
        problem = contiguous(lengths, None, None, None, _folded(w_mh, w_hm, w_mm, None), workspace)
    inputs = contiguous(hidden, grad_last)
    launch(
        "lmn_backward",
        hidden,
        (*hidden.shape, w_mh.shape[1]),
        addresses(*problem),
        strided(grad_memory),
        strided(grad_hidden),
        *addresses(*inputs, *results),
        in_bfloat16,
    )
    if workspace is not None:  # The fold leaves out what reaches a memory through the next h.
        delta_h, delta_m, grad_m0 = results
        with without_autocast(hidden.device):
            through_hidden = delta_h @ w_mh
        delta_m[:, :-1] += through_hidden[:, 1:]
        grad_m0 += through_hidden[:, 0]
    return results


def _backward_results(*arguments: Any) -> Triple:
    hidden, w_mh = arguments[3], arguments[5]
    (B, T, H), M = hidden.shape, w_mh.shape[1]
    return hidden.new_empty(B, T, H), hidden.new_empty(B, T, M), new_state(hidden, B, M)


_forward = define(
    "lmn_forward(Tensor x, Tensor w_xh, Tensor w_mh, Tensor w_hm, Tensor w_mm, Tensor? b_h, "
    "Tensor? b_m, Tensor? m0, Tensor? lengths, bool in_bfloat16=False) "
    "-> (Tensor, Tensor, Tensor)",
    with_fallback("lmn", _launch_forward, lmn_reference, _forward_results),
    _forward_results,
    per_sample=(0, 7, 8),
)
_backward = define(
    "lmn_backward(Tensor? grad_memory, Tensor? grad_hidden, Tensor? grad_last, Tensor hidden, "
    "Tensor? lengths, Tensor w_mh, Tensor w_hm, Tensor w_mm, bool in_bfloat16=False) "
    "-> (Tensor, Tensor, Tensor)",
    with_fallback("lmn", _launch_backward, lmn_deltas, _backward_results),
    _backward_results,
    per_sample=(0, 1, 2, 3, 4),
)
differentiate_operator("lmn_forward", _Recurrence)
_EagerRecurrence = eager_form(_Recurrence)
_BackwardInGraph = first_order_only(_backward, "LMN")
