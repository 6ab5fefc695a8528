"""Reconstruction errors of LSTM autoencoders.

An autoencoder is three matrices, each with its bias as the last row: an encoder [D + H + 1, 4H]
and a decoder [H + 1, 4H] in the layout of `_lstm`, and a readout [H + 1, D].
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear

from fastcl._checks import check_same_kind, check_sequences
from fastcl._precision import HALVES, cast, widened, without_autocast
from fastcl.ops._backend import outgrows_gpu, use_kernel, with_fallback
from fastcl.ops._choice import current_backend
from fastcl.ops._direct import try_directly
from fastcl.ops._extension import addresses, contiguous, launch
from fastcl.ops._guard import MakeInput, trial_of
from fastcl.ops._lengths import checked_lengths, real_steps
from fastcl.ops._library import define
from fastcl.ops._lstm import lstm
from fastcl.ops._lstm_reference import lstm_reference


def score(x: Tensor, weights: list[Tensor], lengths: Tensor | None = None) -> Tensor:
    """The mean squared error of each autoencoder on each sequence, [B, N], detached.

    `weights` holds the three matrices of each autoencoder in turn.
    """
    if (errors := try_directly("score", x, lengths, weights, is_detached=True)) is not None:
        return errors
    first = weights[2]
    check_sequences(x, first.shape[1], first)
    sizes, is_mixed = _check_weights(x, weights)
    lengths = checked_lengths(lengths, x)
    if is_mixed or x.dtype in HALVES:
        x, weights = widened(x), [widened(weight) for weight in weights]
    D, H = x.shape[2], max(sizes)
    native = not outgrows_gpu("score", x, D, H) and use_kernel("score", x.device, x.dtype, D, H)
    with torch.no_grad():
        return cast(_score(x, weights, lengths, native), first.dtype)


def score_in_turn(
    x: Tensor, weights: list[Tensor], lengths: Tensor | None, run: Callable[..., Any]
) -> Tensor:
    """The errors of one autoencoder after another. With `lstm_reference`, this is the reference."""
    autoencoders = zip(weights[::3], weights[1::3], weights[2::3], strict=True)
    outputs = (reconstruct(x, *matrices, lengths, run) for matrices in autoencoders)
    with without_autocast(x.device):  # Errors are compared, so they are always in float32.
        return torch.stack([mean_squared_error(output, x, lengths) for output in outputs], 1)


def reconstruct(
    x: Tensor,
    encoder: Tensor,
    decoder: Tensor,
    readout: Tensor,
    lengths: Tensor | None,
    run: Callable[..., Any] = lstm,
) -> Tensor:
    """One autoencoder's version of `x`, of no meaning past each end. Differentiable."""
    _, state = run(x, encoder, lengths)
    # The kernel saves time by stopping at each end; the reference would only lose some.
    ends = None if run is lstm_reference or current_backend() == "torch" else lengths
    decoded, _ = run(x.new_empty(*x.shape[:2], 0), decoder, ends, state)
    decoded, readout = widened(decoded), widened(readout)
    with without_autocast(x.device):
        return linear(decoded, readout[:-1].T, readout[-1])


def mean_squared_error(output: Tensor, x: Tensor, lengths: Tensor | None) -> Tensor:
    """Each sample's mean over its real steps and features, [B]."""
    if lengths is None:
        return (output - x).square().mean((1, 2))
    difference = torch.where(real_steps(lengths, x.shape[1]), output - x, 0)
    return difference.square().sum((1, 2)) / (lengths * x.shape[2])


def _check_weights(x: Tensor, weights: list[Tensor]) -> tuple[list[int], bool]:
    """Returns the hidden sizes, and whether autocast has let in another dtype than that of `x`."""
    D, dtype, device = x.shape[2], x.dtype, x.device
    shapes = [weight.shape for weight in weights]
    sizes = [shape[0] - 1 for shape in shapes[1::3]]
    for i, H in enumerate(sizes):
        own = shapes[3 * i : 3 * i + 3]
        if H < 1 or own != [(D + H + 1, 4 * H), (H + 1, 4 * H), (H + 1, D)]:
            raise ValueError(
                f"autoencoder {i} must have weights [D + H + 1, 4H], [H + 1, 4H] and "
                f"[H + 1, D] with D = {D} as in x, got {[list(shape) for shape in own]}"
            )
    is_mixed = False
    for i, weight in enumerate(weights):
        if weight.dtype != dtype or weight.device != device:
            check_same_kind(f"autoencoder {i // 3}", weight, "x", x)
            is_mixed = True
    return sizes, is_mixed


@trial_of("score")
def _trial(make: MakeInput) -> list[Tensor]:
    weights = [make(*s) for H in (9, 2) for s in ((H + 4, 4 * H), (H + 1, 4 * H), (H + 1, 3))]
    return [score(make(2, 3, 3), weights, torch.tensor([3, 2], device="cpu"))]


def _score_body(x: Tensor, weights: list[Tensor], lengths: Tensor | None, native: bool) -> Tensor:
    sizes = [decoder.shape[0] - 1 for decoder in weights[1::3]]
    if native:
        return _by_kernel(x, weights, lengths, sizes)
    # What is too wide for one block of a GPU takes the LSTM's own kernels.
    is_wide = outgrows_gpu("score", x, x.shape[2], max(sizes))
    return score_in_turn(x, weights, lengths, lstm if is_wide else lstm_reference)


def _launch(
    x: Tensor, weights: list[Tensor], lengths: Tensor | None, hidden_sizes: list[int]
) -> Tensor:
    errors, sizes = _score_result(x, weights), (*x.shape, len(hidden_sizes))
    matrices, inputs = contiguous(*weights), contiguous(lengths, x)
    launch("score", x, sizes, addresses(*matrices), hidden_sizes, *addresses(*inputs, errors))
    return errors


def _reference(x: Tensor, weights: list[Tensor], lengths: Tensor | None, *_: object) -> Tensor:
    return score_in_turn(x, weights, lengths, lstm_reference)


def _score_result(x: Tensor, weights: list[Tensor], *_: object) -> Tensor:
    return x.new_empty(x.shape[0], len(weights) // 3)


_by_kernel = with_fallback("score", _launch, _reference, _score_result)
_score = define(
    "score(Tensor x, Tensor[] weights, Tensor? lengths, bool native) -> Tensor",
    _score_body,
    _score_result,
    per_sample=(0, 2),
)
