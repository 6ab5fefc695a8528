"""An LSTM on one plain weight matrix.

The matrix is [D + H + 1, 4H]: input weights, recurrent weights, then the bias. Its columns are
the input, forget, cell and output gates, in torch's order.
"""

from typing import Any

import torch
from torch import Tensor

from fastcl._precision import at_least_float32, cast, without_autocast
from fastcl.ops import _extension
from fastcl.ops._autograd import differentiate_operator, eager_form, first_order_only
from fastcl.ops._backend import choose_recurrence
from fastcl.ops._crossover import lstm_is_faster
from fastcl.ops._extension import addresses, contiguous, launch, strided, wide_workspace
from fastcl.ops._guard import MakeInput, trial_of
from fastcl.ops._library import define, is_eager
from fastcl.ops._lstm_reference import lstm_reference
from fastcl.ops._weight_gradients import stacked_gradient

Results = tuple[Tensor, ...]


def lstm(
    x: Tensor,
    weight: Tensor,
    lengths: Tensor | None = None,
    state: tuple[Tensor, Tensor] | None = None,
) -> tuple[Tensor, tuple[Tensor, Tensor]]:
    """The outputs [B, T, H], zero past each end, and each sequence's final `(h, c)`.

    The caller has checked `x` and `lengths`. Results are in the dtype in which they were computed,
    which for half precision may be float32.
    """
    H = _checked_size(x, weight, state)
    is_native, dtype = choose_recurrence("lstm", weight, H, is_faster=lstm_is_faster(x, H))
    x, weight = cast(x, dtype), cast(weight, dtype)
    state = state and (cast(state[0], dtype), cast(state[1], dtype))
    if not is_native:
        return lstm_reference(x, weight, lengths, state)
    h0, c0 = state or (None, None)
    if not is_eager():
        outputs, h, c, _, _ = _Recurrence.apply(x, weight, h0, c0, lengths, True)
    else:
        keeps = torch.is_grad_enabled() and any(
            t.requires_grad for t in (x, weight, *(state or ()))
        )
        outputs, h, c, _, _ = _EagerRecurrence.apply(x, weight, h0, c0, lengths, keeps)
    return outputs, (h, c)


def _checked_size(x: Tensor, weight: Tensor, state: tuple[Tensor, Tensor] | None) -> int:
    """H. A module's parameter may have been replaced by anything, and kernels trust their sizes."""
    B, _, D = x.shape
    H = weight.shape[0] - D - 1 if weight.ndim == 2 else 0
    if H < 1 or weight.shape[1] != 4 * H or any(part.shape != (B, H) for part in state or ()):
        raise ValueError(
            f"an LSTM's weight must be [D + H + 1, 4H] with D = {D} and the H of its state, "
            f"got {list(weight.shape)}"
        )
    for value in (weight, *(state or ())):
        if at_least_float32(value.dtype) != at_least_float32(x.dtype) or value.device != x.device:
            raise TypeError(
                f"an LSTM's weight must be {x.dtype} on {x.device} like x, "
                f"got {value.dtype} on {value.device}"
            )
    return H


@trial_of("lstm")
def _trial(make: MakeInput, H: int = 9) -> list[Tensor]:
    x, weight, h0, c0 = make(2, 5, 2), make(H + 3, 4 * H) / H**0.5, make(2, H), make(2, H)
    inputs = [own.requires_grad_() for own in (x, weight, h0, c0)]
    outputs, state = lstm(x, weight, torch.tensor([5, 2], device=x.device), (h0, c0))
    results = [outputs, *state]
    return [*results, *torch.autograd.grad(results, inputs, [make(*r.shape) for r in results])]


class _Recurrence(torch.autograd.Function):
    """The kernels. The last two results, gates and cells, are for the backward pass alone."""

    generate_vmap_rule = True

    @staticmethod
    def forward(
        x: Tensor,
        weight: Tensor,
        h0: Tensor | None,
        c0: Tensor | None,
        lengths: Tensor | None,
        keeps: bool,
    ) -> Results:
        return _forward(x, weight, h0, c0, lengths, keeps)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Results) -> None:
        outputs, _, _, gates, cells = output
        ctx.save_for_backward(*inputs[:5], outputs, gates, cells)
        ctx.set_materialize_grads(False)

    @staticmethod
    def backward(ctx: Any, grad_outputs: Any, grad_h: Any, grad_c: Any, *_: Any) -> Any:
        x, weight, h0, c0, lengths, outputs, gates, cells = ctx.saved_tensors
        needs_x, needs_weight, needs_h0, needs_c0, *_unused = ctx.needs_input_grad
        D = x.shape[2]
        run = _BackwardInGraph.apply if torch.is_grad_enabled() else _backward
        delta, grad_h0, grad_c0 = run(
            grad_outputs, grad_h, grad_c, gates, cells, c0, lengths, weight[D:-1]
        )
        with without_autocast(x.device):
            grad_x = delta @ weight[:D].T if needs_x else None
        grad_weight = stacked_gradient(delta, x, outputs, h0, lengths) if needs_weight else None
        grad_h0, grad_c0 = grad_h0 if needs_h0 else None, grad_c0 if needs_c0 else None
        return grad_x, grad_weight, grad_h0, grad_c0, None, None


def _forward_body(
    x: Tensor,
    weight: Tensor,
    h0: Tensor | None,
    c0: Tensor | None,
    lengths: Tensor | None,
    keeps: bool,
) -> Results:
    (B, T, D), H = x.shape, weight.shape[1] // 4
    results = _forward_results(x, weight, h0, c0, lengths, keeps)
    gates, cells = results[3:] if keeps else (None, None)
    workspace = wide_workspace("lstm", x, H)
    if _extension.is_cuda(x.device):
        if gates is None:
            gates = x.new_empty(B, T, 4 * H)
            cells = x.new_empty(B, T, H) if workspace is None else None
        torch.addmm(weight[-1], x.flatten(0, 1), weight[:D], out=gates.flatten(0, 1))
        inputs = contiguous(lengths, c0, None, weight, h0)
    else:
        inputs = contiguous(lengths, c0, x, weight, h0)
    arrays = addresses(*inputs, *results[:3], gates, cells, workspace)
    launch("lstm_forward", x, B, T, D, H, *arrays)
    return results


def _forward_results(x: Tensor, weight: Tensor, *others: Any) -> Results:
    (B, T, _), H = x.shape, weight.shape[1] // 4
    kept_steps = T if others[-1] else 0
    shapes = (B, T, H), (B, H), (B, H), (B, kept_steps, 4 * H), (B, kept_steps, H)
    return tuple(x.new_empty(shape) for shape in shapes)


def _backward_body(
    grad_outputs: Tensor | None,
    grad_h: Tensor | None,
    grad_c: Tensor | None,
    gates: Tensor,
    cells: Tensor,
    c0: Tensor | None,
    lengths: Tensor | None,
    recurrent: Tensor,
) -> Results:
    if recurrent.dtype != gates.dtype or recurrent.device != gates.device:
        raise RuntimeError("the LSTM's weight was moved or cast between forward and backward")
    results = _backward_results(grad_outputs, grad_h, grad_c, gates, cells)
    if _extension.is_cuda(gates.device):
        recurrent = recurrent.T  # Neighbouring threads take neighbouring outputs.
    inputs = contiguous(lengths, c0, recurrent, gates, cells, grad_h, grad_c)
    workspace = wide_workspace("lstm", gates, cells.shape[2])
    arrays = addresses(*inputs, *results, workspace)
    launch("lstm_backward", gates, *cells.shape, strided(grad_outputs), *arrays)
    return results


def _backward_results(*arguments: Any) -> Results:
    gates, (B, _, H) = arguments[3], arguments[4].shape
    return gates.new_empty(gates.shape), gates.new_empty((B, H)), gates.new_empty((B, H))


_forward = define(
    "lstm_forward(Tensor x, Tensor weight, Tensor? h0, Tensor? c0, Tensor? lengths, bool keeps) "
    "-> (Tensor, Tensor, Tensor, Tensor, Tensor)",
    _forward_body,
    _forward_results,
    per_sample=(0, 2, 3, 4),
)
_backward = define(
    "lstm_backward(Tensor? grad_outputs, Tensor? grad_h, Tensor? grad_c, Tensor gates, "
    "Tensor cells, Tensor? c0, Tensor? lengths, Tensor recurrent) -> (Tensor, Tensor, Tensor)",
    _backward_body,
    _backward_results,
    per_sample=(0, 1, 2, 3, 4, 5, 6),
)
differentiate_operator("lstm_forward", _Recurrence)
_EagerRecurrence = eager_form(_Recurrence)
_BackwardInGraph = first_order_only(_backward, "LSTM")
