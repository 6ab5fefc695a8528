"""Labelled images."""

import dataclasses
from typing import Self

from torch import Tensor

from fastcl.data.samples import SampleSet


@dataclasses.dataclass(frozen=True, eq=False)
class Images(SampleSet):
    """Labelled images. As a `Dataset`, it gives `(x, y)`, with `x` as `[C, H, W]` in 0..1.

    Args:
        pixels: Bytes, [N, C, H, W].
        labels: [N], counted from 0.

    Example:
        >>> import torch
        >>> Images(torch.full((1, 1, 1, 2), 255, dtype=torch.uint8), torch.tensor([0]))[0][0]
        tensor([[[1., 1.]]])
    """

    pixels: Tensor  # [N, C, H, W], uint8
    labels: Tensor

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        return self.pixels[index] / 255, int(self.labels[index])

    def describe(self) -> str:
        channels, height, width = self.pixels.shape[1:]
        return f"{len(self):,} images of {height} x {width} pixels and {channels} channels"

    def take(self, indices: Tensor) -> Self:
        return type(self)(self.pixels[indices], self.labels[indices])

    def batch(self, indices: Tensor) -> tuple[Tensor, Tensor]:
        return self.pixels[indices] / 255, self.labels[indices]
