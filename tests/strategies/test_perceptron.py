"""GEM's one pass over all memories, and the models that must not take it."""

import copy

import pytest
import torch
from helpers import assert_same_weights
from strategy_cases import learn, make_task
from torch import nn
from torch.nn.functional import cross_entropy

from fastcl.strategies import GEM


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def around(*middle, bias=True):
    return nn.Sequential(nn.Linear(6, 8, bias), *middle, nn.Linear(8, 8, bias))


def tied():
    layer = nn.Linear(8, 8)
    return around(layer, nn.Tanh(), layer)


def frozen(name):
    model = around(nn.Tanh())
    model.get_parameter(name).requires_grad_(False)
    return model


def hooked():
    model = around(nn.Tanh())
    model[0].weight.register_hook(lambda grad: grad * 0.1)
    return model


CHAINS = {
    "relu in place": lambda: around(nn.ReLU(inplace=True), nn.Dropout(0)),
    "no bias": lambda: around(nn.GELU(), bias=False),
    "flattened": lambda: nn.Sequential(nn.Unflatten(1, (2, 3)), nn.Flatten(), *around(nn.ELU())),
    "frozen bias": lambda: frozen("0.bias"),
}
OTHERS = {
    "tied": tied,
    "frozen weight": lambda: frozen("2.weight"),
    "parameter hook": hooked,
    "normalised": lambda: around(nn.LayerNorm(8)),
    "reordered": lambda: around(
        Apply(lambda x: x.flip(0)), nn.Linear(8, 8), Apply(lambda x: x.flip(0))
    ),
    "centred by batch": lambda: nn.Sequential(Apply(lambda x: x - x.mean(0)), around()),
}


@pytest.mark.parametrize("options", [{}, {"sample_size": 10, "refresh_every": 2}], ids=str)
@pytest.mark.parametrize("name", CHAINS | OTHERS)
def test_equals_a_pass_per_task(name, options):
    tasks = [[(torch.randn(12, 6), torch.randint(8, (12,))) for _ in range(3)] for _ in range(5)]
    tasks[1][0][1][:5] = -100
    models, sizes = [], []
    for loss in (lambda logits, batch: cross_entropy(logits, batch[1]), None):
        torch.manual_seed(1)
        model = (CHAINS | OTHERS)[name]()
        model.register_forward_hook(lambda _, inputs, output: sizes.append(len(output)))
        models.append(learn(GEM(model, 36, margin=0.5, loss=loss, **options), tasks))
    assert_same_weights(*models)
    assert (max(sizes) in (20, 40, 144)) == (name in CHAINS)


def test_more_tasks_than_one_pass_takes_and_unequal_memories():
    model = around(nn.Tanh())
    tasks = [make_task(index % 2, size=5 if index == 14 else 16) for index in range(16)]
    general = GEM(
        copy.deepcopy(model), margin=0.5, ridge=0.1, loss=lambda y, b: cross_entropy(y, b[1])
    )
    fast = GEM(model, margin=0.5, ridge=0.1)
    assert_same_weights(learn(fast, tasks, 0.01), learn(general, tasks, 0.01))
