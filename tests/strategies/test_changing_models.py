"""Protection follows a parameter that is renamed, and its loss is said."""

import copy

import pytest
import torch
from helpers import assert_near, reloaded
from strategy_cases import METHODS, grown, learn, make_model, make_task
from torch import nn
from torch.nn.utils import parametrizations, parametrize, prune

from fastcl.strategies import Naive

BY_NAME = pytest.mark.parametrize("name", ["ewc exact", "online ewc", "si", "lwf"])


class Adapted(nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base, self.extra = base, nn.Parameter(torch.zeros_like(base.weight))

    def forward(self, x):
        return self.base(x) + x @ self.extra.T


RENAMINGS = {
    "pruning": lambda model: prune.identity(model[0], "weight"),
    "parametrization": lambda model: parametrize.register_parametrization(
        model[0], "weight", nn.Identity()
    ),
    "wrapping": lambda model: model.__setitem__(0, nn.Sequential(model[0])),
    "shifting": lambda model: model.insert(0, nn.Identity()).insert(0, nn.Identity()),
}


@BY_NAME
@pytest.mark.parametrize("renaming", RENAMINGS)
def test_a_renamed_parameter_keeps_its_protection_and_resumes(name, renaming):
    strategy, batch = METHODS[name](make_model()), make_task(1)[0]
    model = learn(strategy, [make_task(0)])
    model[0].weight.data += 0.5
    expected, rebuilt = strategy.penalty(batch), copy.deepcopy(model)
    assert expected > 1e-3
    for each in (model, rebuilt):
        RENAMINGS[renaming](each)
    resumed = METHODS[name](rebuilt)
    resumed.load_state_dict(reloaded(strategy.state_dict()))
    for each in (strategy, resumed):
        assert_near(each.penalty(batch), expected)


def test_the_teacher_is_not_pruned_with_its_student():
    lwf, batch = METHODS["lwf"](make_model()), make_task(1)[0]
    prune.l1_unstructured(learn(lwf, [make_task(0)])[0], "weight", 0.8)
    assert lwf.penalty(batch) > 1e-3


@BY_NAME
def test_a_parameter_that_was_replaced_is_refused(name):
    strategy = METHODS[name](make_model())
    parametrizations.weight_norm(learn(strategy, [make_task(0)])[0])
    for _ in range(2):
        with pytest.raises(ValueError, match=r"original0 has replaced 0\.weight, and has no prot"):
            strategy.penalty(make_task(1)[0])


def test_a_new_head_may_take_the_place_of_an_old_one():
    ewc = METHODS["ewc exact"](model := make_model())
    learn(ewc, [make_task(0)])
    del model[2]
    model.add_module("head", nn.Linear(16, 4))
    with pytest.warns(RuntimeWarning, match=r"2\.bias is gone, and nothing protects the new head"):
        ewc.penalty(make_task(1)[0])


def test_an_adapter_is_held_by_lwf_and_refused_by_ewc():
    model, batch = make_model(), make_task(1)[0]
    lwf, ewc = METHODS["lwf"](model), METHODS["ewc exact"](model)
    for strategy in (lwf, ewc):
        strategy.end_task(make_task(0))
    model[0] = Adapted(model[0])
    assert lwf.penalty(batch) == 0
    model[0].extra.data += 1
    assert lwf.penalty(batch) > 1e-3
    with pytest.raises(ValueError, match=r"0\.extra adapts a protected layer"):
        ewc.penalty(batch)


def test_an_optimizer_that_lacks_a_new_or_thawed_parameter_is_named_once():
    model, batch = make_model(), make_task(0)[0]
    model[0].bias.requires_grad_(False)
    strategy, optimizer = Naive(model), torch.optim.SGD([model[0].weight, model[2].weight], 0.1)
    strategy.step(batch, optimizer)  # Leaving out the last bias is a choice.
    model[0].bias.requires_grad_()
    with pytest.warns(RuntimeWarning, match=r"0\.bias gets a gradient, but the optimizer"):
        strategy.step(batch, optimizer)
    model[2] = grown(model[2], 6)
    with pytest.warns(RuntimeWarning, match=r"2\.weight gets a gradient"):
        strategy.step(batch, optimizer)
    strategy.step(batch, optimizer)
    with pytest.warns(RuntimeWarning, match=r"0\.weight gets a gradient"):
        strategy.step(batch, torch.optim.SGD(make_model().parameters(), 0.1))
