"""GEM and A-GEM under optimizers whose step is not the gradient."""

import copy
from functools import partial

import pytest
import torch
from strategy_cases import learn, make_model, make_task, same_bits
from torch.nn.functional import cross_entropy
from torch.nn.utils import parameters_to_vector
from torch.optim import SGD, Adam, AdamW, RMSprop

from fastcl.strategies import AGEM, GEM, _projecting

OPTIMIZERS = {
    "adam": partial(Adam, lr=0.02),
    "fused adamw": partial(AdamW, lr=0.02, fused=True),
    "rmsprop": RMSprop,
    "momentum": partial(SGD, lr=0.1, momentum=0.9),
    "weight decay": partial(SGD, lr=0.1, weight_decay=0.5),
    "two rates": lambda ps: SGD([{"params": ps[:2], "lr": 0.5}, {"params": ps[2:]}], 0.01),
    "head alone": lambda ps: SGD(ps[2:], 0.1),
}


def own_step(strategy, batch, optimizer):
    strategy.model.zero_grad()
    cross_entropy(strategy.model(batch[0]), batch[1]).backward()
    strategy.before_step()
    optimizer.step()
    strategy.after_step()


def worst_cosine(strategy, make_optimizer, take_step):
    """Between any step and any constraint's gradient. Above 0, that memory's loss rises."""
    model, tasks = strategy.model, [make_task(index % 2) for index in range(3)]
    learn(strategy, tasks[:2])
    memories = [tasks[0] + tasks[1]] if isinstance(strategy, AGEM) else tasks[:2]
    parameters, cosines = list(model.parameters()), []
    optimizer = make_optimizer(parameters)
    for x, y in 6 * tasks[2]:
        losses = [sum(cross_entropy(model(a), b) for a, b in memory) for memory in memories]
        rows = [parameters_to_vector(torch.autograd.grad(loss, parameters)) for loss in losses]
        before = parameters_to_vector(parameters).detach()
        take_step(strategy, (x, y + 2), optimizer)
        change = parameters_to_vector(parameters).detach() - before
        assert change.norm() > 1e-5
        cosines += [float(torch.cosine_similarity(row, change, 0)) for row in rows]
    return max(cosines)


@pytest.mark.parametrize("take_step", [own_step, lambda strategy, *rest: strategy.step(*rest)])
@pytest.mark.parametrize("optimizer", OPTIMIZERS)
@pytest.mark.parametrize("method", [GEM, partial(GEM, margin=0), AGEM])
def test_no_step_breaks_a_constraint(method, optimizer, take_step):
    assert worst_cosine(method(make_model()), OPTIMIZERS[optimizer], take_step) < 1e-3


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_the_papers_form_does(optimizer):
    gem = GEM(make_model(), margin=0, project_step=False)
    assert worst_cosine(gem, OPTIMIZERS[optimizer], own_step) > 1e-2


@pytest.mark.parametrize("refresh_every", [1, 2])
def test_a_weight_that_the_optimizer_leaves_alone_stays(refresh_every):
    gem = GEM(model := make_model(), refresh_every=refresh_every)
    learn(gem, [make_task(0)])
    trunk, optimizer = copy.deepcopy(model[0]), Adam(model[2].parameters(), 0.1)
    for batch in 3 * make_task(1):
        gem.step(batch, optimizer)
    assert same_bits(model[0], trunk)


@pytest.mark.parametrize(("momentum", "expected"), [(0, 1), (0.9, 2)])
def test_plain_sgd_projects_once(momentum, expected, monkeypatch):
    gem, calls, project = GEM(make_model()), [], _projecting.gem_project
    gem.end_task(make_task(0))
    monkeypatch.setattr(
        _projecting, "gem_project", lambda *a, **k: calls.append(1) or project(*a, **k)
    )
    gem.step(make_task(1)[0], SGD(gem.model.parameters(), 0.1, momentum))
    assert len(calls) == expected
