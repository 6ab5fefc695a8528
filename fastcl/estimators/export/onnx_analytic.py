"""The analytic classifier's features, readout and novelty as ONNX graphs."""

from typing import NamedTuple

import torch
from torch import Tensor

from fastcl._onnx import pooling
from fastcl._onnx.graph import FLOAT, Graph, Steps
from fastcl._onnx.standardize import standardize
from fastcl._stored import graphs as stored
from fastcl.analytic.compact.features import CompactFeatures, CompactSequences, CompactVectors
from fastcl.analytic.features import EmbeddingFeatures, Features, SequenceFeatures, VectorFeatures
from fastcl.analytic.features import standardize as rows
from fastcl.analytic.features.base import ranges_of
from fastcl.analytic.features.levels import SPREADS, Levels
from fastcl.analytic.features.shapes import Outline, Patterns
from fastcl.analytic.features.vectors import NEGLIGIBLE
from fastcl.analytic.novelty import FARTHEST, Novelty
from fastcl.analytic.predictor import Predictor
from fastcl.analytic.readout import BY_NOISE, BY_SHORTNESS, LEAST_BEST, SHORTFALL_NOISE, Readout
from fastcl.estimators.export.onnx_compact import filtered


class Parts(NamedTuple):
    """Features side by side. Some are in the user's units, and in the input's precision."""

    parts: list[str]
    widths: list[int]


def features(g: Graph, steps: Steps | None, x: str, weights: Features) -> Parts:
    if isinstance(weights, VectorFeatures):
        return _of_vectors(g, x, weights)
    if isinstance(weights, EmbeddingFeatures):
        return _of_embeddings(g, x, weights)
    if isinstance(weights, CompactVectors):
        return _picked(g, _of_vectors(g, x, weights.waves), weights)
    if isinstance(weights, CompactSequences):
        assert steps is not None
        return _picked(g, _of_compact_sequences(g, steps, x, weights), weights)
    if isinstance(weights, SequenceFeatures):
        assert steps is not None
        return _of_sequences(g, steps, x, weights)
    return Parts([stored.features(g, steps, x, weights)], [weights.width])


def answers(g: Graph, columns: Parts, predictor: Predictor) -> tuple[str, str]:
    """The logits and the novelty."""
    _, readout, novelty = predictor
    assert novelty is not None
    bounded = readout.centre[: len(readout.centre) - len(readout.plain_centre)]
    centre = torch.cat([bounded.double(), readout.plain_centre.double()])
    pairs = zip(columns.parts, centre.split(columns.widths), strict=True)
    centred = g.Concat(*(g.minus(*pair) for pair in pairs), axis=1)
    reach = readout.reach.float()
    within = g.Min(g.Max(centred, -reach), reach)
    scores = g.affine(within, readout.weight.T.float(), readout.bias.float())
    logits = _logits(g, scores, centred, readout)
    return logits, _novelty(g, centred, scores, logits, novelty)


def _logits(g: Graph, scores: str, centred: str, readout: Readout) -> str:
    best = g.ReduceMax(scores, axes=[1])
    shortfall = g.Relu(g.Sub(readout.usual.float(), best))
    variance = g.Add(g.Mul(g.Mul(shortfall, shortfall), SHORTFALL_NOISE), readout.variance.float())
    shortness = g.Relu(g.Sub(readout.shortest.float(), g.Gather(centred, [-1], axis=1)))
    powers = g.Sum(
        g.Mul(g.Log(g.Add(g.Relu(best), LEAST_BEST)), readout.by_best.float()),
        g.Mul(g.Log(variance), BY_NOISE / 2),
        g.Mul(shortness, BY_SHORTNESS),
    )
    sharpness = g.Mul(g.Exp(powers), readout.sharpness.float())
    return g.Add(g.Mul(g.Sub(scores, best), sharpness), readout.priors.float())


def _novelty(g: Graph, centred: str, scores: str, logits: str, novelty: Novelty) -> str:
    likeliest = g.ArgMax(logits, axis=1, keepdims=0)

    def of_class(values: Tensor) -> str:
        return g.Gather(values.float(), likeliest)

    distances = g.Mul(g.Sub(centred, of_class(novelty.means)), of_class(novelty.gains))
    distances = g.Clip(distances, -FARTHEST, FARTHEST)
    squares = g.Mul(distances, distances)
    fourths = g.MatMul(g.Mul(squares, squares), novelty.of_fourths.float())
    distance = g.Add(g.MatMul(squares, novelty.of_squares.float()), g.Sqrt(fourths))

    score = g.Squeeze(g.GatherElements(scores, g.Unsqueeze(likeliest, [1]), axis=1), [1])
    shortfall = g.Sub(of_class(novelty.allowed), g.Div(score, of_class(novelty.expected)))
    weighed = g.Mul(g.Pow(g.Clip(shortfall, 0.0, 1.0), 2.0), novelty.of_shortfall.float())
    return g.Sigmoid(g.Mul(g.Add(g.Log(distance), weighed), 0.5))


def _of_sequences(g: Graph, steps: Steps, x: str, weights: SequenceFeatures) -> Parts:
    apart, differences, together, summary, means = standardize(g, steps, x, weights.channels)
    bounded = [
        pooling.contest_columns(g, steps, apart, weights.contests),
        _patterns(g, steps, differences, weights.slopes),
        _patterns(g, steps, together, weights.patterns),
        _outline(g, steps, together, weights.outline),
        _levels(g, steps, summary, weights.levels),
    ]
    parts, widths = _plain(g, steps, summary, means, weights)
    return Parts([g.Concat(*bounded, axis=1), *parts], [weights.width - sum(widths), *widths])


def _of_compact_sequences(g: Graph, steps: Steps, x: str, weights: CompactSequences) -> Parts:
    _, differences, together, summary, means = standardize(g, steps, x, weights.channels)
    bounded = [
        filtered(g, steps, differences, weights.slopes),
        filtered(g, steps, together, weights.patterns),
        _outline(g, steps, together, weights.outline),
        _levels(g, steps, summary, weights.levels),
    ]
    parts, widths = _plain(g, steps, summary, means, weights)
    return Parts([g.Concat(*bounded, axis=1), *parts], [sum(weights.widths), *widths])


def _picked(g: Graph, every: Parts, weights: CompactFeatures) -> Parts:
    """The picks of one part are adjacent, and the parts come in their order."""
    picked = Parts([], [])
    for part, span in zip(every.parts, ranges_of(*every.widths), strict=True):
        if places := [pick - span.start for pick in weights.picks.tolist() if pick in span]:
            picked.parts.append(g.Gather(part, places, axis=1))
            picked.widths.append(len(places))
    return picked


def _plain(
    g: Graph, steps: Steps, summary: str, means: str, weights: SequenceFeatures | CompactSequences
) -> Parts:
    exact = min(weights.channels, weights.plain_width)
    logs = g.Slice(g.Flatten(summary), [exact], [weights.plain_width], [1])
    parts = [
        g.Slice(means, [0], [exact], [1]),
        g.Concat(logs, g.Log(steps.counts), axis=1),
    ]
    return Parts(parts, [exact, weights.plain_width + 1 - exact])


def _outline(g: Graph, steps: Steps, x: str, outline: Outline) -> str:
    terms = pooling.outline(g, steps, x, len(outline.directions))
    return _waves(g, g.MatMul(terms, outline.directions.flatten(0, 1).float()), outline.heights)


def _patterns(g: Graph, steps: Steps, x: str, patterns: Patterns) -> str:
    spans = patterns.dilations, patterns.windows
    return g.Flatten(pooling.pool_convolutions(g, steps, x, patterns.filters, *spans))


def _levels(g: Graph, steps: Steps, summary: str, levels: Levels) -> str:
    means = g.Gather(summary, rows.RELATIVE_MEAN, axis=1)
    powers = g.Add(g.Gather(summary, rows.RELATIVE_POWER, axis=1), rows.SMALLEST)
    along = g.MatMul(means, levels.directions.float())
    direction = g.Div(along, g.Sqrt(g.MatMul(powers, levels.runs.float())))
    spreads = g.Flatten(g.Slice(summary, [SPREADS.start], [SPREADS.stop], [1]))
    angles = g.affine(
        g.Concat(spreads, g.Log(steps.counts), axis=1), levels.mixes.float(), direction
    )
    return _waves(g, angles, levels.heights)


def _of_vectors(g: Graph, x: str, weights: VectorFeatures) -> Parts:
    exact = g.Min(g.Max(x, g.like(-rows.LARGEST, x)), g.like(rows.LARGEST, x))
    x = g.Cast(exact, to=FLOAT)
    length = g.Add(g.root_mean_square(x, 1.0, 1), rows.SMALLEST)
    unit, log_length = g.Div(x, length), g.Log(length)
    of_direction = g.MatMul(g.Concat(unit, log_length, axis=1), weights.directions.float())

    logs = g.Add(g.Log(g.Add(g.Abs(unit), NEGLIGIBLE)), log_length)
    of_logs = g.Mul(g.Gather(logs, weights.picks, axis=1), weights.of_logs.float())
    of_signs = g.Mul(g.Gather(g.Sign(unit), weights.picks, axis=1), weights.of_signs.float())
    of_numbers = g.ReduceSum(g.Add(of_logs, of_signs), [1], keepdims=0)
    waves = [_waves(g, of_direction, torch.ones(1)), _waves(g, of_numbers, weights.heights)]
    parts = [g.Concat(*waves, axis=1), g.Slice(exact, [0], [weights.plain_width], [1])]
    return Parts(parts, [weights.width - weights.plain_width, weights.plain_width])


def _of_embeddings(g: Graph, x: str, weights: EmbeddingFeatures) -> Parts:
    unit = g.Div(x, g.Add(g.root_mean_square(x, 1.0, 1), rows.SMALLEST))
    waves = _waves(g, g.MatMul(unit, weights.directions.float()), torch.ones(1))
    return Parts([g.Concat(waves, unit, axis=1)], [weights.width])


def _waves(g: Graph, angles: str, heights: Tensor) -> str:
    heights = heights.float()
    return g.Concat(g.Mul(g.Cos(angles), heights), g.Mul(g.Sin(angles), heights), axis=1)
