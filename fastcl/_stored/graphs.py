"""The features and answers of stored models as ONNX graphs. They need the extra `onnx`."""

from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor

from fastcl._onnx import pooling
from fastcl._onnx.graph import FLOAT, Graph, Steps
from fastcl._onnx.recurrent import lmn
from fastcl._stored.answers import LEAST_SCORE, LEAST_VARIANCE, Strangeness
from fastcl._stored.convolutions import Convolutions
from fastcl._stored.features import LARGEST_INPUT
from fastcl._stored.gates import SHARPNESS
from fastcl._stored.reservoir import SEGMENTS, Reservoir
from fastcl.analytic.router import Groups


def scaled(g: Graph, steps: Steps | None, x: str, fitted: Any) -> str:
    weights = fitted.weights
    if "scaling.centre" not in weights:
        return x
    x = g.standard_scores(x, weights["scaling.centre"], weights["scaling.spread"])
    x = g.Clip(g.Asinh(x) if weights["scaling.compress"] else x, -LARGEST_INPUT, LARGEST_INPUT)
    return steps.cleaned(x) if steps else x


def features(g: Graph, steps: Steps | None, x: str, fitted: Any) -> str:
    x = scaled(g, steps, x, fitted)
    if steps is None:
        return _cosines(g, x, fitted.weights["projection"], fitted.weights["phases"])
    if isinstance(fitted.levels, Reservoir):
        return _reservoir(g, steps, x, fitted.levels, fitted.weights["signs"])
    if fitted.contests is None:
        return _convolutions(g, steps, x, fitted.levels)
    contests = pooling.contest_columns(g, steps, x, fitted.contests)
    return g.Concat(_convolutions(g, steps, g.Asinh(x), fitted.levels), contests, axis=1)


def ridge(g: Graph, features: str, ridge: Any) -> tuple[str, str]:
    scores, count = g.affine(features, ridge.weight, ridge.bias), len(ridge.boosts)
    boosted = g.Mul(g.Slice(scores, [0], [count], [1]), ridge.boosts.float())
    best, _ = g.TopK(boosted, [min(count, 2)], outputs=2)
    sizes = g.Sqrt(g.ReduceProd(g.Add(g.Relu(best), LEAST_SCORE), axes=[1]))
    odds = g.Mul(boosted, g.Div(ridge.sharpness, sizes))
    return g.Softmax(odds, axis=1), _novelty(g, scores, [*range(count)])


def gate(
    g: Graph, features: str, router: Any, groups: Groups, hidden: Collection[int]
) -> tuple[str, str]:
    """The logits and the novelty of a `RidgeRouter`."""
    is_in_group = torch.tensor(groups)[:, None] == torch.arange(len(groups))
    scores = g.MatMul(g.MatMul(features, router.weight), is_in_group.float())
    logits = g.Mul(g.Gather(scores, [*groups], axis=1), SHARPNESS)
    return logits, _novelty(g, scores, sorted({*groups} - {*hidden}))


def strangeness(
    g: Graph, steps: Steps, x: str, probabilities: str, novelty: str, rules: Strangeness
) -> tuple[str, str]:
    shortness = g.Pow(g.Max(g.Div(rules.shortest / 2, steps.counts), 1.0), 2.0)
    probabilities = g.Pow(probabilities, g.Div(1.0, shortness))
    probabilities = g.Div(probabilities, g.ReduceSum(probabilities, [1]))

    x = steps.cleaned(g.Sub(x, g.Slice(x, [0], [1], [1])))
    centred = steps.cleaned(g.Sub(x, g.Div(g.ReduceSum(x, [1]), g.Unsqueeze(steps.counts, [2]))))
    jumps = g.Flatten(g.ReduceSumSquare(steps.differences(x), axes=[1, 2]))
    squares = g.Flatten(g.ReduceSumSquare(centred, axes=[1, 2]))
    roughness = g.Div(jumps, g.Add(g.Mul(squares, 2.0), LEAST_VARIANCE))
    deviation = g.Add(g.Pow(steps.counts, -0.5), rules.deviation.float())
    excess = g.Sub(g.Div(g.Sub(roughness, rules.roughness.float()), deviation), 1.0)
    chances = g.Where(g.IsNaN(probabilities), 0.0, probabilities)
    too_rough = g.ReduceSum(g.Mul(chances, g.Relu(excess)), [1])
    return probabilities, g.Add(novelty, g.Squeeze(g.Add(too_rough, g.Sub(shortness, 1.0)), [1]))


def _novelty(g: Graph, scores: str, shown: list[int]) -> str:
    best = g.ReduceMax(g.Gather(scores, shown, axis=1), axes=[1], keepdims=0)
    squares = g.ReduceSumSquare(scores, axes=[1], keepdims=0)
    return g.Relu(g.Add(g.Sub(squares, g.Mul(best, 2.0)), 1.0))


def _cosines(g: Graph, x: str, projection: Any, phases: Tensor) -> str:
    return g.Mul(g.Cos(g.affine(x, projection, phases)), (2 / len(phases)) ** 0.5)


def _convolutions(g: Graph, steps: Steps, x: str, ready: Convolutions) -> str:
    x = steps.cleaned(g.Asinh(g.Div(g.Sub(x, ready.centre.float()), ready.spread.float())))
    pooled = pooling.pool_convolutions(g, steps, x, ready.filters, ready.dilations, ready.windows)
    shares = g.Slice(g.Reshape(pooled, [0, 2, -1]), [0], [ready.share_centre.shape[1]], [2])
    shares = g.Mul(g.Sub(shares, ready.share_centre), ready.share_scale)
    angles = g.MatMul(pooling.outline(g, steps, x, len(ready.waves)), ready.waves.flatten(0, 1))
    waves = g.Mul(g.Concat(g.Cos(angles), g.Sin(angles), axis=1), ready.heights)
    features = g.Concat(g.Flatten(shares), waves, axis=1)
    return g.Div(features, g.Max(g.ReduceL2(features, axes=[1]), 1e-12))


def _reservoir(g: Graph, steps: Steps, x: str, ready: Reservoir, signs: Tensor) -> str:
    x = g.Asinh(g.Div(g.Sub(x, ready.centre.float()), ready.spread.float()))
    backwards = g.ReverseSequence(x, steps.lengths, batch_axis=0, time_axis=1)

    position = g.Div(
        g.Mul(g.Add(steps.indices, 0.5), SEGMENTS - 1.0), g.Unsqueeze(steps.counts, [2])
    )
    distances = g.Abs(g.Sub(position, torch.arange(SEGMENTS, dtype=torch.float32)))
    shares = steps.cleaned(g.Max(g.Sub(1.0, distances), 1e-3))
    shares = g.Transpose(g.Div(shares, g.ReduceSum(shares, [1])), perm=[0, 2, 1])

    summaries = []
    for inputs, weights in zip((x, backwards), ready.lmns, strict=True):
        _, hidden, last = lmn(g, steps, inputs, *weights, torch.zeros_like(weights[-1]))
        squares = g.ReduceSumSquare(hidden, axes=[1], keepdims=0)
        summaries += [
            last,
            g.Flatten(g.MatMul(shares, hidden)),
            g.Sqrt(g.Div(squares, steps.counts)),
        ]
    # The signs stay bytes in the file, so their scale goes on the summaries.
    pooled = g.Mul(
        g.Sub(g.Concat(*summaries, axis=1), ready.pooled_centre), ready.projection[:, 0].abs()
    )
    return _cosines(g, pooled, g.Cast(signs, to=FLOAT), ready.phases)
