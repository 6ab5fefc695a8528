"""A-GEM and replay, which draw from one memory of all tasks."""

import pytest
import torch
from helpers import assert_near
from strategy_cases import make_model, make_task
from torch import nn
from torch.nn.functional import cross_entropy

from fastcl.strategies import AGEM, Replay

# The gradient of this loss is the batch's mean input.
LINEAR_LOSS = {"forward": lambda model, x: model(x), "loss": lambda out, _: out.mean()}


@pytest.mark.parametrize(
    ("rows", "grad", "expected"),
    [
        ([[1, 1]], [1, 0], [1, 0]),
        ([[1, 1]], [-1, 0], [-0.5, 0.5]),
        ([[0, 0]], [-1, 0], [-1, 0]),
        ([[2, 0], [0, 2]], [-1, 0], [-0.5, 0.5]),
    ],
)
def test_agem_by_hand(rows, grad, expected):
    model = nn.Linear(2, 1, bias=False)
    agem = AGEM(model, **LINEAR_LOSS)
    for row in rows:
        agem.end_task([torch.tensor([row]).float()])
    model.weight.grad = torch.tensor([grad]).float()
    agem.before_step()
    assert model.weight.grad[0].tolist() == pytest.approx(expected)


def test_replay_adds_the_mean_loss_on_its_memory():
    model, tasks = make_model(), [make_task(0, 5), make_task(1, 20)]
    replay = Replay(model, sample_size=99, chunk_size=7)
    for task in tasks:
        replay.end_task(task)
    x, y = map(torch.cat, zip(*tasks[0], *tasks[1], strict=True))
    assert replay.memory_counts == [5, 20]
    assert_near(replay.penalty(None), cross_entropy(model(x), y))


def test_replay_draws_a_fresh_batch_in_the_models_mode():
    model, seen = nn.Linear(1, 1), []
    model.register_forward_hook(lambda m, inputs, _: seen.append((m.training, inputs[0].flatten())))
    replay = Replay(model, sample_size=3, **LINEAR_LOSS)
    for task in torch.arange(8.0).view(2, 4, 1):
        replay.end_task([task])
    seen.clear()
    for _ in range(20):
        replay.penalty(None)
    assert {(training, len(x.unique())) for training, x in seen} == {(True, 3)}
    assert torch.cat([x for _, x in seen]).unique().tolist() == list(range(8))
