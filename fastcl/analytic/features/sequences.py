"""All features of a sequence. Each is first measured against itself, by `standardize`."""

import dataclasses
from functools import cached_property
from typing import Self

import numpy as np
import torch
from torch import Tensor

from fastcl.analytic.features.base import (
    MOST_PLAIN_COLUMNS,
    Columns,
    Features,
    Head,
    Random,
    Sharpness,
    plain_head,
    ranges_of,
)
from fastcl.analytic.features.contests import Contests
from fastcl.analytic.features.levels import Levels
from fastcl.analytic.features.shapes import Outline, Patterns, coloured_noise
from fastcl.analytic.features.standardize import ROUGHNESS, SMALLEST, standardize
from fastcl.ops._columns import (
    MOST_TERMS,
    ColumnWeights,
    Filters,
    Waves,
    has_column_kernel,
    sequence_columns,
)

PLAIN_ROWS = ROUGHNESS.stop  # Of the summary: each channel's mean, deviation and roughness.

# Chosen with bench/validation.py, as were the heads' numbers and the sharpness.
_CONTEST_HEADS, _ENOUGH_STEPS = 4, 64
_LOG_RESOLUTION, _LENGTH_RESOLUTION, _MEAN_RESOLUTION = 0.01, 0.1, 0.003


@dataclasses.dataclass(frozen=True, eq=False)
class SequenceFeatures(Features):
    """The columns are in the order of the fields. Plain ones, from the summary, come last."""

    kind = "sequences"
    sharpness = Sharpness(1.15, 0.39, by_classes=1.2, by_classes_if_few=0.44, by_best_if_few=-0.74)
    has_length = True
    length: int  # that the dilations suit
    contests: Contests  # on each channel by itself
    slopes: Patterns  # in the differences from step to step
    patterns: Patterns  # in all channels together, with their levels
    outline: Outline  # of the same
    levels: Levels

    @classmethod
    def drawn(cls, seed: int, channels: int, length: int, count: int) -> Self:
        """There are nearly five columns for each of `count`."""
        random = Random(seed)
        noise = coloured_noise(random, channels, length)
        differences = np.diff(noise, axis=1, append=noise[:, -1:])
        differences /= np.sqrt(np.square(differences).mean(1, keepdims=True))
        return cls(
            channels,
            length,
            Contests.drawn(random, channels, length, round(1.92 * count)),
            Patterns.drawn(random, differences, round(0.75 * count)),
            Patterns.drawn(random, noise, round(0.75 * count)),
            Outline.drawn(random, noise, max(count // 4, 1)),
            Levels.drawn(random, channels, count),
        )

    @property
    def plain_width(self) -> int:
        """Without the last column, which has the length."""
        return min(PLAIN_ROWS * self.channels, MOST_PLAIN_COLUMNS)

    @cached_property
    def heads(self) -> tuple[Head, ...]:
        contests, slopes, shapes, levels, plain = ranges_of(
            self.contests.width,
            self.slopes.width,
            self.patterns.width + self.outline.width,
            self.levels.width,
            self.plain_width + 1,
        )
        # A few steps leave little to compete for.
        share = 3 * min(self.length / _ENOUGH_STEPS, 1) / _CONTEST_HEADS
        return (
            *(
                Head(contests[first::_CONTEST_HEADS], share, ridge=0.02, crowding=0.6, quiet=0.3)
                for first in range(_CONTEST_HEADS)
            ),
            Head(slopes, prior=1.0, ridge=0.02, crowding=0.3, quiet=0.3),
            Head(shapes, prior=0.9, ridge=0.01, crowding=0.05, quiet=0.5),
            Head(levels, prior=1.2, ridge=0.03, lift=1.0),
            plain_head(plain, prior=1.2)._replace(lift=1.0),
        )

    def __call__(self, x: Tensor, lengths: Tensor) -> Columns:
        if has_column_kernel(x) and x.shape[2] == self.channels:
            return Columns(*sequence_columns(x, lengths, self._for_kernel))
        return self.composed(x, lengths)

    def composed(self, x: Tensor, lengths: Tensor) -> Columns:
        """What the kernel computes, from separate ops."""
        apart, differences, together, summary = standardize(x, lengths)
        log_lengths = lengths[:, None].to(x.dtype).log()
        plain = torch.cat([summary.flatten(1)[:, : self.plain_width], log_lengths], 1)
        values = [
            self.contests(apart, lengths),
            self.slopes(differences, lengths),
            self.patterns(together, lengths),
            self.outline(together, lengths),
            self.levels(summary, log_lengths),
            plain.float(),
        ]
        return Columns(torch.cat(values, 1), plain)

    def resolution(self, head: Head, means: Tensor) -> Tensor:
        if not head.any_size:
            return super().resolution(head, means)
        resolution = torch.full_like(means, _LOG_RESOLUTION)
        resolution[..., -1] = _LENGTH_RESOLUTION
        resolution[..., : min(self.channels, self.plain_width)] = SMALLEST
        # A channel's mean is known to a share of its deviation, which the next row has.
        deviations = means[..., self.channels : min(2 * self.channels, self.plain_width)].exp()
        resolution[..., : deviations.shape[-1]] += _MEAN_RESOLUTION * deviations
        return resolution

    @cached_property
    def _for_kernel(self) -> ColumnWeights:
        # The kernel trusts these shapes, and a damaged file could have any. The ops check them.
        one_step = self.levels.runs.new_zeros(1, 1, self.channels)
        self.composed(one_step, one_step.new_ones(1, dtype=torch.int64))
        outline, levels = self.outline, self.levels
        is_sound = outline.directions.shape[1:] == (self.channels, len(outline.heights))
        shapes = {
            levels.directions.shape,
            levels.runs.shape,
            (self.channels, levels.mixes.shape[1]),
        }
        is_sound &= shapes == {(self.channels, len(levels.heights))}
        if not is_sound or len(outline.directions) > MOST_TERMS:
            raise ValueError("the weights of the features do not fit each other")

        def ready(weight: Tensor) -> Tensor:
            return weight.float().contiguous()

        return ColumnWeights(
            self.width,
            len(outline.directions),
            self.plain_width + 1,
            Filters(ready(self.contests.filters), self.contests.dilations, self.contests.kinds),
            Filters(ready(self.slopes.filters), self.slopes.dilations, self.slopes.windows),
            Filters(ready(self.patterns.filters), self.patterns.dilations, self.patterns.windows),
            Waves(ready(outline.directions), ready(outline.heights)),
            Waves(ready(levels.mixes), ready(levels.heights)),
            ready(levels.directions),
            ready(levels.runs),
        )
