"""Sequence lengths: their check, and the masks that keep padding out of every result."""

import math

import torch
from torch import Tensor

from fastcl._checks import check_per_sample
from fastcl._devices import sent
from fastcl.ops._library import define


def checked_lengths(lengths: Tensor | None, x: Tensor) -> Tensor | None:
    """`lengths` as int64 on the device of `x`. Values are checked only if they are on the CPU."""
    if lengths is None:
        return None
    check_per_sample("lengths", lengths, x.shape[0])
    if lengths.is_cpu:
        return sent(_check_range(lengths, x.shape[1]), x.device)
    if lengths.device != x.device:
        raise ValueError(f"lengths must be on the CPU or on {x.device}, got {lengths.device}")
    return lengths.long()


def _check_range_body(lengths: Tensor, steps: int) -> Tensor:
    values = lengths.tolist()
    if values and not 1 <= min(values) <= max(values) <= steps:
        sample = next(i for i, length in enumerate(values) if not 1 <= length <= steps)
        raise ValueError(
            f"lengths must be in 1..T with T = {steps}, got {values[sample]} for sample {sample}"
        )
    return lengths.to(torch.int64, memory_format=torch.contiguous_format, copy=True)


_check_range = define(
    "check_lengths(Tensor lengths, SymInt steps) -> Tensor",
    _check_range_body,
    lambda lengths, steps: lengths.new_empty(lengths.shape, dtype=torch.int64),
    per_sample=(0,),
)


def real_steps(lengths: Tensor, steps: int) -> Tensor:
    """A [B, T, 1] mask. A length out of range counts as the nearest one in range."""
    return (torch.arange(steps, device=lengths.device) < lengths.clamp(min=1)[:, None])[..., None]


def real_only(values: Tensor, lengths: Tensor | None) -> Tensor:
    """`values` [B, T, width] with zeros for padding, which may hold NaN."""
    if lengths is None:
        return values
    return torch.where(real_steps(lengths, values.shape[1]), values, 0)


def clean_padding(x: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
    """`x` with zeros for padding, and its mask of real steps.

    Reading lengths from an accelerator would stall it, so there a bad one makes its sample NaN.
    """
    real = real_steps(lengths, x.shape[1])
    if not lengths.is_cpu:
        x = poison(x, lengths)
    return torch.where(real, x, 0), real


def poison(x: Tensor, lengths: Tensor) -> Tensor:
    return x.masked_fill(((lengths < 1) | (lengths > x.shape[1]))[:, None, None], math.nan)


def last_step(states: Tensor, lengths: Tensor | None) -> Tensor:
    """Each sample's state at its own end: [B, T, width] to [B, width]."""
    if lengths is None:
        return states[:, -1]
    index = lengths.clamp(1, states.shape[1]) - 1
    return states.gather(1, index[:, None, None].expand(-1, 1, states.shape[2])).squeeze(1)


def at_last_step(values: Tensor, lengths: Tensor | None, steps: int) -> Tensor:
    """The reverse: [B, width] to [B, T, width], with zeros at all other steps."""
    last = steps - 1 if lengths is None else lengths.clamp(1, steps)[:, None] - 1
    is_last = torch.arange(steps, device=values.device) == last
    return torch.where(is_last[..., None], values[:, None], 0)
