"""The Linear Memory Network recurrence."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear

from fastcl._checks import check_tensors
from fastcl._precision import cast, without_autocast
from fastcl.ops import _extension
from fastcl.ops._autograd import differentiate_operator, eager_form, first_order_only
from fastcl.ops._backend import choose_recurrence
from fastcl.ops._crossover import lmn_is_faster
from fastcl.ops._extension import addresses, contiguous, launch, strided, wide_workspace
from fastcl.ops._guard import MakeInput, trial_of
from fastcl.ops._lengths import checked_lengths, clean_padding, last_step
from fastcl.ops._library import define, is_eager
from fastcl.ops._weight_gradients import linear_gradients

Triple = tuple[Tensor, Tensor, Tensor]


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
    optional = (("b_h", b_h, "H"), ("b_m", b_m, "M"), ("m0", m0, "BM"))
    sizes = check_tensors(
        ("w_xh", w_xh, "HD"),
        ("x", x, "BTD"),
        ("w_mm", w_mm, "MM"),
        ("w_mh", w_mh, "HM"),
        ("w_hm", w_hm, "MH"),
        *[argument for argument in optional if argument[1] is not None],
    )
    for letter, name in (("T", "x"), ("D", "x"), ("H", "w_xh"), ("M", "w_mm")):
        if sizes[letter] == 0:
            raise ValueError(f"{name} must have {letter} >= 1, got {letter} = 0")
    lengths = checked_lengths(lengths, x)

    H, M = sizes["H"], sizes["M"]
    is_training = torch.is_grad_enabled() and (w_mm.requires_grad or x.requires_grad)
    is_faster = lmn_is_faster(x, H, M, is_training)
    is_native, working = choose_recurrence("lmn", w_xh, H, M, is_faster=is_faster)
    inputs: list[Any] = [cast(own, working) for own in (x, w_xh, w_mh, w_hm, w_mm, b_h, b_m, m0)]
    kernel = _EagerRecurrence.apply if is_eager() else _Recurrence.apply
    recurrence: Any = kernel if is_native else lmn_reference
    with without_autocast(x.device):
        memory, hidden, last = recurrence(*inputs, lengths)
    dtype = w_xh.dtype
    return cast(memory, dtype), cast(hidden, dtype), cast(last, dtype)


def lmn_reference(
    x: Tensor,
    w_xh: Tensor,
    w_mh: Tensor,
    w_hm: Tensor,
    w_mm: Tensor,
    b_h: Tensor | None,
    b_m: Tensor | None,
    m0: Tensor | None,
    lengths: Tensor | None,
) -> Triple:
    """The recurrence in plain PyTorch."""
    real = None
    if lengths is not None:
        x, real = clean_padding(x, lengths)
    m = x.new_zeros(x.shape[0], w_mm.shape[0]) if m0 is None else m0
    from_memory, from_hidden = w_mh.T, w_hm.T

    memories, hiddens = [], []
    for t, projected in enumerate(linear(x.transpose(0, 1), w_xh, b_h).unbind()):
        h = torch.addmm(projected, m, from_memory).tanh()
        m = torch.addmm(linear(m, w_mm, b_m), h, from_hidden)
        if real is not None:
            # Left running, a finished row could overflow, and 0 * inf would spoil the gradients.
            m = torch.where(real[:, t], m, 0)
        memories.append(m)
        hiddens.append(h)

    memory, hidden = torch.stack(memories, 1), torch.stack(hiddens, 1)
    if real is None:
        return memory, hidden, m
    return memory, torch.where(real, hidden, 0), last_step(memory, lengths)


@trial_of("lmn")
def _trial(make: MakeInput, H: int = 9, M: int = 7) -> list[Tensor]:
    weights = [make(*shape) / shape[1] ** 0.5 for shape in ((H, 2), (H, M), (M, H), (M, M))]
    *inputs, m0 = (
        own.requires_grad_() for own in (make(2, 5, 2), *weights, make(H), make(M), make(2, M))
    )
    results = lmn(*inputs, m0=m0, lengths=torch.tensor([5, 2], device="cpu"))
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
    ) -> Triple:
        return _forward(x, w_xh, w_mh, w_hm, w_mm, b_h, b_m, m0, lengths)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Triple) -> None:
        x, w_xh, w_mh, w_hm, w_mm, _, _, m0, lengths = inputs
        ctx.save_for_backward(x, w_xh, w_mh, w_hm, w_mm, m0, lengths, output[0], output[1])
        ctx.set_materialize_grads(False)

    @staticmethod
    def backward(ctx: Any, grad_memory: Any, grad_hidden: Any, grad_last: Any) -> Any:
        x, w_xh, w_mh, w_hm, w_mm, m0, lengths, memory, hidden = ctx.saved_tensors
        needs_x, needs_xh, needs_mh, needs_hm, needs_mm, needs_bh, needs_bm, needs_m0, _ = (
            ctx.needs_input_grad
        )
        run = _BackwardInGraph.apply if torch.is_grad_enabled() else _backward
        delta_h, delta_m, grad_m0 = run(
            grad_memory, grad_hidden, grad_last, hidden, lengths, w_mh, w_hm, w_mm
        )

        grad_x = grad_xh = grad_mh = grad_hm = grad_mm = grad_bh = grad_bm = None
        if needs_x:
            with without_autocast(x.device):
                grad_x = delta_h @ w_xh
        if needs_xh or needs_mh or needs_bh:
            grad_xh, grad_mh, grad_bh = linear_gradients(delta_h, x, memory, m0, lengths)
        if needs_hm or needs_mm or needs_bm:
            grad_hm, grad_mm, grad_bm = linear_gradients(delta_m, hidden, memory, m0, lengths)
        grad_bh, grad_bm = grad_bh if needs_bh else None, grad_bm if needs_bm else None
        grad_m0 = grad_m0 if needs_m0 else None
        return grad_x, grad_xh, grad_mh, grad_hm, grad_mm, grad_bh, grad_bm, grad_m0, None


def _forward_body(
    x: Tensor,
    w_xh: Tensor,
    w_mh: Tensor,
    w_hm: Tensor,
    w_mm: Tensor,
    b_h: Tensor | None,
    b_m: Tensor | None,
    m0: Tensor | None,
    lengths: Tensor | None,
) -> Triple:
    (B, T, D), (H, M) = x.shape, w_mh.shape
    memory, hidden, last = _forward_results(x, w_xh, w_mh)
    workspace, recurrent = wide_workspace("lmn", x, H, M), (w_mh, w_hm, w_mm, None)
    arrays: tuple[Tensor | None, ...] = x, w_xh, b_h, b_m, m0
    if _extension.is_cuda(x.device):
        bias = hidden.new_zeros(()) if b_h is None else b_h
        torch.addmm(bias, x.reshape(-1, D), w_xh.T, out=hidden.view(-1, H))
        arrays = None, None, None, b_m, m0
        recurrent = w_mh.T, w_hm.T, w_mm.T, None  # Neighbouring threads take neighbouring outputs.
    if workspace is None:
        problem = contiguous(lengths, *recurrent, None)
    else:
        problem = contiguous(lengths, None, None, None, _folded(w_mh, w_hm, w_mm, b_m), workspace)
        if m0 is not None:
            hidden[:, 0].addmm_(m0, w_mh.T)
    inputs = contiguous(*arrays)
    results = hidden, memory, last
    launch("lmn_forward", x, (B, T, H, M), addresses(*problem), *addresses(*inputs, *results), D)
    return memory, hidden, last


def _folded(w_mh: Tensor, w_hm: Tensor, w_mm: Tensor, b_m: Tensor | None) -> Tensor:
    """A whole step as one affine map, for the wide kernel. csrc/cuda/wide/lmn.cu explains it."""
    bias = w_mm.new_zeros(len(w_mm)) if b_m is None else b_m
    with without_autocast(w_mm.device):
        to_memory = torch.cat([w_hm, w_mm, bias[:, None]], 1)
        return torch.cat([w_mh @ to_memory, to_memory])


def _forward_results(x: Tensor, w_xh: Tensor, w_mh: Tensor, *_: Any) -> Triple:
    (B, T, _D), (H, M) = x.shape, w_mh.shape
    return x.new_empty((B, T, M)), x.new_empty((B, T, H)), x.new_empty((B, M))


def _backward_body(
    grad_memory: Tensor | None,
    grad_hidden: Tensor | None,
    grad_last: Tensor | None,
    hidden: Tensor,
    lengths: Tensor | None,
    w_mh: Tensor,
    w_hm: Tensor,
    w_mm: Tensor,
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
    return hidden.new_empty((B, T, H)), hidden.new_empty((B, T, M)), hidden.new_empty((B, M))


_forward = define(
    "lmn_forward(Tensor x, Tensor w_xh, Tensor w_mh, Tensor w_hm, Tensor w_mm, Tensor? b_h, "
    "Tensor? b_m, Tensor? m0, Tensor? lengths) -> (Tensor, Tensor, Tensor)",
    _forward_body,
    _forward_results,
    per_sample=(0, 7, 8),
)
_backward = define(
    "lmn_backward(Tensor? grad_memory, Tensor? grad_hidden, Tensor? grad_last, Tensor hidden, "
    "Tensor? lengths, Tensor w_mh, Tensor w_hm, Tensor w_mm) -> (Tensor, Tensor, Tensor)",
    _backward_body,
    _backward_results,
    per_sample=(0, 1, 2, 3, 4),
)
differentiate_operator("lmn_forward", _Recurrence)
_EagerRecurrence = eager_form(_Recurrence)
_BackwardInGraph = first_order_only(_backward, "LMN")
