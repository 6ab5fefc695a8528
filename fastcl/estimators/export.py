"""Writes a classifier as one ONNX graph, which follows `models.py` step for step."""

import json
import math
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import one_hot, pad

from fastcl.estimators._feature_graphs import cosines, sequence_features
from fastcl.estimators._graph import DOUBLE, FLOAT, INT64, Graph, Port, Steps, lmn, lstm, serialised
from fastcl.estimators.models import AnalyticModel, GimModel, Model
from fastcl.nn import analytic, gate, progressive

_TINY = torch.finfo(torch.float32).tiny


@torch.no_grad()
def as_onnx(
    model: Model, columns: Tensor, channel_order: list[int] | None, metadata: dict[str, Any]
) -> bytes:
    """With no `channel_order`, the input is vectors."""
    g = Graph()
    width = len(model.scaling.centre)
    inputs: list[Port] = [("x", FLOAT, ["B", width])]
    x, steps = "x", None
    if channel_order is not None:
        inputs = [("x", FLOAT, ["B", "T", width]), ("lengths", INT64, ["B"])]
        steps = Steps(g, "x", "lengths")
        x = g.Gather(x, channel_order, axis=2)
    x = g.Cast(
        g.Div(g.Sub(g.Cast(x, to=DOUBLE), model.scaling.centre), model.scaling.spread), to=FLOAT
    )
    x = g.Asinh(x) if model.scaling.compress else x
    x = steps.cleaned(x) if steps else x

    answer: Any = _gim if isinstance(model, GimModel) else _analytic
    for name, value in zip(
        ("probabilities", "novelty"), answer(g, steps, x, model, columns), strict=True
    ):
        g.Identity(value, outputs=[name])
    outputs: list[Port] = [("probabilities", FLOAT, ["B", len(columns)]), ("novelty", FLOAT, ["B"])]
    return serialised(g.finished(inputs, outputs), {k: json.dumps(v) for k, v in metadata.items()})


def _analytic(
    g: Graph, steps: Steps | None, x: str, model: AnalyticModel, columns: Tensor
) -> tuple[str, str]:
    weights = model.weights
    features = (
        sequence_features(g, steps, x, weights)
        if steps
        else cosines(g, x, weights["projection"], weights["phases"])
    )
    scores = g.MatMul(features, model.head.weight.float())
    odds = g.Gather(g.Mul(scores, torch.from_numpy(model.factors).float()), columns, axis=1)
    return g.Softmax(odds, axis=1), _novelty_of(g, scores, columns)


def _novelty_of(g: Graph, scores: str, columns: Tensor) -> str:
    best = g.ReduceMax(g.Gather(scores, columns, axis=1), axes=[1], keepdims=0)
    squares = g.ReduceSumSquare(scores, axes=[1], keepdims=0)
    return g.Relu(g.Add(g.Sub(squares, g.Mul(best, 2.0)), 1.0))


def _gim(g: Graph, steps: Steps, x: str, model: GimModel, columns: Tensor) -> tuple[str, str]:
    gim: Any = model.gim
    labels, experts = torch.cat(gim.task_classes), _experts(g, steps, x, gim.experts)
    shown = torch.isin(torch.arange(int(labels.max()) + 1), columns)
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
