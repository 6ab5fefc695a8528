"""The reference of the LSTM kernel, through torch's own fused LSTM."""

import torch
from torch import Tensor
from torch._compile import _disable_dynamo  # The public form imports the whole compiler.

from fastcl.ops._lengths import clean_padding, last_step

_SATURATING = 1e9  # Drives a sigmoid to exactly 0 or 1, whatever else reaches it.


def lstm_reference(
    x: Tensor,
    weight: Tensor,
    lengths: Tensor | None = None,
    state: tuple[Tensor, Tensor] | None = None,
) -> tuple[Tensor, tuple[Tensor, Tensor]]:
    H = weight.shape[1] // 4
    w_input, w_hidden, bias = weight.split([x.shape[2], H, 1])
    fused = _never_compiled if torch.compiler.is_compiling() else _fused
    if lengths is None:
        outputs, c = fused(x, w_input, w_hidden, bias, state)
        return outputs, (outputs[:, -1], c)

    # Packing is several times slower on a CPU, and reads lengths on the host. Instead, one more
    # input marks the padding: it shuts the input gate and opens the forget gate, which holds c.
    x, real = clean_padding(x, lengths)
    hold = weight.new_zeros(1, 4 * H)
    hold[:, :H], hold[:, H : 2 * H] = -_SATURATING, _SATURATING
    marked = torch.cat([x, (~real).to(x.dtype)], 2)
    outputs, c = fused(marked, torch.cat([w_input, hold]), w_hidden, bias, state)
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


# Compiled, torch's fused LSTM loses what its backward needs. nn.LSTM breaks the graph too.
_never_compiled = _disable_dynamo(_fused)
