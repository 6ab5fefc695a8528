"""All features of a vector. An embedding lives on its direction, and a table on its columns."""

import dataclasses
import math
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
    coarse,
    plain_head,
    ranges_of,
    waves_of,
)
from fastcl.analytic.features.standardize import LARGEST, SMALLEST

NEGLIGIBLE = 1e-9  # as a share of a vector's length
# Chosen with bench/validation.py, as were the heads' numbers and the sharpness.
_FREQUENCY, _FREQUENCY_OF_LENGTH = 0.9, 0.5
_FEW = 8
_SLOWEST, _QUICKEST, _HEIGHT_BY_SPEED, _MOST_READ = 0.25, 32.0, -0.3, 4


@dataclasses.dataclass(frozen=True, eq=False)
class VectorFeatures(Features):
    """Waves of the direction and length, waves of a few numbers each, and the plain numbers."""

    kind = "vectors"
    sharpness = Sharpness(1.6, 0.31, by_classes=0.57, by_classes_if_few=1.03, by_best_if_few=-0.48)
    precision = torch.float64  # So that no answer depends on the size of its batch.
    directions: Tensor  # [D + 1, waves], whose last row is for the logarithm of the length
    picks: Tensor  # [_MOST_READ, waves]: the numbers that each wave of the second kind reads
    of_logs: Tensor  # the same shape: its weights on their logarithms
    of_signs: Tensor  # and on their signs
    heights: Tensor

    @classmethod
    def drawn(cls, seed: int, channels: int, count: int) -> Self:
        """The direction has `count` columns, and the logarithms a quarter as many."""
        random = Random(seed)
        directions = random.randn(channels + 1, math.ceil(count / 2))
        directions[:-1] *= _FREQUENCY
        directions[-1] *= _FREQUENCY_OF_LENGTH

        shape = _MOST_READ, math.ceil(count / 8)
        read = np.floor((_MOST_READ + 1) ** random.rand(shape[1]))
        heed = (np.arange(_MOST_READ)[:, None] < read) / np.sqrt(read)
        speeds = np.geomspace(_SLOWEST, _QUICKEST, shape[1])
        return cls(
            channels,
            coarse(directions),
            torch.from_numpy(random.randint(channels, size=shape).astype(np.int64)),
            coarse(heed * speeds * random.randn(*shape)),
            coarse(heed * random.randn(*shape)),
            coarse(speeds**_HEIGHT_BY_SPEED),
        )

    @property
    def plain_width(self) -> int:
        return min(self.channels, MOST_PLAIN_COLUMNS)

    @cached_property
    def heads(self) -> tuple[Head, ...]:
        widths = 2 * self.directions.shape[1], 2 * len(self.heights), self.plain_width
        direction, logs, plain = ranges_of(*widths)
        return (
            Head(direction, prior=1.0, ridge=0.1, few=_FEW),
            Head(logs, prior=0.2, ridge=0.3, few=_FEW),
            plain_head(plain, prior=0.6)._replace(few=_FEW),
        )

    def __call__(self, x: Tensor, lengths: Tensor) -> Columns:
        x = x[:, 0].clamp(-LARGEST, LARGEST)
        length = torch.linalg.vector_norm(x, dim=1, keepdim=True) + SMALLEST
        unit = x / length
        of_direction = torch.cat([unit, length.log()], 1) @ self.directions

        logs = (unit.abs() + NEGLIGIBLE).log() + length.log()
        of_numbers = logs[:, self.picks] * self.of_logs + unit.sign()[:, self.picks] * self.of_signs
        columns = [
            of_direction.cos(),
            of_direction.sin(),
            waves_of(of_numbers.sum(1), self.heights),
            x[:, : self.plain_width],
        ]
        return Columns(torch.cat(columns, 1), columns[-1])

    def resolution(self, head: Head, means: Tensor) -> Tensor:
        return (
            torch.full_like(means, SMALLEST) if head.any_size else super().resolution(head, means)
        )
