"""The convolutions of model format 2 and classifier formats 2 and 3.

Their scaling and thresholds were fitted to the first samples. Three features in four are thresholds
on dilated convolutions, and the rest are waves of the outline. Each gives two columns.
"""

import math

import torch
from torch import Tensor
from torch.nn.functional import normalize

from fastcl.analytic.features.shapes import outline_of
from fastcl.analytic.state import State
from fastcl.ops._convolution import pool_convolutions

_FREQUENCIES, _OUTLINE_WEIGHT = (0.3, 4.0), 1.5


class Convolutions:
    """The weights, made ready for use on one device. Everything runs in float32."""

    ridge = 0.003

    def __init__(self, weights: State, device: torch.device) -> None:
        self.centre, self.spread = weights["input_centre"], 2 * weights["input_spread"]
        self.dilations, self.windows = weights["spans"].tolist()
        self.filters, self.share_centre, self.share_scale, self.waves = (
            weights[name].to(device) for name in ("filters", "share_centre", "share_scale", "waves")
        )
        self.heights = _wave_heights(self.waves.shape[2]).to(device)
        self.width = self.share_centre.numel() + 2 * self.waves.shape[2]

    def __call__(self, x: Tensor, lengths: Tensor) -> Tensor:
        """Features of unit length."""
        x = ((x - self.centre.to(x)) / self.spread.to(x)).asinh().float()
        shares = pool_convolutions(x, lengths, self.filters, self.dilations, self.windows)
        shares = shares.flatten(2)[..., : self.share_centre.shape[1]]
        shares = ((shares - self.share_centre) * self.share_scale).flatten(1)
        angles = outline_of(x, lengths, len(self.waves)).flatten(1) @ self.waves.flatten(0, 1)
        waves = torch.cat([angles.cos(), angles.sin()], 1) * self.heights
        return normalize(torch.cat([shares, waves], 1))


def _wave_heights(count: int) -> Tensor:
    """The first wave is flat, and its cosine was the classifier's intercept."""
    first, last = map(math.log10, _FREQUENCIES)
    heights = torch.logspace(first, last, count, dtype=torch.float32, device="cpu") ** -1.5
    heights = _OUTLINE_WEIGHT * heights / heights.norm()
    heights[:1] = 1
    return heights.repeat(2)
