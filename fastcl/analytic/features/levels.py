"""Random waves of what standardising takes from a sequence: its levels, sizes and length.

They read logarithms and directions, so other units shift the waves and change nothing else.
"""

import dataclasses
import math
from typing import Self

import numpy as np
import torch
from torch import Tensor

from fastcl.analytic.features import standardize as summary_rows
from fastcl.analytic.features.base import Random, Weights, coarse, waves_of

SPREADS = slice(summary_rows.DEVIATION, summary_rows.SIZES.stop)  # the rows that enter as they are

# Chosen with bench/validation.py.
_SLOWEST, _QUICKEST, _HEIGHT_BY_SPEED = 0.25, 4.0, -0.3
_LONGEST_RUN = 12


@dataclasses.dataclass(frozen=True, eq=False)
class Levels(Weights):
    """A wave's angle is a random mix of the summary, plus the direction of the channels' means.

    That direction is within a run of neighbouring channels, such as the axes of one sensor.
    """

    mixes: Tensor  # [the numbers in SPREADS, and the logarithm of the length; waves]
    directions: Tensor  # [D, waves]
    runs: Tensor  # [D, waves]: 1 for the channels of each wave's run
    heights: Tensor  # [waves]

    @classmethod
    def drawn(cls, random: Random, channels: int, width: int) -> Self:
        count = math.ceil(width / 2)
        speeds = np.geomspace(_SLOWEST, _QUICKEST, count)

        def some(share: float) -> np.ndarray:
            return random.rand(count) < share

        sizes_of_runs = random.randint(min(channels, 2), min(channels, _LONGEST_RUN) + 1, count)
        places = np.arange(channels)[:, None] - random.randint(channels - sizes_of_runs + 1)
        runs = (places >= 0) & (places < sizes_of_runs)
        directions = 2.5 * speeds * some(0.8) * runs * random.randn(channels, count)

        heed = np.zeros((summary_rows.SUMMARY_ROWS, 1, count))
        of_spreads = 0.6 * np.sqrt(speeds / (6 * channels)) * some(0.75)
        heed[summary_rows.DEVIATION] = of_spreads
        heed[summary_rows.ROUGHNESS] = 2 * of_spreads
        heed[summary_rows.EXTREMES] = 0.5 * of_spreads
        heed[summary_rows.SIZES] = 1.5 * speeds / math.sqrt(3 * channels) * some(0.4)
        mixes = heed[SPREADS] * random.randn(len(heed[SPREADS]), channels, count)
        mixes = np.concatenate([*mixes, 0.5 * random.randn(1, count)])

        heights = coarse(speeds**_HEIGHT_BY_SPEED).float()
        return cls(coarse(mixes), coarse(directions), coarse(runs), heights)

    @property
    def width(self) -> int:
        return 2 * len(self.heights)

    def __call__(self, summary: Tensor, log_lengths: Tensor) -> Tensor:
        """From the summary [B, 12, D] of `standardize`, and [B, 1]."""
        along = summary[:, summary_rows.RELATIVE_MEAN] @ self.directions
        powers = (summary[:, summary_rows.RELATIVE_POWER] + summary_rows.SMALLEST) @ self.runs
        spreads = torch.cat([summary[:, SPREADS].flatten(1), log_lengths], 1)
        angles = torch.addmm(along * powers.rsqrt(), spreads, self.mixes)
        return waves_of(angles.float(), self.heights)
