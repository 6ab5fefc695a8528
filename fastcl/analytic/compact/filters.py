"""A few of the filters of `Patterns`, each with a dilation and a window of its own."""

import dataclasses
from typing import Self

import torch
from torch import Tensor

from fastcl.analytic.features.base import Weights
from fastcl.analytic.features.shapes import Patterns
from fastcl.ops._convolution import GROUP, TAPS, THRESHOLDS, running_totals
from fastcl.ops._lengths import clean_padding


@dataclasses.dataclass(frozen=True, eq=False)
class Filters(Weights):
    """K filters, and the n columns that read them. A filter follows the one that caps it."""

    mixes: Tensor  # [D, K]
    taps: Tensor  # [TAPS, K]
    dilations: Tensor  # [K]
    windows: Tensor  # [K]
    caps: Tensor  # [K]: the filter whose output it may not exceed, which may be itself
    sources: Tensor  # [n]: each column's filter
    slopes: Tensor  # [n]: of its ramp
    offsets: Tensor  # [n]
    by_position: Tensor  # [n]: whether it weighs each step by its place, from -1 to 1

    @classmethod
    def of(cls, patterns: Patterns, columns: Tensor) -> Self:
        """For these `columns` of the `patterns`."""
        count = patterns.filters.shape[1]
        by_position, thresholds, read = torch.unravel_index(columns, (2, THRESHOLDS, count))
        kept = torch.cat([read, cap_of(read)]).unique().flip(0)
        places = torch.zeros(count, dtype=torch.int64).index_put_((kept,), torch.arange(len(kept)))
        sizes = [TAPS, 1, THRESHOLDS, THRESHOLDS]
        mixes, taps, _, slopes, offsets = patterns.filters.split(
            [len(patterns.filters) - sum(sizes), *sizes]
        )
        return cls(
            mixes[:, kept],
            taps[:, kept],
            torch.tensor(patterns.dilations)[kept // GROUP],
            torch.tensor(patterns.windows)[kept // GROUP],
            places[cap_of(kept)],
            places[read],
            slopes[thresholds, read],
            offsets[thresholds, read],
            by_position.bool(),
        )

    @property
    def width(self) -> int:
        return len(self.sources)

    def __call__(self, x: Tensor, lengths: Tensor) -> Tensor:
        x, real = clean_padding(x, lengths)
        T, counts = x.shape[1], lengths[:, None, None]
        steps = torch.arange(T)[:, None]
        totals, first = running_totals(x @ self.mixes), steps - self.windows // 2
        sums = _at(totals, first + self.windows) - _at(totals, first)
        averages = (sums / self.windows).float() * real

        y = torch.zeros_like(averages)
        for tap, weights in enumerate(self.taps):
            places = steps + (tap - TAPS // 2) * self.dilations
            y.addcmul_(_at(averages, places), weights * ((places >= 0) & (places < T)))
        y = y.minimum(y[..., self.caps])

        above = (y[..., self.sources] * self.slopes + self.offsets).clamp_(0, 1)
        positions = torch.where(self.by_position, (2 * steps + 1) / counts - 1, 1)
        return (above * positions * real).sum(1) / counts[:, 0]


def cap_of(filters: Tensor) -> Tensor:
    """Among `Patterns`, an even filter is capped by the next, and an odd one is free."""
    return filters | 1


def _at(values: Tensor, steps: Tensor) -> Tensor:
    """Of `values` [B, T, K] at each filter's own `steps`, or at the nearest end."""
    return values.gather(1, steps.clamp(0, values.shape[1] - 1).expand(len(values), -1, -1))
