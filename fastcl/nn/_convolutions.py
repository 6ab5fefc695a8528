"""Turns a sequence into one vector of random features, through weights that never learn.

Three features in four are thresholds on random dilated convolutions, after MiniRocket and
MultiRocket. Each tells how often its pattern occurs, and whether early or late. The rest are random
waves of the sequence's outline, which approximate a Gaussian kernel between whole sequences. Each
gives a cosine and a sine. So there are two columns for every feature.
"""

import math
from collections.abc import Mapping
from functools import lru_cache, partial

import torch
from torch import Tensor
from torch.nn.functional import normalize

from fastcl.nn._by_length import by_length
from fastcl.ops._convolution import GROUP, TAPS, THRESHOLDS, pool_convolutions
from fastcl.ops._lengths import clean_padding
from fastcl.ops._library import is_eager

Weights = Mapping[str, Tensor]
Spans = list[list[int]]

_LARGEST_OUTLINE = 1024  # numbers, over all channels
_KEPT_STEPS = 2**14
# From the first wave to the last. All were chosen on validation data.
FREQUENCIES, TERMS, _OUTLINE_WEIGHT = (0.3, 4.0), (16, 4), 1.5


def blank(
    input_size: int, features: int, generator: torch.Generator | None = None
) -> dict[str, Tensor]:
    """A seed, and placeholders for what the first task sets."""
    waves = features // 4
    groups = math.ceil((features - waves) / (GROUP * THRESHOLDS))
    terms = max(min(max(TERMS), _LARGEST_OUTLINE // input_size), 1)
    shapes = {
        "filters": (input_size + TAPS + 1 + 2 * THRESHOLDS, GROUP * groups),
        "share_centre": (2, features - waves),
        "share_scale": (2, features - waves),
        "waves": (terms, input_size, waves),
    }
    return {
        "seed": torch.randint(2**31, (), generator=generator),
        "input_centre": torch.zeros(input_size, dtype=torch.float64),
        "input_spread": torch.ones(input_size, dtype=torch.float64),
        "spans": torch.ones(2, groups, dtype=torch.int64),  # the dilations and the windows
        **{name: torch.zeros(shape, dtype=torch.float32) for name, shape in shapes.items()},
    }


class ConvolutionFeatures:
    """`weights`, made ready for use on one device. Everything runs in float32."""

    ridge = 0.003

    def __init__(self, weights: Weights, device: torch.device) -> None:
        self.device = device
        self._centre, self._spread = weights["input_centre"], 2 * weights["input_spread"]
        self._spans = weights["spans"].tolist()
        self._filters, self._share_centre, self._share_scale, self._waves = (
            weights[name].to(device) for name in ("filters", "share_centre", "share_scale", "waves")
        )
        self._heights = wave_heights(self._waves.shape[2]).to(device)

    @property
    def width(self) -> int:
        return self._share_centre.numel() + 2 * self._waves.shape[2]

    def __call__(self, x: Tensor, lengths: Tensor) -> Tensor:
        """Features [B, 2F] of unit length, so that a strange sequence cannot get large scores."""
        return by_length(self._features, x, lengths)

    def scaled(self, x: Tensor) -> Tensor:
        x = x.to(torch.promote_types(x.dtype, torch.float32))
        return ((x - self._centre.to(x)) / self._spread.to(x)).asinh().float()

    def _features(self, x: Tensor, lengths: Tensor) -> Tensor:
        x = self.scaled(x)
        shares = shares_of(x, lengths, self._filters, self._spans, self._share_centre.shape[1])
        angles = outline_of(x, lengths, len(self._waves)).flatten(1) @ self._waves.flatten(0, 1)
        waves = torch.cat([angles.cos(), angles.sin()], 1) * self._heights
        shares = ((shares - self._share_centre) * self._share_scale).flatten(1)
        return normalize(torch.cat([shares, waves], 1))


def shares_of(x: Tensor, lengths: Tensor, filters: Tensor, spans: Spans, count: int) -> Tensor:
    """[B, 2, count]."""
    return pool_convolutions(x, lengths, filters, *spans).flatten(2)[..., :count]


def outline_of(x: Tensor, lengths: Tensor, terms: int) -> Tensor:
    """The first terms of each channel's cosine transform, [B, terms, D]."""
    if is_eager() and x.is_cpu and min(lengths.tolist(), default=0) == x.shape[1] <= _KEPT_STEPS:
        return _kept_cosines(x.shape[1], terms, x.dtype) @ x
    return _cosines(lengths.to(x.dtype), x.shape[1], terms) @ clean_padding(x, lengths)[0]


def _cosines(lengths: Tensor, steps: int, terms: int) -> Tensor:
    """[B, terms, steps]."""
    indices = partial(torch.arange, device=lengths.device, dtype=lengths.dtype)
    counts = lengths[:, None, None]
    return (math.pi * indices(terms)[:, None] / counts * (indices(steps) + 0.5)).cos_().div_(counts)


@lru_cache(maxsize=8)
def _kept_cosines(steps: int, terms: int, dtype: torch.dtype) -> Tensor:
    """Windows of one length share them."""
    return _cosines(torch.tensor([steps], dtype=dtype, device="cpu"), steps, terms)[0]


def wave_heights(count: int) -> Tensor:
    """Quick waves are low, so they count only where there are many samples to fit them.

    The first wave is flat, and its cosine is the classifier's intercept.
    """
    heights = spaced(FREQUENCIES, count) ** -1.5
    heights = _OUTLINE_WEIGHT * heights / heights.norm()
    heights[:1] = 1
    return heights.repeat(2)


def spaced(ends: tuple[float, float], count: int) -> Tensor:
    first, last = map(math.log10, ends)
    return torch.logspace(first, last, count, dtype=torch.float32, device="cpu")
