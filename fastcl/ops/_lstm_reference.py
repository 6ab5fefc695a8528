"""The reference of the LSTM kernels, through torch's own fused LSTM. Call it outside autocast."""

import torch
from torch import Tensor
from torch._compile import _disable_dynamo  # The public form imports the whole compiler.
from torch.autograd import forward_ad

from fastcl._precision import cast
from fastcl.ops._lengths import at_last_step, clean_padding, last_step, real_only

_SATURATING = 1e9  # Drives a sigmoid to exactly 0 or 1, whatever else reaches it.


def lstm_reference(
    x: Tensor,
    weight: Tensor,
    lengths: Tensor | None = None,
    state: tuple[Tensor, Tensor] | None = None,
) -> tuple[Tensor, tuple[Tensor, Tensor]]:
    H = weight.shape[1] // 4
    w_input, w_hidden, bias = weight.split([x.shape[2], H, 1])
    state = state and (cast(state[0], x.dtype), cast(state[1], x.dtype))
    run = _never_compiled if torch.compiler.is_compiling() else _fused
    if forward_ad._current_level >= 0:  # The fused LSTM has no forward-mode derivative.
        run = _step_by_step
    if lengths is None:
        outputs, c = run(x, w_input, w_hidden, bias, state)
        return outputs, (outputs[:, -1].clone(), c)  # The state outlives any change to outputs.

    # Packing is several times slower on a CPU, and reads lengths on the host. Instead, one more
    # input marks the padding: it shuts the input gate and opens the forget gate, which holds c.
    x, real = clean_padding(x, lengths)
    hold = weight.new_zeros(1, 4 * H)
    hold[:, :H], hold[:, H : 2 * H] = -_SATURATING, _SATURATING
    marked = torch.cat([x, (~real).to(x.dtype)], 2)
    outputs, c = run(marked, torch.cat([w_input, hold]), w_hidden, bias, state)
    return torch.where(real, outputs, 0), (last_step(outputs, lengths), c)


def _fused(
    x: Tensor, w_input: Tensor, w_hidden: Tensor, bias: Tensor, state: tuple[Tensor, Tensor] | None
) -> tuple[Tensor, Tensor]:
    if x.shape[2] == 0:  # The fused kernels need at least one input.
        x, w_input = x.new_zeros(*x.shape[:2], 1), torch.zeros_like(bias)
    if state is None:
        state = (x.new_zeros(x.shape[0], w_hidden.shape[0]),) * 2

    # cuDNN wants its weights side by side in one buffer.
    parts = [w_input.T, w_hidden.T, bias[0], torch.zeros_like(bias[0])]
    flat = torch.cat([part.flatten() for part in parts]).split([part.numel() for part in parts])
    weights = [piece.view(part.shape) for piece, part in zip(flat, parts, strict=True)]

    outputs, _, c = torch.lstm(
        x,
        [part[None].contiguous() for part in state],
        weights,
        has_biases=True,
        num_layers=1,
        dropout=0.0,
        train=torch.is_grad_enabled(),
        bidirectional=False,
        batch_first=True,
    )
    return outputs, c[0]


def _step_by_step(
    x: Tensor, w_input: Tensor, w_hidden: Tensor, bias: Tensor, state: tuple[Tensor, Tensor] | None
) -> tuple[Tensor, Tensor]:
    h, c = state or (x.new_zeros(x.shape[0], w_hidden.shape[0]),) * 2
    outputs = []
    for projected in (x @ w_input + bias).unbind(1):
        i, f, g, o = _activated(projected + h @ w_hidden)
        c = f * c + i * g
        h = o * c.tanh()
        outputs.append(h)
    return torch.stack(outputs, 1), c


def _activated(sums: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    i, f, g, o = sums.chunk(4, -1)
    return i.sigmoid(), f.sigmoid(), g.tanh(), o.sigmoid()


def lstm_with_gates(
    x: Tensor,
    weight: Tensor,
    h0: Tensor | None,
    c0: Tensor | None,
    lengths: Tensor | None,
    keeps: bool,
    *_: object,
) -> tuple[Tensor, ...]:
    """What the forward kernel gives: the outputs, h and c, and with `keeps` the gates and cells."""
    zeros = x.new_zeros(len(x), weight.shape[1] // 4)
    h0, c0 = zeros if h0 is None else h0, zeros if c0 is None else c0
    outputs, state = lstm_reference(x, weight, lengths, (h0, c0))
    if not keeps:
        return outputs, *state, x.new_empty(()), x.new_empty(())  # They fit any empty shape.

    # Once the outputs are known, no step's gates wait for another's.
    inputs = torch.cat([real_only(x, lengths), _delayed(outputs, h0)], 2)
    i, f, g, o = _activated(inputs @ weight[:-1] + weight[-1])
    cells, c = i * g, c0
    for t in range(x.shape[1]):
        c = cells[:, t].addcmul_(f[:, t], c)
    return outputs, *state, torch.cat([i, f, g, o], 2), cells


def lstm_deltas(
    grad_outputs: Tensor | None,
    grad_h: Tensor | None,
    grad_c: Tensor | None,
    gates: Tensor,
    cells: Tensor,
    c0: Tensor | None,
    lengths: Tensor | None,
    recurrent: Tensor,
    *_: object,
) -> tuple[Tensor, Tensor, Tensor]:
    """What the backward kernel gives: the gradients at the gates' inputs, at h0 and at c0."""
    B, T, H = cells.shape
    into_h, into_c = torch.zeros_like(cells), torch.zeros_like(cells)
    if grad_outputs is not None:
        into_h += real_only(grad_outputs, lengths)
    if grad_h is not None:
        into_h += at_last_step(grad_h, lengths, T)
    if grad_c is not None:
        into_c += at_last_step(grad_c, lengths, T)

    # The kernel leaves these unwritten past each end.
    gates, cells = real_only(gates, lengths), real_only(cells, lengths)
    dh = dc = cells.new_zeros(B, H)
    before, deltas = _delayed(cells, dc if c0 is None else c0), torch.empty_like(gates)
    for t in reversed(range(T)):
        i, f, g, o = gates[:, t].chunk(4, 1)
        squashed = cells[:, t].tanh()
        at_h = dh + into_h[:, t]
        at_c = dc + into_c[:, t] + at_h * o * (1 - squashed.square())
        at_input = at_c * g * i * (1 - i)
        at_forget = at_c * before[:, t] * f * (1 - f)
        at_candidate = at_c * i * (1 - g.square())
        at_output = at_h * squashed * o * (1 - o)
        deltas[:, t] = torch.cat([at_input, at_forget, at_candidate, at_output], 1)
        dh, dc = deltas[:, t] @ recurrent.T, at_c * f
    return deltas, dh, dc


def _delayed(states: Tensor, start: Tensor) -> Tensor:
    """The state before each step."""
    return torch.cat([start[:, None], states[:, :-1]], 1)


# Compiled, torch's fused LSTM loses what its backward needs. nn.LSTM breaks the graph too.
_never_compiled = _disable_dynamo(_fused)
