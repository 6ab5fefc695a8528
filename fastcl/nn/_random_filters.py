"""Draws the weights of `ConvolutionFeatures`, to suit a sample of the first task."""

import math
from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor

from fastcl._devices import cpu_by_default
from fastcl._ranks import Ranks
from fastcl.nn._convolutions import (
    FREQUENCIES,
    TERMS,
    ConvolutionFeatures,
    Spans,
    Weights,
    outline_of,
    shares_of,
    spaced,
)
from fastcl.ops._convolution import GROUP, TAPS, THRESHOLDS, capped, running_totals
from fastcl.ops._lengths import clean_padding

_SEQUENCES, _STEPS = 256, 4096  # of the sample
# These, and the shares of each kind of filter, were chosen on validation data.
_MOST_CHANNELS, _STEEPNESS, _STEEPEST, _POSITION_WEIGHT = 9, 25, 3e4, 0.7
_ENOUGH_STEPS = 32


def calibrated(
    weights: Weights, batches: Iterable[tuple[Tensor, Tensor]], ranks: Ranks
) -> dict[str, Tensor]:
    """From the first task's `(x, lengths)`. The scaling of the input must have been set."""
    scaled = ConvolutionFeatures(weights, torch.device("cpu")).scaled
    own = ranks.together(lambda: _sample((scaled(x.cpu()), n.cpu()) for x, n in batches))
    sample = [x for _, x in _first(part for parts in ranks.gather(own) for part in parts)]
    with cpu_by_default():
        return _drawn(weights, sample)


def _drawn(weights: Weights, sample: list[Tensor]) -> dict[str, Tensor]:
    sample = sample or [torch.zeros(1, len(weights["input_centre"]), dtype=torch.float32)]
    generator = torch.Generator().manual_seed(int(weights["seed"]))

    lengths = torch.tensor([len(x) for x in sample])
    usual = int(lengths.median())
    spans = _spans(usual, weights["spans"].shape[1])
    filters = _filters(torch.cat(sample), lengths, spans, generator)

    count, terms = weights["share_centre"].shape[1], len(weights["waves"])
    alone = [(x[None], length[None]) for x, length in zip(sample, lengths, strict=True)]
    shares = torch.cat([shares_of(*own, filters, spans, count) for own in alone])
    outlines = torch.cat([outline_of(*own, terms) for own in alone])
    trust = min(usual / _ENOUGH_STEPS, 1) ** 0.5  # A share of a few steps is mostly noise.
    return {
        **weights,
        "spans": torch.tensor(spans),
        "filters": filters,
        "share_centre": shares.mean(0),
        "share_scale": trust * _share_scale(shares.std(0, correction=0)),
        "waves": _waves(outlines, usual, weights["waves"].shape[2], generator),
    }


def _sample(batches: Iterable[tuple[Tensor, Tensor]]) -> list[tuple[float, Tensor]]:
    """Each sequence draws its lot from its own values, so order and batching change nothing."""
    kept: list[tuple[float, Tensor]] = []
    for x, lengths in batches:
        x = clean_padding(x, lengths)[0]
        lots = (100 * (x + x.square()).sum((1, 2), dtype=torch.float64) / lengths).frac().abs()
        rows = lots.argsort()[:_SEQUENCES].tolist()
        kept = _first(kept + [(float(lots[row]), x[row, : lengths[row]].clone()) for row in rows])
    return kept


def _first(lots: Iterable[tuple[float, Tensor]]) -> list[tuple[float, Tensor]]:
    return sorted(lots, key=lambda own: own[0])[:_SEQUENCES]


def _spans(usual: int, groups: int) -> Spans:
    """Most filters average over the gaps between their taps, and so ignore finer detail."""
    gaps = [max(usual / 8, 1) ** ((group + 0.5) / groups) for group in range(groups)]
    windows = [round(1.5 * gap + 0.5) if group % 3 else 1 for group, gap in enumerate(gaps)]
    return [[int(gap) for gap in gaps], windows]


def _filters(frames: Tensor, lengths: Tensor, spans: Spans, generator: torch.Generator) -> Tensor:
    D, K = frames.shape[1], GROUP * len(spans[0])

    def uniform(*shape: int) -> Tensor:
        return torch.rand(shape, generator=generator, dtype=torch.float32)

    def normal(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, dtype=torch.float32)

    channels = ((min(D, _MOST_CHANNELS) + 1) ** uniform(K)).floor()
    mix = normal(D, K).sign() * (uniform(D, K).argsort(0) < channels)
    taps = normal(TAPS, K)
    taps = torch.where(uniform(K) < 0.5, taps.cumsum(0), taps)  # Half are smooth.
    # Most ignore the level of the signal.
    taps = taps - taps.mean(0) + 0.3 * normal(K) * (uniform(K) < 0.25)

    outputs = _outputs(frames, lengths, mix, taps, spans)
    # A filter that reads only constant channels gets gentle thresholds, in case they come alive.
    is_idle = (sizes := outputs.abs().mean(0)) < 1e-6
    sizes = sizes.clamp(min=1e-3).masked_fill(is_idle, 1)
    # Every other filter answers only where its neighbour does.
    slack = torch.tensor([0, math.inf], dtype=torch.float32).repeat(K // 2)
    ranked = np.sort(capped(outputs / sizes, slack).T.contiguous().numpy())  # quicker than torch
    quantiles = (torch.arange(THRESHOLDS)[:, None] + uniform(THRESHOLDS, K)) / THRESHOLDS
    places = (quantiles * (_STEPS - 1)).long()
    thresholds = torch.from_numpy(ranked).T.gather(0, places)
    thresholds = thresholds.where(~is_idle, (quantiles - 0.5) + 0.1 * (quantiles - 0.5).sign())
    # Near 0, a steeper ramp would let rounding move a flat stretch of signal across it.
    slopes = (_STEEPNESS / thresholds.abs()).clamp(max=_STEEPEST)
    return torch.cat([mix, taps / sizes, slack[None], slopes, 0.5 - slopes * thresholds])


def _outputs(frames: Tensor, lengths: Tensor, mix: Tensor, taps: Tensor, spans: Spans) -> Tensor:
    """Each filter's output at `_STEPS` places, which the sequences share equally: [_STEPS, K]."""
    places = torch.arange(_STEPS)
    owners = places % len(lengths)
    starts, lengths = (lengths.cumsum(0) - lengths)[owners, None], lengths[owners, None]
    centres = places[:, None] * lengths // _STEPS
    totals, parts = running_totals(frames), []
    for dilation, window, own_mix, own_taps in zip(
        *spans, mix.split(GROUP, 1), taps.split(GROUP, 1), strict=True
    ):
        steps = centres + dilation * (torch.arange(TAPS) - TAPS // 2)
        first, last = (
            starts + (steps - window // 2 + shift).clamp(min=0).minimum(lengths)
            for shift in (0, window)
        )
        last = last.where((steps >= 0) & (steps < lengths), first)
        averages = (totals[last] - totals[first]).float().flatten(1) / window
        parts.append(averages @ (own_taps[:, None] * own_mix).flatten(0, 1))
    return torch.cat(parts, 1)


def _share_scale(deviation: Tensor) -> Tensor:
    """Quiet features are not blown up to the size of the others, nor is a task with no variety."""
    deviation = deviation + 1e-3
    scale = torch.tensor([[1], [_POSITION_WEIGHT]]) / (deviation + 0.5 * deviation.mean())
    return (scale / (scale * deviation).norm()).float()


def _waves(outlines: Tensor, usual: int, count: int, generator: torch.Generator) -> Tensor:
    """[terms, D, count]. The quicker a wave, the fewer terms of the outline it reads."""
    _, terms, D = outlines.shape
    order = torch.arange(1, terms + 1, dtype=torch.float32)[:, None, None]
    heed = (order <= spaced(TERMS, count).round().clamp(max=usual)) / order.sqrt()
    variances = outlines.var(0, correction=0)[..., None]
    radii = (heed.square() * variances).sum((0, 1)).sqrt().clamp(min=0.05)
    directions = torch.randn(terms, D, count, generator=generator, dtype=torch.float32)
    directions[..., :1] = 0
    return spaced(FREQUENCIES, count) * directions * heed / radii
