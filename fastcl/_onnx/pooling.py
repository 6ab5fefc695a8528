"""The pooled convolutions and contests of `fastcl.ops`, with the steps last, as `Conv` has them."""

import math

import torch
from torch import Tensor

from fastcl._onnx.graph import Graph, Steps
from fastcl.analytic.features.contests import UNDER_ROOT, Contests
from fastcl.ops import _contests as contests
from fastcl.ops._convolution import GROUP, TAPS, Sizes, groups_of

_LONGEST_POOL = 512  # A longer average takes differences of running totals, at no cost per step.


def pool_convolutions(
    g: Graph, steps: Steps, x: str, weight: Tensor, dilations: Sizes, windows: Sizes
) -> str:
    """[B, 2, THRESHOLDS, K], from an `x` with zeros for padding."""
    counts = g.Unsqueeze(steps.counts, [2])
    share = steps.cleaned(g.Div(1.0, counts))
    positions = g.Sub(g.Div(g.Add(g.Mul(steps.indices, 2.0), 1.0), counts), 1.0)
    pools = g.Unsqueeze(g.Concat(share, g.Mul(share, positions), axis=2), [1])  # [B, 1, T, 2]
    parts = []
    for group, dilation, window in zip(groups_of(weight), dilations, windows, strict=True):
        mix, taps, slack, slopes, offsets = group
        averages = steps.cleaned(_moving_average(g, x, window))
        mixed = g.Transpose(g.MatMul(averages, mix), perm=[0, 2, 1])
        margins = 2 * [TAPS // 2 * dilation]
        y = g.Conv(mixed, taps.T[:, None], group=GROUP, dilations=[dilation], pads=margins)
        y = g.Min(y, g.Add(g.Gather(y, torch.arange(GROUP) ^ 1, axis=1), slack.T))
        above = g.Add(g.Mul(g.Unsqueeze(y, [1]), slopes[..., None]), offsets[..., None])
        parts.append(g.MatMul(g.Clip(above, 0.0, 1.0), pools))
    return g.Transpose(g.Concat(*parts, axis=2), perm=[0, 3, 1, 2])


def pool_contests(
    g: Graph, steps: Steps, x: str, weight: Tensor, dilations: Sizes, kinds: Sizes
) -> str:
    """[B, LEVELS + 2, RIVALS, K]."""
    ends = g.Unsqueeze(steps.counts, [2])
    x = steps.cleaned(g.Sub(x, g.Slice(x, [0], [1], [1])))
    centred = steps.cleaned(g.Sub(x, g.Div(g.ReduceSum(x, [1]), ends)))
    differences = steps.differences(x)
    parts = []
    for group, dilation, kind in zip(weight.split(GROUP, 1), dilations, kinds, strict=True):
        (mix, taps, levels), reach = contests.parts_of(group), TAPS // 2 * dilation
        signal = g.MatMul(differences if kind & contests.DIFFERENCES else centred, mix)
        kernels = taps.permute(2, 0, 1).reshape(-1, 1, TAPS)
        signal = g.Transpose(signal, perm=[0, 2, 1])
        y = g.Conv(signal, kernels, group=GROUP, dilations=[dilation], pads=2 * [reach])
        y = g.Reshape(y, [0, GROUP, contests.RIVALS, -1])

        margin = float(reach) if kind & contests.TRIMS else 0.0
        trimmed = g.Where(g.Greater(ends, 2.0 * reach + 1), margin, 0.0)
        is_inside = g.And(
            g.GreaterOrEqual(steps.indices, trimmed), g.Less(steps.indices, g.Sub(ends, trimmed))
        )
        counts = g.like(is_inside, ends)
        share = g.Unsqueeze(g.Div(counts, g.ReduceSum(counts, [1])), [1])  # [B, 1, T, 1]
        parts.append(_contested(g, y, share, levels))
    return g.Transpose(g.Concat(*parts, axis=1), perm=[0, 3, 2, 1])


def contest_columns(g: Graph, steps: Steps, x: str, weights: Contests) -> str:
    """The wins and the losses are under a root."""
    pooled = pool_contests(g, steps, x, weights.filters, weights.dilations, weights.kinds)
    above, others = g.Split(pooled, [contests.LEVELS, 2], axis=1, outputs=2)
    return g.Flatten(g.Concat(above, g.Sqrt(g.Add(others, UNDER_ROOT)), axis=1))


def outline(g: Graph, steps: Steps, x: str, terms: int) -> str:
    """The first terms of each channel's cosine transform, [B, terms * D]."""
    counts = g.Unsqueeze(steps.counts, [2])
    speeds = g.Div(math.pi * torch.arange(terms, dtype=torch.float32), counts)
    basis = g.Transpose(g.Cos(g.Mul(speeds, g.Add(steps.indices, 0.5))), perm=[0, 2, 1])
    return g.Flatten(g.Div(g.MatMul(basis, x), counts))


def _moving_average(g: Graph, x: str, window: int) -> str:
    if window == 1:
        return x
    before, after = window // 2, window - window // 2 - 1
    if window <= _LONGEST_POOL:
        padded = g.Transpose(g.Pad(x, [0, before, 0, 0, after, 0]), perm=[0, 2, 1])
        return g.Transpose(g.AveragePool(padded, kernel_shape=[window]), perm=[0, 2, 1])
    totals = g.CumSum(g.Pad(x, [0, before + 1, 0, 0, after, 0]), 1)
    sums = g.Sub(g.Slice(totals, [window], [2**62], [1]), g.Slice(totals, [0], [-window], [1]))
    return g.Div(sums, float(window))


def _contested(g: Graph, y: str, share: str, levels: Tensor) -> str:
    """From outputs [B, GROUP, RIVALS, T] to [B, GROUP, RIVALS, LEVELS + 2]."""

    def ramp(margin: str, start: float) -> str:
        return g.HardSigmoid(margin, alpha=contests.STEEPNESS, beta=start)

    sizes = g.Add(g.MatMul(g.Abs(y), share), contests.LEAST_SIZE)
    by_own, by_common = g.Div(y, sizes), g.Div(y, g.ReduceMean(sizes, axes=[2]))
    above = [ramp(g.Sub(by_own, level.T[..., None]), 0.5) for level in levels.unbind(1)]
    wins = g.Mul(ramp(g.Sub(by_common, g.ReduceMax(by_common, axes=[2])), 1.0), g.Relu(by_common))
    loses = ramp(g.Sub(g.ReduceMin(by_common, axes=[2]), by_common), 1.0)
    return g.Concat(*(g.MatMul(values, share) for values in (*above, wins, loses)), axis=3)
