"""All features of an encoder's embedding, which lives on its direction.

An encoder rounds otherwise in each batch and on each device. So, unlike those of any vector, these
columns never magnify a small number, and a sample can be unlearned wherever it is encoded again.
"""

import dataclasses
import math
from functools import cached_property
from typing import Self

import torch
from torch import Tensor
from torch.nn.functional import normalize

from fastcl.analytic.features.base import Columns, Features, Head, Random, coarse, ranges_of
from fastcl.analytic.features.vectors import VectorFeatures

# Chosen with bench/encoders.py, as were the heads' numbers.
_FREQUENCY = 1.1
_FEW = 8


@dataclasses.dataclass(frozen=True, eq=False)
class EmbeddingFeatures(Features):
    """Waves of the direction, and the direction itself."""

    kind = "embeddings"
    sharpness = VectorFeatures.sharpness
    precision = torch.float64  # So that no answer depends on the size of its batch.
    directions: Tensor  # [D, waves]

    @classmethod
    def drawn(cls, seed: int, channels: int, count: int) -> Self:
        directions = _FREQUENCY * Random(seed).randn(channels, math.ceil(count / 2))
        return cls(channels, coarse(directions))

    @cached_property
    def heads(self) -> tuple[Head, ...]:
        waves, direction = ranges_of(2 * self.directions.shape[1], self.channels)
        return (
            Head(waves, prior=1.0, ridge=0.01, few=_FEW),
            Head(direction, prior=0.3, ridge=0.8, few=_FEW),
        )

    def __call__(self, x: Tensor, lengths: Tensor) -> Columns:
        unit = normalize(x[:, 0], dim=1)
        angles = unit @ self.directions
        return Columns(torch.cat([angles.cos(), angles.sin(), unit], 1), unit[:, :0])
