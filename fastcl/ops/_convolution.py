"""Dilated convolutions of a padded batch, pooled into the share of steps above each threshold.

A filter reads a moving average of its own mix of the channels, with zeros beyond both ends. Its
output is capped at its neighbour's plus its slack, so with little slack it asks for two patterns at
once. A threshold is a steep ramp from 0 to 1: a step would let rounding decide on the many ties in
real signals.
"""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad

from fastcl._devices import has_float64
from fastcl.ops._backend import use_cpu_kernel
from fastcl.ops._extension import addresses, contiguous, launch
from fastcl.ops._lengths import clean_padding
from fastcl.ops._library import define

GROUP, TAPS, THRESHOLDS = 16, 9, 4  # as in csrc/arguments.h
Sizes = Sequence[int]


def pool_convolutions(
    x: Tensor, lengths: Tensor, weight: Tensor, dilations: Sizes, windows: Sizes
) -> Tensor:
    """[B, 2, THRESHOLDS, K]: the shares, and the same weighted by position from -1 to 1.

    `weight` has a column for each of the K filters. Its rows are the mix of the D channels, the
    taps, the slack, and the ramps' slopes and offsets. Each `GROUP` of filters has one dilation,
    and one window for the average. `lengths` are as `checked_lengths` gives them. The result has no
    gradient.
    """
    if len(dilations) != len(windows) or min([*dilations, *windows], default=0) < 1:
        raise ValueError(f"each group needs a positive dilation and window: {dilations}, {windows}")
    shape = x.shape[2] + TAPS + 1 + 2 * THRESHOLDS, GROUP * len(dilations)
    if weight.shape != shape or (weight.dtype, weight.device) != (x.dtype, x.device):
        raise ValueError(
            f"weight must be {list(shape)} in {x.dtype} on {x.device}, "
            f"got {list(weight.shape)} in {weight.dtype} on {weight.device}"
        )
    if not has_float64(x.device):  # for the running totals
        on_cpu = pool_convolutions(x.cpu(), lengths.cpu(), weight.cpu(), dilations, windows)
        return on_cpu.to(x.device)
    pool = _native if use_cpu_kernel("convolution", x) else _reference
    return pool(x.detach(), lengths, weight.detach(), dilations, windows)


def groups_of(weight: Tensor) -> Iterator[tuple[Tensor, ...]]:
    """Each group's mix, taps, slack, slopes and offsets."""
    sizes = [TAPS, 1, THRESHOLDS, THRESHOLDS]
    return (own.split([len(weight) - sum(sizes), *sizes]) for own in weight.split(GROUP, 1))


def running_totals(x: Tensor) -> Tensor:
    """Of `x` [..., T, D] before each step and after the last. Their differences must stay exact."""
    return pad(x, (0, 0, 1, 0)).cumsum(-2, dtype=torch.float64)


def capped(y: Tensor, slack: Tensor) -> Tensor:
    """The outputs `y` [..., K], each at most its neighbour's plus its slack."""
    return y.minimum(y.unflatten(-1, (-1, 2)).flip(-1).flatten(-2) + slack)


def pool_into(
    pooled: Tensor, kernel: str, x: Tensor, lengths: Tensor, weight: Tensor, *lists: Sizes
) -> Tensor:
    """The `lists` are the dilations, and what else the kernel knows of each group of filters."""
    kept, sizes = contiguous(lengths, x, weight), (*x.shape, weight.shape[1])
    launch(kernel, x, sizes, *lists, *addresses(*kept, pooled))
    return pooled


def _reference(
    x: Tensor, lengths: Tensor, weight: Tensor, dilations: Sizes, windows: Sizes
) -> Tensor:
    x, real = clean_padding(x, lengths)
    T, counts, totals = x.shape[1], lengths[:, None, None].to(x.dtype), running_totals(x)
    steps, share = torch.arange(T, device=x.device), real / counts
    pools = share[..., None], (share * ((2 * steps[:, None] + 1) / counts - 1))[..., None]
    parts = []
    for own, dilation, window in zip(groups_of(weight), dilations, windows, strict=True):
        mix, taps, slack, slopes, offsets = own
        first, margin = steps - window // 2, TAPS // 2 * dilation
        sums = totals[:, (first + window).clamp(max=T)] - totals[:, first.clamp(min=0)]
        mixed = pad(((sums / window).to(x.dtype) * real) @ mix, (0, 0, margin, margin))
        y = mixed[:, :T] * taps[0]
        for k in range(1, TAPS):
            y.addcmul_(mixed.narrow(1, k * dilation, T), taps[k])
        above = torch.addcmul(offsets, capped(y, slack)[:, :, None], slopes).clamp_(0, 1)
        parts.append(torch.stack([(pool * above).sum(1) for pool in pools], 1))
    return torch.cat(parts, 3)


def _empty(x: Tensor, lengths: Tensor, weight: Tensor, *_: Sizes) -> Tensor:
    return x.new_empty((x.shape[0], 2, THRESHOLDS, weight.shape[1]))


def _launch(x: Tensor, lengths: Tensor, weight: Tensor, *lists: Sizes) -> Tensor:
    return pool_into(_empty(x, lengths, weight), "pool_convolutions", x, lengths, weight, *lists)


_native = define(
    "pool_convolutions(Tensor x, Tensor lengths, Tensor weight, int[] dilations, int[] windows)"
    " -> Tensor",
    _launch,
    _empty,
    per_sample=(0, 1),
)
