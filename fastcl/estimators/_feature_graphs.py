"""The random features as ONNX graphs, which follow those of `fastcl.nn` step for step."""

import math
from typing import Any

import torch
from torch import Tensor

from fastcl.estimators._graph import DOUBLE, FLOAT, Graph, Steps, lmn
from fastcl.nn import _reservoir
from fastcl.nn._contests import UNDER_ROOT
from fastcl.nn._convolutions import Weights, wave_heights
from fastcl.nn._features import has_reservoir
from fastcl.ops import _contests as contests
from fastcl.ops._convolution import GROUP, TAPS, groups_of


def cosines(g: Graph, x: str, projection: Any, phases: Tensor) -> str:
    return g.Mul(g.Cos(g.affine(x, projection, phases)), (2 / len(phases)) ** 0.5)


def sequence_features(g: Graph, steps: Steps, x: str, weights: Weights) -> str:
    if has_reservoir(weights):
        return _reservoir_features(g, steps, x, weights)
    centre, spread = weights["input_centre"].float(), 2 * weights["input_spread"].float()
    x = steps.cleaned(g.Asinh(g.Div(g.Sub(x, centre), spread)))
    count = weights["share_centre"].shape[1]
    shares = g.Slice(g.Reshape(_pooled(g, steps, x, weights), [0, 2, -1]), [0], [count], [2])
    shares = g.Mul(g.Sub(shares, weights["share_centre"]), weights["share_scale"])

    waves, counts = weights["waves"], g.Unsqueeze(steps.counts, [2])
    speeds = g.Div(math.pi * torch.arange(len(waves), dtype=torch.float32), counts)
    basis = g.Transpose(g.Cos(g.Mul(speeds, g.Add(steps.indices, 0.5))), perm=[0, 2, 1])
    angles = g.MatMul(g.Flatten(g.Div(g.MatMul(basis, x), counts)), waves.flatten(0, 1))
    both = g.Mul(g.Concat(g.Cos(angles), g.Sin(angles), axis=1), wave_heights(waves.shape[2]))
    features = g.Concat(g.Flatten(shares), both, axis=1)
    return g.Div(features, g.Max(g.ReduceL2(features, axes=[1]), 1e-12))


def _pooled(g: Graph, steps: Steps, x: str, weights: Weights) -> str:
    """As `pool_convolutions`, but with the steps last, as `Conv` has them."""
    T = g.Gather(g.Shape(x), 1)
    indices, counts = g.Range(0, T, 1), g.Unsqueeze(steps.counts, [2])
    share = steps.cleaned(g.Div(1.0, counts))
    positions = g.Sub(g.Div(g.Add(g.Mul(steps.indices, 2.0), 1.0), counts), 1.0)
    pools = g.Unsqueeze(g.Concat(share, g.Mul(share, positions), axis=2), [1])  # [B, 1, T, 2]
    totals = g.CumSum(g.Cast(g.Pad(x, [0, 1, 0, 0, 0, 0]), to=DOUBLE), 1)
    parts = []
    for own, dilation, window in zip(
        groups_of(weights["filters"]), *weights["spans"].tolist(), strict=True
    ):
        mix, taps, slack, slopes, offsets = own
        first = g.Sub(indices, window // 2)
        ends = g.Min(g.Add(first, window), T), g.Max(first, 0)
        sums = g.Sub(*(g.Gather(totals, end, axis=1) for end in ends))
        averages = g.Cast(g.Div(sums, torch.tensor(window, dtype=torch.float64)), to=FLOAT)
        mixed = g.Transpose(g.MatMul(steps.cleaned(averages), mix), perm=[0, 2, 1])
        margins = 2 * [TAPS // 2 * dilation]
        y = g.Conv(mixed, taps.T[:, None], group=GROUP, dilations=[dilation], pads=margins)
        y = g.Min(y, g.Add(g.Gather(y, torch.arange(GROUP) ^ 1, axis=1), slack.T))
        above = g.Add(g.Mul(g.Unsqueeze(y, [1]), slopes[..., None]), offsets[..., None])
        parts.append(g.MatMul(g.Clip(above, 0.0, 1.0), pools))
    return g.Transpose(g.Concat(*parts, axis=2), perm=[0, 3, 1, 2])


def contest_features(g: Graph, steps: Steps, x: str, weights: Weights) -> str:
    """As `pool_contests`, but with the steps last, as `Conv` has them."""
    ends = g.Unsqueeze(steps.counts, [2])
    x = steps.cleaned(g.Sub(x, g.Slice(x, [0], [1], [1])))
    centred = steps.cleaned(g.Sub(x, g.Div(g.ReduceSum(x, [1]), ends)))
    differences = g.Sub(g.Pad(x, [0, -1, 0, 0, 1, 0]), x)
    differences = g.Where(g.Less(g.Add(steps.indices, 1.0), ends), differences, 0.0)
    parts = []
    for group, dilation, kind in zip(
        weights["contests"].split(GROUP, 1), *weights["contest_spans"].tolist(), strict=True
    ):
        (mix, taps, levels), reach = contests.parts_of(group), TAPS // 2 * dilation
        signal = g.MatMul(differences if kind & contests.DIFFERENCES else centred, mix)
        kernels = taps.permute(2, 0, 1).reshape(-1, 1, TAPS)
        signal = g.Transpose(signal, perm=[0, 2, 1])
        y = g.Conv(signal, kernels, group=GROUP, dilations=[dilation], pads=2 * [reach])
        y = g.Reshape(y, [0, GROUP, contests.RIVALS, -1])

        trimmed = g.Where(
            g.Greater(ends, 2.0 * reach + 1), float(reach) * bool(kind & contests.TRIMS), 0.0
        )
        is_inside = g.And(
            g.GreaterOrEqual(steps.indices, trimmed), g.Less(steps.indices, g.Sub(ends, trimmed))
        )
        counts = g.Cast(is_inside, to=FLOAT)
        share = g.Unsqueeze(g.Div(counts, g.ReduceSum(counts, [1])), [1])  # [B, 1, T, 1]
        parts.append(_contested(g, y, share, levels))
    return g.Flatten(g.Transpose(g.Concat(*parts, axis=1), perm=[0, 3, 2, 1]))


def _contested(g: Graph, y: str, share: str, levels: Tensor) -> str:
    """From outputs [B, GROUP, RIVALS, T] to features [B, GROUP, RIVALS, LEVELS + 2]."""

    def ramp(margin: str, start: float) -> str:
        return g.HardSigmoid(margin, alpha=contests.STEEPNESS, beta=start)

    sizes = g.Add(g.MatMul(g.Abs(y), share), contests.LEAST_SIZE)
    own, common = g.Div(y, sizes), g.Div(y, g.ReduceMean(sizes, axes=[2]))
    above = [ramp(g.Sub(own, level.T[..., None]), 0.5) for level in levels.unbind(1)]
    wins = g.Mul(ramp(g.Sub(common, g.ReduceMax(common, axes=[2])), 1.0), g.Relu(common))
    loses = ramp(g.Sub(g.ReduceMin(common, axes=[2]), common), 1.0)
    means = [g.MatMul(values, share) for values in (*above, wins, loses)]
    roots = [g.Sqrt(g.Add(mean, UNDER_ROOT)) for mean in means[-2:]]
    return g.Concat(*means[:-2], *roots, axis=3)


def _reservoir_features(g: Graph, steps: Steps, x: str, weights: Weights) -> str:
    ready, segments = _reservoir.RandomFeatures(weights, torch.device("cpu")), _reservoir._SEGMENTS
    x = g.Asinh(g.Div(g.Sub(x, weights["input_centre"].float()), weights["input_spread"].float()))
    backwards = g.ReverseSequence(x, steps.lengths, batch_axis=0, time_axis=1)

    position = g.Div(
        g.Mul(g.Add(steps.indices, 0.5), segments - 1.0), g.Unsqueeze(steps.counts, [2])
    )
    distances = g.Abs(g.Sub(position, torch.arange(segments, dtype=torch.float32)))
    shares = steps.cleaned(g.Max(g.Sub(1.0, distances), 1e-3))
    shares = g.Transpose(g.Div(shares, g.ReduceSum(shares, [1])), perm=[0, 2, 1])

    summaries = []
    for inputs, own in zip((x, backwards), ready._lmns, strict=True):
        _, hidden, last = lmn(g, steps, inputs, *own, torch.zeros_like(own[-1]))
        squares = g.ReduceSumSquare(hidden, axes=[1], keepdims=0)
        summaries += [
            last,
            g.Flatten(g.MatMul(shares, hidden)),
            g.Sqrt(g.Div(squares, steps.counts)),
        ]
    # The signs stay bytes in the file, so their scale goes on the summaries.
    pooled = g.Mul(
        g.Sub(g.Concat(*summaries, axis=1), ready._pooled_centre), ready._projection[:, 0].abs()
    )
    return cosines(g, pooled, g.Cast(weights["signs"], to=FLOAT), weights["phases"])
