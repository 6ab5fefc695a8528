"""Measures each sequence of a padded batch against itself, so that its units do not matter."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from fastcl._devices import in_float64
from fastcl.ops._lengths import clean_padding

# As in csrc/cpu/standardize.h.
SMALLEST, LARGEST = 1e-30, 1e30  # the range of sizes that are told apart
ROUNDING = 1e-13  # A channel that varies by less than this share of its mean is constant.
SMOOTHEST = 3e-3  # It is added to each roughness, before the logarithm.
LEAST_SWING = 0.25  # The deviation that `together` keeps, beside an offset of any size.
LAGS = 1, 4, 16

# The rows of the summary. Deviations, roughness and sizes are logarithms.
MEAN, DEVIATION, ROUGHNESS, EXTREMES, SIZES = 0, 1, slice(2, 5), slice(5, 7), slice(7, 10)
RELATIVE_MEAN, RELATIVE_POWER = 10, 11  # as shares of what all channels have
SUMMARY_ROWS = 12


class Standardized(NamedTuple):
    """Three signals [B, T, D] in float32, with zeros for padding, and a summary [B, 12, D]."""

    apart: Tensor  # each channel at a mean of 0 and a deviation of 1
    differences: Tensor  # those from step to step, with each channel's at a size of 1
    together: Tensor  # all channels by one factor, so that they keep their levels and proportions
    summary: Tensor  # in the precision of the input


def standardize(x: Tensor, lengths: Tensor) -> Standardized:
    """`x` is in float32 or float64, and `lengths` are as `checked_lengths` gives them."""
    exact = in_float64(x.detach()).clamp(-LARGEST, LARGEST)
    lengths = lengths.to(exact.device)
    counts = lengths[:, None, None]

    first = exact[:, :1]
    shifted, real = clean_padding(exact - first, lengths)
    shift = shifted.sum(1, keepdim=True) / counts
    mean, centred = first + shift, (shifted - shift) * real
    deviation = _root_mean_square(centred, counts)
    floor = ROUNDING * mean.abs() + SMALLEST
    apart = centred * torch.where(deviation > floor, 1 / deviation, 0)
    deviation = deviation.maximum(floor)

    differences = pad(apart.diff(dim=1) * real[:, 1:], (0, 0, 0, 1))
    differences = differences / _root_mean_square(differences, counts).clamp(min=SMALLEST)

    variance = deviation.square().mean(2, keepdim=True)
    power = mean.square().mean(2, keepdim=True) + variance
    gain = (1 / power + LEAST_SWING**2 / variance).sqrt()
    level = mean / power.sqrt()
    together = (level + apart * deviation * gain) * real

    extremes = torch.stack([apart.amin(1), apart.amax(1)], 1)
    marks = mean + pad(extremes, (0, 0, 0, 1)) * deviation
    rows = [
        mean,
        deviation.log(),
        *(_roughness(apart, real, counts, lag) for lag in LAGS),
        extremes,
        torch.hypot(marks, deviation / 2).log(),
        level,
        level.square() + deviation.square() / power,
    ]
    results = apart.float(), differences.float(), together.float(), torch.cat(rows, 1).to(x.dtype)
    return Standardized(*(result.to(x.device) for result in results))


def _root_mean_square(values: Tensor, counts: Tensor) -> Tensor:
    return (values.square().sum(1, keepdim=True) / counts).sqrt()


def _roughness(apart: Tensor, real: Tensor, counts: Tensor, lag: int) -> Tensor:
    """How far a channel moves in `lag` steps, or in half of a shorter sequence."""
    lags = (counts // 2).clamp(0, lag)
    earlier = torch.arange(apart.shape[1], device=apart.device)[:, None] - lags
    moves = (apart - apart.gather(1, earlier.clamp(min=0).expand_as(apart))).abs()
    total = (moves * (real & (earlier >= 0))).sum(1, keepdim=True)
    return (total / (counts - lags) + SMOOTHEST).log()
