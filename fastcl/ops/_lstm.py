"""An LSTM on one plain weight matrix.

The matrix is [D + H + 1, 4H]: input weights, recurrent weights, then the bias. Its columns are
the input, forget, cell and output gates, in torch's order.
"""

from typing import Any

import torch
from torch import Tensor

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
from fastcl.ops._extension import addresses, contiguous, launch, new_state, strided, wide_workspace
from fastcl.ops._guard import MakeInput, trial_lengths, trial_of
from fastcl.ops._library import define, is_eager
from fastcl.ops._lstm_reference import lstm_deltas, lstm_reference, lstm_with_gates
from fastcl.ops._recurrence import plan_recurrence
from fastcl.ops._weight_gradients import stacked_gradient

Results = tuple[Tensor, ...]


def lstm(
    x: Tensor,
    weight: Tensor,
    lengths: Tensor | None = None,
    state: tuple[Tensor, Tensor] | None = None,
) -> tuple[Tensor, tuple[Tensor, Tensor]]:
    """The outputs [B, T, H], zero past each end, and each sequence's final `(h, c)`.

    The caller has checked `x` and `lengths`. The outputs have the dtype in which they were
    computed, and the state has at least float32.
    """
    H = _checked_size(x, weight, state)
    plan = plan_recurrence("lstm", x, weight, H)
    x, weight = cast(x, plan.dtype), cast(weight, plan.dtype)
    carried = at_least_float32(plan.dtype)
    h0, c0 = (None, None) if state is None else (cast(state[0], carried), cast(state[1], carried))
    inputs = x, weight, h0, c0, lengths
    if not plan.is_native:
        with without_autocast(x.device):
            outputs, (h, c) = lstm_reference(x, weight, lengths, state)
        return outputs, (cast(h, carried), cast(c, carried))
    if not is_eager():
        outputs, h, c, _, _ = _Recurrence.apply(*inputs, True, plan.in_bfloat16)
    elif records_graph(inputs):
        outputs, h, c, _, _ = _EagerRecurrence.apply(*inputs, True, plan.in_bfloat16)
    else:
        outputs, h, c, _, _ = _forward(*inputs, False, plan.in_bfloat16)
    return outputs, (h, c)


def _checked_size(x: Tensor, weight: Tensor, state: tuple[Tensor, Tensor] | None) -> int:
    """H. A module's parameter may have been replaced by anything, and kernels trust their sizes."""
    (B, _, D), shape = x.shape, weight.shape
    H = shape[0] - D - 1 if len(shape) == 2 else 0
    fits_state = state is None or state[0].shape == state[1].shape == (B, H)
    if H < 1 or shape[1] != 4 * H or not fits_state:
        raise ValueError(
            f"an LSTM's weight must be [D + H + 1, 4H] with D = {D} and the H of its state, "
            f"got {list(shape)}"
        )
    dtype, device = at_least_float32(x.dtype), x.device
    for value in (weight, *(state or ())):
        if at_least_float32(value.dtype) != dtype or value.device != device:
            raise TypeError(
                f"an LSTM's weight must be {x.dtype} on {x.device} like x, "
                f"got {value.dtype} on {value.device}"
            )
    return H


@trial_of("lstm")
def _trial(make: MakeInput, B: int = 2, H: int = 9) -> list[Tensor]:
    x, weight, h0, c0 = make(B, 5, 2), make(H + 3, 4 * H) / H**0.5, make(B, H), make(B, H)
    inputs = [value.requires_grad_() for value in (x, weight, h0, c0)]
    outputs, state = lstm(x, weight, trial_lengths(B, 5).to(x.device), (h0, c0))
    results = [outputs, *state]
    incoming = [make(*result.shape).to(result) for result in results]
    return [*results, *torch.autograd.grad(results, inputs, incoming)]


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
        in_bfloat16: bool,
    ) -> Results:
        return _forward(x, weight, h0, c0, lengths, keeps, in_bfloat16)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Results) -> None:
        outputs, _, _, gates, cells = output
        ctx.save_for_backward(*inputs[:5], outputs, gates, cells)
        ctx.in_bfloat16 = inputs[6]
        ctx.set_materialize_grads(False)

    @staticmethod
    def backward(ctx: Any, grad_outputs: Any, grad_h: Any, grad_c: Any, *_: Any) -> Any:
        x, weight, h0, c0, lengths, outputs, gates, cells = ctx.saved_tensors
        needs_x, needs_weight, needs_h0, needs_c0 = ctx.needs_input_grad[:4]
        D, in_bfloat16 = x.shape[2], ctx.in_bfloat16
        run = _BackwardInGraph.apply if torch.is_grad_enabled() else _backward
        delta, grad_h0, grad_c0 = run(
            grad_outputs, grad_h, grad_c, gates, cells, c0, lengths, weight[D:-1], in_bfloat16
        )

        grad_x = grad_weight = None
        if needs_x:
            grad_x = input_gradient(delta, weight[:D].T, in_bfloat16)
        if needs_weight:
            grad_weight = stacked_gradient(delta, x, outputs, h0, lengths, in_bfloat16)
        grad_h0, grad_c0 = grad_h0 if needs_h0 else None, grad_c0 if needs_c0 else None
        return grad_x, grad_weight, grad_h0, grad_c0, None, None, None


def _launch_forward(
    x: Tensor,
    weight: Tensor,
    h0: Tensor | None,
    c0: Tensor | None,
    lengths: Tensor | None,
    keeps: bool,
    in_bfloat16: bool = False,
) -> Results:
    (B, T, D), H = x.shape, weight.shape[1] // 4
    results = _forward_results(x, weight, h0, c0, lengths, keeps)
    gates, cells = results[3:] if keeps else (None, None)
    if not _extension.is_cuda(x.device):
        inputs, workspace = contiguous(lengths, c0, x, weight, h0), None
    else:
        inputs, workspace = contiguous(lengths, c0, None, weight, h0), wide_workspace("lstm", x, H)
        if gates is None:
            gates = x.new_empty(B, T, 4 * H)
            cells = x.new_empty(B, T, H) if workspace is None else None
        torch.addmm(weight[-1], x.flatten(0, 1), weight[:D], out=gates.flatten(0, 1))
    arrays = addresses(*inputs, *results[:3], gates, cells, workspace)
    launch("lstm_forward", x, B, T, D, H, *arrays, in_bfloat16)
    return results


def _forward_results(x: Tensor, weight: Tensor, *others: Any) -> Results:
    (B, T, _), H = x.shape, weight.shape[1] // 4
    kept_steps = T if others[3] else 0
    kept = x.new_empty(B, kept_steps, 4 * H), x.new_empty(B, kept_steps, H)
    return x.new_empty(B, T, H), new_state(x, B, H), new_state(x, B, H), *kept


def _launch_backward(
    grad_outputs: Tensor | None,
    grad_h: Tensor | None,
    grad_c: Tensor | None,
    gates: Tensor,
    cells: Tensor,
    c0: Tensor | None,
    lengths: Tensor | None,
    recurrent: Tensor,
    in_bfloat16: bool = False,
) -> Results:
    if recurrent.dtype != gates.dtype or recurrent.device != gates.device:
        raise RuntimeError("the LSTM's weight was moved or cast between forward and backward")
    results = _backward_results(grad_outputs, grad_h, grad_c, gates, cells)
    if _extension.is_cuda(gates.device):
        recurrent = recurrent.T  # Neighbouring threads take neighbouring outputs.
    inputs = contiguous(lengths, c0, recurrent, gates, cells, grad_h, grad_c)
    workspace = wide_workspace("lstm", gates, cells.shape[2])
    arrays = addresses(*inputs, *results, workspace)
    launch("lstm_backward", gates, *cells.shape, strided(grad_outputs), *arrays, in_bfloat16)
    return results


def _backward_results(*arguments: Any) -> Results:
    gates, (B, _, H) = arguments[3], arguments[4].shape
    return gates.new_empty(gates.shape), new_state(gates, B, H), new_state(gates, B, H)


_forward = define(
    "lstm_forward(Tensor x, Tensor weight, Tensor? h0, Tensor? c0, Tensor? lengths, bool keeps, "
    "bool in_bfloat16=False) -> (Tensor, Tensor, Tensor, Tensor, Tensor)",
    with_fallback("lstm", _launch_forward, lstm_with_gates, _forward_results),
    _forward_results,
    per_sample=(0, 2, 3, 4),
)
_backward = define(
    "lstm_backward(Tensor? grad_outputs, Tensor? grad_h, Tensor? grad_c, Tensor gates, "
    "Tensor cells, Tensor? c0, Tensor? lengths, Tensor recurrent, bool in_bfloat16=False) "
    "-> (Tensor, Tensor, Tensor)",
    with_fallback("lstm", _launch_backward, lstm_deltas, _backward_results),
    _backward_results,
    per_sample=(0, 1, 2, 3, 4, 5, 6),
)
differentiate_operator("lstm_forward", _Recurrence)
_EagerRecurrence = eager_form(_Recurrence)
_BackwardInGraph = first_order_only(_backward, "LSTM")
