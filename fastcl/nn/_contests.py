"""Features of a sequence's shape that need no data: they are the same at any level and scale."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor

from fastcl.ops._contests import DIFFERENCES, LEVELS, RIVALS, TRIMS, pool_contests
from fastcl.ops._convolution import GROUP, TAPS

# All were chosen on validation data.
_GROUPS_PER_FEATURE, _MOST_CHANNELS, _LEVEL_SPREAD = 6 / 2000, 9, 1.25
_KINDS = 0, DIFFERENCES | TRIMS, DIFFERENCES, TRIMS
UNDER_ROOT = 1e-3  # A root is too steep at zero.


def drawn(
    channels: int, length: int, features: int, generator: torch.Generator
) -> dict[str, Tensor]:
    """The weights for sequences of about this length."""
    groups = math.ceil(features * _GROUPS_PER_FEATURE)
    K = GROUP * groups

    def uniform(*shape: int) -> Tensor:
        return torch.rand(*shape, K, generator=generator, dtype=torch.float32)

    used = ((min(channels, _MOST_CHANNELS) + 1) ** uniform(1)).floor()
    mix = (uniform(channels) - 0.5).sign() * (uniform(channels).argsort(0) < used)
    taps = torch.randn(RIVALS, TAPS, K, generator=generator, dtype=torch.float32)
    taps = taps - taps.mean(1, keepdim=True)
    taps = taps / taps.abs().sum(1, keepdim=True)
    quantiles = (torch.arange(LEVELS)[:, None] + uniform(RIVALS, LEVELS)) / LEVELS
    levels = _LEVEL_SPREAD * torch.special.ndtri(quantiles.clamp(1e-3, 1 - 1e-3))
    dilations = [int(max(length / 8, 1) ** ((group + 0.5) / groups)) for group in range(groups)]
    kinds = [_KINDS[group % len(_KINDS)] for group in range(groups)]
    return {
        "contests": torch.cat([mix, taps.flatten(0, 1), levels.flatten(0, 1)]),
        "contest_spans": torch.tensor([dilations, kinds]),
    }


def width_of(contests: Tensor) -> int:
    return (LEVELS + 2) * RIVALS * contests.shape[1]


def contest_features(x: Tensor, lengths: Tensor, weights: Mapping[str, Tensor]) -> Tensor:
    pooled = pool_contests(x, lengths, weights["contests"], *weights["contest_spans"].tolist())
    pooled[:, LEVELS:].add_(UNDER_ROOT).sqrt_()
    return pooled.flatten(1)
