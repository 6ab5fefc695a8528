"""Writes a classifier as one ONNX graph, which follows `models.py` step for step."""

import json
import math
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import one_hot, pad

from fastcl.estimators._answers import LEAST_SCORE
from fastcl.estimators._feature_graphs import contest_features, cosines, sequence_features
from fastcl.estimators._graph import DOUBLE, FLOAT, INT64, Graph, Port, Steps, lmn, lstm, serialised
from fastcl.estimators._strangeness import LEAST_VARIANCE
from fastcl.estimators.knowledge import Knowledge
from fastcl.estimators.models import LARGEST_INPUT, AnalyticModel, GimModel
from fastcl.nn import analytic, gate, progressive

_TINY = torch.finfo(torch.float32).tiny
_LARGEST_OFFSET = 2**14  # in spreads. Beyond it, float32 rounds a signal by a thousandth of them.


@torch.no_grad()
def as_onnx(known: Knowledge, channel_order: list[int] | None, metadata: dict[str, Any]) -> bytes:
    """With no `channel_order`, the input is vectors."""
    g, model, scaling = Graph(), known.model, known.model.scaling
    kind = DOUBLE if (scaling.centre.abs() > _LARGEST_OFFSET * scaling.spread).any() else FLOAT
    width = len(scaling.centre)
    inputs: list[Port] = [("x", kind, ["B", width])]
    x, steps = "x", None
    if channel_order is not None:
        inputs = [("x", kind, ["B", "T", width]), ("lengths", INT64, ["B"])]
        steps = Steps(g, "x", "lengths")
        x = g.Gather(x, channel_order, axis=2)
    x = g.Cast(g.Div(g.Sub(g.Cast(x, to=DOUBLE), scaling.centre), scaling.spread), to=FLOAT)
    x = g.Clip(g.Asinh(x) if scaling.compress else x, -LARGEST_INPUT, LARGEST_INPUT)
    x = steps.cleaned(x) if steps else x

    answer: Any = _gim if isinstance(model, GimModel) else _analytic
    chances, novelty = answer(g, steps, x, model, torch.from_numpy(known.answering))
    is_column = torch.from_numpy(known.answering.nonzero()[0][:, None] == known.columns)
    if steps:
        doubt = g.Pow(g.Max(g.Div(known.shortest / 2, steps.counts), 1.0), 2.0)
        chances, novelty = (
            g.Pow(chances, g.Div(1.0, doubt)),
            g.Add(novelty, g.Squeeze(g.Sub(doubt, 1.0), [1])),
        )
    # A label that is only declared reads a zero, after the others.
    places = is_column.int().argmax(0).where(is_column.any(0), len(is_column))
    chances = g.Pad(g.Div(chances, g.ReduceSum(chances, [1])), [0, 0, 0, 1])
    chances = g.Gather(chances, places, axis=1, outputs=["probabilities"])
    if steps and (usual := known.usual_roughness):
        novelty = g.Add(novelty, _too_rough(g, steps, x, chances, *usual))
    g.Identity(novelty, outputs=["novelty"])
    outputs: list[Port] = [("probabilities", FLOAT, ["B", len(places)]), ("novelty", FLOAT, ["B"])]
    return serialised(g.finished(inputs, outputs), {k: json.dumps(v) for k, v in metadata.items()})


def _too_rough(g: Graph, steps: Steps, x: str, chances: str, mean: Any, deviation: Any) -> str:
    x = steps.cleaned(g.Sub(x, g.Slice(x, [0], [1], [1])))
    centred = g.Sub(x, g.Div(g.ReduceSum(x, [1]), g.Unsqueeze(steps.counts, [2])))
    jumps, squares = (
        g.Flatten(g.ReduceSumSquare(steps.cleaned(values), axes=[1, 2]))
        for values in (g.Sub(x, g.Pad(x, [0, 1, 0, 0, -1, 0])), centred)
    )
    roughness = g.Div(jumps, g.Add(g.Mul(squares, 2.0), LEAST_VARIANCE))
    deviation = g.Add(g.Pow(steps.counts, -0.5), deviation.astype("f4"))
    excess = g.Sub(g.Div(g.Sub(roughness, mean.astype("f4")), deviation), 1.0)
    chances = g.Where(g.IsNaN(chances), 0.0, chances)
    return g.ReduceSum(g.Mul(chances, g.Relu(excess)), [1], keepdims=0)


def _analytic(
    g: Graph, steps: Steps | None, x: str, model: AnalyticModel, shown: Tensor
) -> tuple[str, str]:
    """The probabilities of the labels that are `shown`, and the novelty."""
    weights, readout, columns = model.weights, model.readout, shown.nonzero()[:, 0]
    if steps is None:
        features = cosines(g, x, weights["projection"], weights["phases"])
    elif "contests" in weights:
        levels = sequence_features(g, steps, g.Asinh(x), weights)
        features = g.Concat(levels, contest_features(g, steps, x, weights), axis=1)
    else:
        features = sequence_features(g, steps, x, weights)
    scores = g.affine(features, readout.weight.float(), readout.bias.float())
    boosted = g.Gather(g.Mul(scores, torch.from_numpy(readout.boosts).float()), columns, axis=1)
    best, _ = g.TopK(boosted, [min(len(columns), 2)], outputs=2)
    sizes = g.Sqrt(g.ReduceProd(g.Add(g.Relu(best), LEAST_SCORE), axes=[1]))
    odds = g.Mul(boosted, g.Div(readout.sharpness, sizes))
    return g.Softmax(odds, axis=1), _novelty_of(g, scores, columns)


def _novelty_of(g: Graph, scores: str, columns: Tensor) -> str:
    best = g.ReduceMax(g.Gather(scores, columns, axis=1), axes=[1], keepdims=0)
    squares = g.ReduceSumSquare(scores, axes=[1], keepdims=0)
    return g.Relu(g.Add(g.Sub(squares, g.Mul(best, 2.0)), 1.0))


def _gim(g: Graph, steps: Steps, x: str, model: GimModel, shown: Tensor) -> tuple[str, str]:
    gim: Any = model.gim
    labels, experts = torch.cat(gim.task_classes), _experts(g, steps, x, gim.experts)
    columns = shown.nonzero()[:, 0]
    by_label = one_hot(labels, len(shown)).float()
    if gim.gate.name == "analytic":
        state, counts = gim.gate._state, gim.gate.class_counts
        features = sequence_features(g, steps, x, state)
        scores = g.MatMul(features, analytic._joined(state, "weight", len(counts)))
        odds = _weighed_by_scores(g, scores, experts, counts, by_label @ by_label.T)
        novelty = _novelty_of(g, g.MatMul(scores, by_label), columns)
    else:
        errors = g.Concat(*(_error(g, steps, x, own) for own in gim.gate.autoencoders), axis=1)
        errors = g.Where(g.IsNaN(errors), math.inf, errors)
        odds = _weighed_by_errors(g, errors, experts)
        novelty = g.ReduceMin(
            g.Gather(errors, model.shown_tasks(shown.numpy()), axis=1), axes=[1], keepdims=0
        )
    kept = shown[labels].nonzero()[:, 0]
    joint = g.Softmax(g.Gather(odds, kept, axis=1), axis=1)
    return g.MatMul(joint, by_label[kept][:, columns]), novelty


def _experts(g: Graph, steps: Steps, x: str, stack: Any) -> list[str]:
    """Each one's log-probabilities, with NaN where it has diverged."""
    outputs: list[str] = []
    lateral: list[str] = []
    for cell, head in zip(stack.cells, stack.heads, strict=True):
        inputs = g.Concat(x, *lateral, axis=2)
        if stack.cell == "lmn":
            *lateral, last = lmn(g, steps, inputs, *cell.weights())
        else:
            lateral = [lstm(g, steps, inputs, cell.weight)[0]]
            last = steps.last(lateral[0])
        logits = g.affine(last, head.weight.T, head.bias)
        largest = g.Add(g.ReduceMax(g.Abs(logits), axes=[1]), g.ReduceSum(g.Mul(logits, 0.0), [1]))
        is_sound = g.LessOrEqual(largest, g.Mul(steps.counts, progressive._LARGEST_PER_STEP))
        outputs.append(g.Where(is_sound, g.LogSoftmax(logits, axis=1), math.nan))
    return outputs


def _error(g: Graph, steps: Steps, x: str, autoencoder: Any) -> str:
    encoder, decoder, readout = autoencoder.weights()
    _, *state = lstm(g, steps, x, encoder)
    # The operator needs an input, so the decoder gets one with no weight.
    decoded = lstm(g, steps, g.Cast(steps.real, to=FLOAT), pad(decoder, (0, 0, 1, 0)), *state)[0]
    differences = steps.cleaned(g.Sub(g.affine(decoded, readout[:-1], readout[-1]), x))
    total = g.Flatten(g.ReduceSumSquare(differences, axes=[1, 2]))
    return g.Div(total, g.Mul(steps.counts, float(readout.shape[1])))


def _weighed_by_errors(g: Graph, errors: str, experts: list[str]) -> str:
    odds = g.Mul(g.Log(g.Max(errors, _TINY)), -gate._SHARPNESS)
    is_passed_over = g.Less(odds, g.ReduceMax(odds, axes=[1]))
    parts = []
    for task, expert in enumerate(experts):
        joint = g.Add(g.Gather(odds, [task], axis=1), g.Sub(expert, g.ReduceMax(expert, axes=[1])))
        is_spared = g.And(g.IsNaN(joint), g.Gather(is_passed_over, [task], axis=1))
        parts.append(g.Where(is_spared, -math.inf, joint))
    return g.Concat(*parts, axis=1)


def _weighed_by_scores(
    g: Graph, scores: str, experts: list[str], counts: list[int], is_same_label: Tensor
) -> str:
    odds = g.Mul(scores, analytic._SHARPNESS)
    shares = g.Max(g.Softmax(odds, axis=1), _TINY)
    odds = g.Add(
        g.MatMul(odds, is_same_label), g.Log(g.Div(shares, g.MatMul(shares, is_same_label)))
    )
    even = torch.tensor([1 / count for count in counts for _ in range(count)], dtype=torch.float32)
    chances = g.Exp(g.Concat(*experts, axis=1))
    chances = g.Where(g.IsNaN(chances), even, chances)
    return g.Add(odds, g.Log(g.Add(g.Mul(chances, 1 - analytic._DOUBT), even * analytic._DOUBT)))
