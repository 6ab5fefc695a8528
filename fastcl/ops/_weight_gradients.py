"""The weight gradients of a recurrent layer `delta[t] <- W input[t] + U state[t - 1] + b`.

`delta`, `inputs` and `states` are [B, T, width], and `start` is the state before the first step.
Plain calls on the CPU take one kernel, which skips padding. Others take torch's products.
"""

import torch
from torch import Tensor

from fastcl._precision import cast, without_autocast
from fastcl.ops import _extension
from fastcl.ops._extension import addresses, contiguous, launch
from fastcl.ops._lengths import real_only
from fastcl.ops._library import are_plain, is_eager


def linear_gradients(
    delta: Tensor,
    inputs: Tensor,
    states: Tensor,
    start: Tensor | None,
    lengths: Tensor | None,
    in_bfloat16: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    """Of W and U as in `nn.Linear`, and of b. May overwrite `delta`."""
    arguments = delta, inputs, states, start, lengths
    if not _has_kernel(arguments):
        return _by_products(*arguments)
    width, sizes = delta.shape[2], (inputs.shape[2], states.shape[2])
    w, u, b = (delta.new_empty(shape) for shape in ((width, sizes[0]), (width, sizes[1]), (width,)))
    _launch(
        *arguments,
        (w.data_ptr(), 1, sizes[0]),
        (u.data_ptr(), 1, sizes[1]),
        b.data_ptr(),
        in_bfloat16,
    )
    return w, u, b


def stacked_gradient(
    delta: Tensor,
    inputs: Tensor,
    states: Tensor,
    start: Tensor | None,
    lengths: Tensor | None,
    in_bfloat16: bool,
) -> Tensor:
    """Of one matrix with the rows of W, of U and of b. May overwrite `delta`."""
    arguments = delta, inputs, states, start, lengths
    if not _has_kernel(arguments):
        w, u, b = _by_products(*arguments)
        return torch.cat([w.T, u.T, b[None]])
    width, D, H = delta.shape[2], inputs.shape[2], states.shape[2]
    result = delta.new_empty((D + H + 1, width))
    first, row = result.data_ptr(), width * result.element_size()
    _launch(
        *arguments,
        (first, width, 1),
        (first + D * row, width, 1),
        first + (D + H) * row,
        in_bfloat16,
    )
    return result


def _has_kernel(arguments: tuple[Tensor, Tensor, Tensor, Tensor | None, Tensor | None]) -> bool:
    is_plain = is_eager() and not torch.is_grad_enabled() and are_plain(arguments)
    return is_plain and arguments[0].is_cpu and not _extension.is_cuda(arguments[0].device)


def _launch(
    delta: Tensor,
    inputs: Tensor,
    states: Tensor,
    start: Tensor | None,
    lengths: Tensor | None,
    w: tuple[int, int, int],
    u: tuple[int, int, int],
    b: int,
    in_bfloat16: bool,
) -> None:
    """`w` and `u` are an address, and the strides between inputs and between outputs."""
    kept = contiguous(lengths, delta, inputs, states, start)
    at_lengths, at_delta, at_inputs, at_states, at_start = addresses(*kept)
    current = at_inputs, inputs.shape[2], False, 0, *w
    previous = at_states, states.shape[2], True, at_start, *u
    launch(
        "weight_gradients",
        delta,
        *delta.shape,
        at_lengths,
        at_delta,
        current,
        previous,
        b,
        in_bfloat16,
    )


def _by_products(
    delta: Tensor, inputs: Tensor, states: Tensor, start: Tensor | None, lengths: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    inputs = real_only(inputs, lengths)  # 0 * NaN is NaN.
    with without_autocast(delta.device):
        w, b = _steps(delta).T @ _steps(inputs), delta.sum((0, 1))
        from_start = None if start is None else delta[:, 0].T @ cast(start, delta.dtype)
        if torch.is_grad_enabled():
            delta = delta.clone()
        # With first steps zeroed, one shift of the flat arrays lines up every pair, without a copy.
        delta[:, 0] = 0
        u = _steps(delta)[1:].T @ _steps(states)[:-1]
    return w, u if from_start is None else u + from_start, b


def _steps(values: Tensor) -> Tensor:
    """[B, T, width] as [B * T, width]. Batched gradients know `reshape`, but not `flatten`."""
    return values.reshape(values.shape[0] * values.shape[1], values.shape[2])
