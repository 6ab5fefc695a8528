"""Columns that tell what a sequence looks like, and where.

`Patterns` are thresholds on random dilated convolutions, after MiniRocket and MultiRocket. Where
those methods take their thresholds from the training data, these take them from coloured noise.
An `Outline` is random waves of a sequence's slowest cosines.
"""

import dataclasses
import math
from typing import Self

import numpy as np
import torch
from torch import Tensor

from fastcl.analytic.features.base import Array, Random, Weights, channel_mixes, coarse, waves_of
from fastcl.analytic.features.contests import gaps_for
from fastcl.ops._columns import MOST_TERMS
from fastcl.ops._convolution import GROUP, TAPS, THRESHOLDS, capped, pool_convolutions
from fastcl.ops._lengths import clean_padding

# Chosen with bench/validation.py. The pairs run from the first wave of an outline to its last.
_STEEPNESS, _STEEPEST = 25, 3e3
_FREQUENCIES, _TERMS, _OUTLINE_HEIGHT = (0.3, 4.0), (MOST_TERMS, 4), 2.0

_LARGEST_OUTLINE = 1024  # numbers, over all channels
_NOISE_SEQUENCES, _NOISE_VALUES, _NOISE_PLACES = 64, 2**16, 512


@dataclasses.dataclass(frozen=True, eq=False)
class Patterns(Weights):
    """Each threshold gives two columns: how often it is crossed, and whether early or late."""

    filters: Tensor  # as `pool_convolutions` takes them
    dilations: tuple[int, ...]
    windows: tuple[int, ...]

    @classmethod
    def drawn(cls, random: Random, noise: Array, width: int) -> Self:
        """For signals like `noise` [N, T, D]."""
        groups = math.ceil(width / (2 * THRESHOLDS * GROUP))
        count, (_, length, channels) = GROUP * groups, noise.shape
        gaps = gaps_for(length, groups)
        dilations = tuple(int(gap) for gap in gaps)
        # Most filters average over the gaps between their taps, and so ignore finer detail.
        windows = tuple(round(1.5 * gap + 0.5) if at % 3 else 1 for at, gap in enumerate(gaps))

        mixes = channel_mixes(random, channels, count)
        taps = random.randn(TAPS, count)
        taps = np.where(random.rand(count) < 0.5, taps.cumsum(0), taps)  # Half are smooth.
        heeds_level = random.rand(count) < 0.25
        taps = taps - taps.mean(0) + 0.3 * random.randn(count) * heeds_level

        outputs = _outputs(noise, mixes, taps, dilations, windows)
        sizes = np.abs(outputs).mean(0)
        # Every other filter answers only where its neighbour does.
        slack = np.tile([0, math.inf], count // 2)
        outputs = capped(torch.from_numpy(outputs / sizes), torch.from_numpy(slack)).numpy()
        quantiles = (np.arange(THRESHOLDS)[:, None] + random.rand(THRESHOLDS, count)) / THRESHOLDS
        places = (quantiles * len(outputs)).astype(int)
        thresholds = np.take_along_axis(np.sort(outputs.T.copy()).T, places, 0)
        # Near 0, a steeper ramp would let rounding move a flat stretch of signal across it.
        slopes = _STEEPNESS / np.abs(thresholds).clip(_STEEPNESS / _STEEPEST)

        rows = mixes, taps / sizes, slack[None], slopes, 0.5 - slopes * thresholds
        return cls(torch.from_numpy(np.concatenate(rows)).float(), dilations, windows)

    @property
    def width(self) -> int:
        return 2 * THRESHOLDS * self.filters.shape[1]

    def __call__(self, x: Tensor, lengths: Tensor) -> Tensor:
        return pool_convolutions(x, lengths, self.filters, self.dilations, self.windows).flatten(1)


@dataclasses.dataclass(frozen=True, eq=False)
class Outline(Weights):
    directions: Tensor  # [terms, D, waves]
    heights: Tensor  # [waves]

    @classmethod
    def drawn(cls, random: Random, noise: Array, width: int) -> Self:
        """For signals like `noise` [N, T, D]. The quicker a wave, the fewer terms it reads."""
        count, (_, length, channels) = math.ceil(width / 2), noise.shape
        terms = max(min(max(_TERMS), length, _LARGEST_OUTLINE // channels), 1)
        order = np.arange(1, terms + 1)[:, None, None]
        heed = (order <= np.geomspace(*_TERMS, count).round()) / np.sqrt(order)

        outlines = outline_of(torch.from_numpy(noise), torch.tensor([length]), terms).numpy()
        variances = np.square(outlines).mean(0)[..., None]
        radii = np.sqrt((np.square(heed) * variances).sum((0, 1))).clip(0.05)
        frequencies = np.geomspace(*_FREQUENCIES, count)
        directions = random.randn(terms, channels, count) * heed * frequencies / radii

        # Quick waves are low, so they count only where there are many samples to fit them.
        heights = frequencies**-1.5
        heights *= _OUTLINE_HEIGHT / np.linalg.norm(heights)
        return cls(coarse(directions), coarse(heights).float())

    @property
    def width(self) -> int:
        return 2 * len(self.heights)

    def __call__(self, x: Tensor, lengths: Tensor) -> Tensor:
        outline = outline_of(x.to(self.directions.dtype), lengths, len(self.directions))
        angles = outline.flatten(1) @ self.directions.flatten(0, 1)
        return waves_of(angles.float(), self.heights)


def coloured_noise(random: Random, channels: int, length: int) -> Array:
    """[N, T, D], from rough to smooth. It stands in for the signals that are to come."""
    length = max(length, 4)
    count = min(max(_NOISE_VALUES // (length * channels), 4), _NOISE_SEQUENCES)
    bins = np.arange(length // 2 + 1).clip(1)[:, None]
    slopes = np.linspace(1, 2.5, count)[:, None, None]
    knees = (length / 4) ** random.rand(count, 1, 1) ** 2
    phases = np.exp(2j * math.pi * random.rand(count, len(bins), channels))
    noise = np.fft.irfft(phases / (1 + bins / knees) ** slopes, length, 1)
    noise -= noise.mean(1, keepdims=True)
    return noise / noise.std(1, keepdims=True)


def outline_of(x: Tensor, lengths: Tensor, terms: int) -> Tensor:
    """The first terms of each channel's cosine transform, [B, terms, D]."""
    return _cosines(lengths.to(x.dtype), x.shape[1], terms) @ clean_padding(x, lengths)[0]


def _cosines(lengths: Tensor, steps: int, terms: int) -> Tensor:
    """[B, terms, steps]."""
    counts = lengths[:, None, None]
    speeds = math.pi * torch.arange(terms, device=lengths.device)[:, None].to(counts) / counts
    middles = torch.arange(steps, device=lengths.device).to(counts) + 0.5
    return (speeds * middles).cos_().div_(counts)


def _outputs(
    noise: Array, mixes: Array, taps: Array, dilations: tuple[int, ...], windows: tuple[int, ...]
) -> Array:
    """Each filter's output at evenly spread places of the noise, [places, filters]."""
    count, length, _ = noise.shape
    places = np.arange(_NOISE_PLACES)[:, None]
    starts, centres = places % count * (length + 1), places * length // _NOISE_PLACES
    totals = np.pad(noise, ((0, 0), (1, 0), (0, 0))).cumsum(1).reshape(count * (length + 1), -1)
    parts = []
    for group, (dilation, window) in enumerate(zip(dilations, windows, strict=True)):
        steps = centres + dilation * (np.arange(TAPS) - TAPS // 2)
        first = (steps - window // 2).clip(0, length)
        last = (steps - window // 2 + window).clip(0, length)
        last = np.where((steps >= 0) & (steps < length), last, first)
        sums = totals.take(starts + last, 0) - totals.take(starts + first, 0)
        filters = slice(GROUP * group, GROUP * (group + 1))
        kernels = (taps[:, None, filters] * mixes[:, filters] / window).reshape(-1, GROUP)
        # NumPy's own product would wake a second pool of threads.
        parts.append(torch.from_numpy(sums).flatten(1) @ torch.from_numpy(kernels))
    return torch.cat(parts, 1).numpy()
