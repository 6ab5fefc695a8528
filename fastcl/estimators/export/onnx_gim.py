"""A GIM as an ONNX graph: its experts, and either gate."""

import math
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from fastcl._onnx.graph import FLOAT, Graph, Steps
from fastcl._onnx.recurrent import lmn, lstm
from fastcl._stored import graphs as stored
from fastcl.analytic.router import NEVER, SAY, AnalyticRouter, Groups, groups_of
from fastcl.estimators.export import onnx_analytic
from fastcl.nn import GIM, AnalyticGate, gate, progressive
from fastcl.nn.analytic import EXPERT_DOUBT

_TINY = torch.finfo(torch.float32).tiny


def answers(g: Graph, steps: Steps, x: str, gim: GIM, hidden: Collection[int]) -> tuple[str, str]:
    """The probabilities of the GIM's classes but those that are `hidden`, and the novelty."""
    labels, experts = torch.cat(gim.task_classes), _experts(g, steps, x, gim.experts)
    if isinstance(gim.gate, AnalyticGate):
        evidence, novelty = _evidence(g, steps, x, gim.gate, labels.tolist(), hidden)
        odds = _weighed_by_odds(g, evidence, experts, gim.gate.class_counts)
    else:
        autoencoders: Any = gim.gate.autoencoders
        errors = g.Concat(*(_error(g, steps, x, each) for each in autoencoders), axis=1)
        errors = g.Where(g.IsNaN(errors), math.inf, errors)
        odds = _weighed_by_errors(g, errors, experts)
        shown = g.Gather(errors, gim._tasks_beyond(hidden), axis=1)
        novelty = g.ReduceMin(shown, axes=[1], keepdims=0)

    classes = torch.tensor([label for label in gim.classes.tolist() if label not in hidden])
    kept = torch.isin(labels, classes).nonzero()[:, 0]
    joint = g.Softmax(g.Gather(odds, kept, axis=1), axis=1)
    return g.MatMul(joint, (labels[kept, None] == classes).float()), novelty


def _evidence(
    g: Graph, steps: Steps, x: str, gate: AnalyticGate, labels: list[int], hidden: Collection[int]
) -> tuple[str, str]:
    """The log-odds of each output, and the novelty."""
    router, groups, apart = gate._router(), groups_of(labels), groups_of(range(len(labels)))
    columns = onnx_analytic.features(g, steps, x, router.stored_features)

    def of(groups: Groups, hidden: Collection[int]) -> tuple[str, str]:
        if not isinstance(router, AnalyticRouter):
            return stored.gate(g, columns.parts[0], router, groups, hidden)
        classes = router.classes(groups, hidden)
        logits, novelty = onnx_analytic.answers(g, columns, classes.predictor)
        return g.Gather(
            g.Pad(g.Mul(logits, SAY), [0, 0, 0, 1], NEVER), classes.places(groups), axis=1
        ), novelty

    odds, novelty = of(groups, {group for group in groups if labels[group] in hidden})
    if groups == apart:
        return odds, novelty
    shares = g.Max(g.Softmax(of(apart, ())[0], axis=1), _TINY)
    is_same_label = (torch.tensor(groups)[:, None] == torch.tensor(groups)).float()
    return g.Add(odds, g.Log(g.Div(shares, g.MatMul(shares, is_same_label)))), novelty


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


def _weighed_by_odds(g: Graph, evidence: str, experts: list[str], counts: list[int]) -> str:
    even: Tensor = torch.tensor([1 / count for count in counts for _ in range(count)]).float()
    chances = g.Exp(g.Concat(*experts, axis=1))
    chances = g.Where(g.IsNaN(chances), even, chances)
    return g.Add(evidence, g.Log(g.Add(g.Mul(chances, 1 - EXPERT_DOUBT), even * EXPERT_DOUBT)))
