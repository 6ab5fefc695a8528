"""Random filters that compete in groups, after Hydra (Dempster, Schmidt and Webb, 2023).

The columns tell how often each filter is large, how much it wins by, and how often it loses. They
are the same at any level and scale.
"""

import dataclasses
import math
from typing import Self

import numpy as np
import torch
from torch import Tensor

from fastcl.analytic.features.base import Random, Weights, channel_mixes
from fastcl.ops._contests import DIFFERENCES, LEVELS, RIVALS, TRIMS, pool_contests
from fastcl.ops._convolution import GROUP, TAPS

UNDER_ROOT = 1e-3  # A root is too steep at zero.
# Chosen with bench/validation.py.
_LEVEL_SPREAD = 1.25
_KINDS = 0, DIFFERENCES | TRIMS, DIFFERENCES, TRIMS

_COLUMNS_PER_GROUP = GROUP * RIVALS * (LEVELS + 2)


@dataclasses.dataclass(frozen=True, eq=False)
class Contests(Weights):
    filters: Tensor  # as `pool_contests` takes them
    dilations: tuple[int, ...]
    kinds: tuple[int, ...]

    @classmethod
    def drawn(cls, random: Random, channels: int, length: int, width: int) -> Self:
        groups = math.ceil(width / _COLUMNS_PER_GROUP)
        count = GROUP * groups
        taps = random.randn(RIVALS, TAPS, count)
        taps -= taps.mean(1, keepdims=True)
        taps /= np.abs(taps).sum(1, keepdims=True)
        quantiles = (np.arange(LEVELS)[:, None] + random.rand(RIVALS, LEVELS, count)) / LEVELS
        normal = torch.special.ndtri(torch.from_numpy(quantiles.clip(1e-3, 1 - 1e-3))).numpy()
        rows = channel_mixes(random, channels, count), *taps, *(_LEVEL_SPREAD * normal)
        return cls(
            torch.from_numpy(np.concatenate(rows)).float(),
            tuple(int(gap) for gap in gaps_for(length, groups)),
            tuple(_KINDS[group % len(_KINDS)] for group in range(groups)),
        )

    @property
    def width(self) -> int:
        return _COLUMNS_PER_GROUP * len(self.dilations)

    def __call__(self, x: Tensor, lengths: Tensor) -> Tensor:
        pooled = pool_contests(x, lengths, self.filters, self.dilations, self.kinds)
        pooled[:, LEVELS:].add_(UNDER_ROOT).sqrt_()
        return pooled.flatten(1)


def gaps_for(length: int, groups: int) -> list[float]:
    """Between the taps of each group's filters. The widest spans a sequence of this length."""
    widest = max(length / (TAPS - 1), 1)
    return [widest ** ((group + 0.5) / groups) for group in range(groups)]
