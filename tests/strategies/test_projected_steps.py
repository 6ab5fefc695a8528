"""GEM and A-GEM under optimizers whose step is not the gradient."""

import copy
from functools import partial

import pytest
import torch
from strategy_cases import learn, make_model, make_task, same_bits, train
from torch import nn
from torch.nn.functional import cross_entropy
from torch.nn.utils import parameters_to_vector
from torch.optim import LBFGS, SGD, Adam, AdamW, RMSprop

from fastcl._model.gradients import FlatLayout
from fastcl.strategies import AGEM, GEM, Naive, _projecting

OPTIMIZERS = {
    "adam": partial(Adam, lr=0.02),
    "fused adamw": partial(AdamW, lr=0.02, fused=True),
    "rmsprop": RMSprop,
    "momentum": partial(SGD, lr=0.1, momentum=0.9),
    "weight decay": partial(SGD, lr=0.1, weight_decay=0.5),
    "two rates": lambda ps: SGD([{"params": ps[:2], "lr": 0.5}, {"params": ps[2:]}], 0.01),
    "head alone": lambda ps: SGD(ps[2:], 0.1),
}
SEEDS = pytest.mark.parametrize("seed", range(4))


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


@SEEDS
@pytest.mark.parametrize("take_step", [own_step, lambda strategy, *rest: strategy.step(*rest)])
@pytest.mark.parametrize("method", [GEM, AGEM])
def test_a_low_rate_holds_for_the_correction_too(method, take_step, seed):
    torch.manual_seed(seed)
    strategy = method(model := make_model().double())
    old, new = ([(x.double(), y) for x, y in make_task(index)] for index in range(2))
    learn(strategy, [10 * old])
    groups = [{"params": model[0].parameters(), "lr": 1e-6}, {"params": model[2].parameters()}]
    optimizer, before = Adam(groups, 1e-2), model[0].weight.detach().clone()
    for batch in 10 * new:
        take_step(strategy, batch, optimizer)
    assert (model[0].weight - before).abs().max() < 3 * 30 * 1e-6


@SEEDS
@pytest.mark.parametrize("search", [None, "strong_wolfe"])
@pytest.mark.parametrize("method", [GEM, AGEM])
def test_lbfgs_breaks_no_constraint(method, search, seed):
    torch.manual_seed(seed)
    strategy, weights = method(model := make_model()), list(model.parameters())
    old, new = ([*map(torch.cat, zip(*make_task(index), strict=True))] for index in range(2))
    train(strategy, 15 * [old])
    strategy.end_task([old])
    optimizer = LBFGS(weights, 0.1, max_iter=5, line_search_fn=search)
    first_loss = cross_entropy(model(new[0]), new[1])
    for _ in range(10):
        row = torch.autograd.grad(cross_entropy(model(old[0]), old[1]), weights)
        before = parameters_to_vector(weights).detach()
        strategy.step(new, optimizer)
        change = parameters_to_vector(weights) - before
        assert torch.cosine_similarity(parameters_to_vector(row), change, 0) < 1e-3
    assert cross_entropy(model(new[0]), new[1]) < first_loss / 2


def test_lbfgs_takes_as_many_passes_as_in_plain_training():
    def passes_of(step):
        torch.manual_seed(0)
        model, passes = make_model(), []
        model.register_forward_pre_hook(lambda *_: passes.append(1))
        step(model, make_task(0)[0], LBFGS(model.parameters(), max_iter=4))
        return len(passes), model.state_dict()

    def plain(model, batch, optimizer):
        def closure():
            optimizer.zero_grad()
            (loss := cross_entropy(model(batch[0]), batch[1])).backward()
            return loss

        optimizer.step(closure)

    assert same_bits(passes_of(lambda model, *rest: Naive(model).step(*rest)), passes_of(plain))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_correction_below_the_rounding_of_half_weights_counts_on_average(dtype):
    for change in (1e-4, -1e-4):
        weights = torch.ones(100_000, dtype=dtype, requires_grad=True)
        weights.grad = torch.zeros_like(weights)
        FlatLayout([weights]).move_by(torch.full((100_000,), change), torch.Generator())
        assert weights.detach().double().mean() - 1 == pytest.approx(change, rel=0.15)


@SEEDS
def test_the_steps_of_bfloat16_weights_hardly_raise_the_memorys_loss(seed):
    def total_rise(project_step):
        torch.manual_seed(seed)
        model = nn.Sequential(nn.Linear(64, 256), nn.Tanh(), nn.Linear(256, 4)).bfloat16()
        x, y = torch.randn(64, 64).bfloat16(), torch.arange(64) % 4
        (gem := GEM(model, margin=0, project_step=project_step)).end_task([(x, y)])
        weights, total = list(model.parameters()), 0
        optimizer = AdamW(weights, 2e-4)
        for _ in range(20):
            row = parameters_to_vector(torch.autograd.grad(cross_entropy(model(x), y), weights))
            before = parameters_to_vector(weights).detach().double()
            gem.step((x, (y + 1) % 4), optimizer)
            total += row.double() @ (parameters_to_vector(weights).detach().double() - before)
        return total

    assert total_rise(True) < 0.1 * total_rise(False)
