"""Dilated convolutions of a padded batch, pooled in ways that ignore its level and its scale.

The filters of a contest read one mix of the channels, less its mean, or else its differences. Each
output is measured against its mean size in that same sequence, and against its rivals, after Hydra
(Dempster, Schmidt and Webb, 2023). Every comparison is a steep ramp, so rounding decides no tie.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad

from fastcl.ops._backend import use_cpu_kernel
from fastcl.ops._convolution import GROUP, TAPS, Sizes, pool_into
from fastcl.ops._lengths import clean_padding
from fastcl.ops._library import define

# As in csrc/arguments.h.
RIVALS, LEVELS, STEEPNESS, LEAST_SIZE = 8, 3, 50.0, 1e-6
DIFFERENCES, TRIMS = 1, 2  # The bits of a kind. To trim is to skip the steps that read padding.


def pool_contests(
    x: Tensor, lengths: Tensor, weight: Tensor, dilations: Sizes, kinds: Sizes
) -> Tensor:
    """[B, LEVELS + 2, RIVALS, K], with no gradient.

    For each filter, that is the share of steps above each level, its mean output where it is the
    largest, and the share where it is the least. `weight` has a column for each of the K contests.
    Its rows are the mix of the D channels, each filter's taps, and each filter's levels. Each
    `GROUP` of contests has one dilation and one kind.
    """
    if len(dilations) != len(kinds) or min(dilations, default=0) < 1:
        raise ValueError(f"each group needs a positive dilation and a kind: {dilations}, {kinds}")
    shape = x.shape[2] + RIVALS * (TAPS + LEVELS), GROUP * len(dilations)
    if weight.shape != shape or (weight.dtype, weight.device) != (x.dtype, x.device):
        raise ValueError(f"weight must be {list(shape)} in {x.dtype} on {x.device}")
    pool = _native if use_cpu_kernel("contest", x) else _reference
    return pool(x.detach(), lengths.long(), weight.detach(), dilations, kinds)


def parts_of(group: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The mix [D, GROUP], the taps [RIVALS, TAPS, GROUP] and the levels [RIVALS, LEVELS, GROUP]."""
    sizes = [RIVALS * TAPS, RIVALS * LEVELS]
    mix, taps, levels = group.split([len(group) - sum(sizes), *sizes])
    return mix, taps.unflatten(0, (RIVALS, -1)), levels.unflatten(0, (RIVALS, -1))


def _reference(
    x: Tensor, lengths: Tensor, weight: Tensor, dilations: Sizes, kinds: Sizes
) -> Tensor:
    groups = zip(weight.split(GROUP, 1), dilations, kinds, strict=True)
    return torch.cat([_reference_of_group(x, lengths, *group) for group in groups], 3)


def _reference_of_group(
    x: Tensor, lengths: Tensor, group: Tensor, dilation: int, kind: int
) -> Tensor:
    (mix, taps, levels), T, reach = parts_of(group), x.shape[1], TAPS // 2 * dilation
    steps, ends = torch.arange(T, device=x.device)[:, None], lengths[:, None, None]
    x, real = clean_padding(x - x[:, :1], lengths)
    if kind & DIFFERENCES:
        signal = pad(x.diff(dim=1), (0, 0, 0, 1)).where(steps < ends - 1, 0) @ mix
    else:
        signal = ((x - x.sum(1, keepdim=True) / ends) * real) @ mix
    signal = pad(signal, (0, 0, reach, reach))[:, :, None]
    y = sum(signal.narrow(1, k * dilation, T) * taps[:, k] for k in range(TAPS))

    trimmed = (ends > 2 * reach + 1) * (reach if kind & TRIMS else 0)
    counts = ((steps >= trimmed) & (steps < ends - trimmed)).to(x.dtype)
    share = (counts / counts.sum(1, keepdim=True))[..., None]

    def mean(values: Tensor) -> Tensor:
        return (share * values).sum(1, keepdim=True)

    assert isinstance(y, Tensor)
    sizes = mean(y.abs()) + LEAST_SIZE
    size = sizes.mean(2, keepdim=True)
    above = [(STEEPNESS * (y / sizes - level) + 0.5).clamp(0, 1) for level in levels.unbind(1)]
    wins = (1 - STEEPNESS * (y.amax(2, keepdim=True) - y) / size).clamp(0, 1) * y.relu() / size
    loses = (1 - STEEPNESS * (y - y.amin(2, keepdim=True)) / size).clamp(0, 1)
    return torch.cat([mean(values) for values in (*above, wins, loses)], 1)


def _empty(x: Tensor, lengths: Tensor, weight: Tensor, *_: Sizes) -> Tensor:
    return x.new_empty((x.shape[0], LEVELS + 2, RIVALS, weight.shape[1]))


def _launch(x: Tensor, lengths: Tensor, weight: Tensor, *lists: Sizes) -> Tensor:
    return pool_into(_empty(x, lengths, weight), "pool_contests", x, lengths, weight, *lists)


_native = define(
    "pool_contests(Tensor x, Tensor lengths, Tensor weight, int[] dilations, int[] kinds)"
    " -> Tensor",
    _launch,
    _empty,
    per_sample=(0, 1),
)
