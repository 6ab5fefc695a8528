import copy
import math

import pytest
import torch
from helpers import assert_near, ragged, reloaded
from torch import nn

import fastcl
from fastcl.nn import GIM, AnalyticGate
from fastcl.nn._reservoir import RandomFeatures

TASKS = [[7, 3], [-1, 100], [4, 8, 5]]
SMALL = {"gate": "analytic", "gate_size": 16, "gate_features": 200}


def task_batch(task, size=40, steps=12, noise=0.1):
    """Each class is a wave of its own frequency, with a random length."""
    which = torch.arange(size) % len(TASKS[task])
    lengths = torch.randint(steps // 2 + 1, steps + 1, (size,))
    phase = (2 * task + which + 1)[:, None] * torch.arange(steps) / lengths[:, None]
    x = torch.stack([phase.sin(), phase.cos()], 2) + noise * torch.randn(size, steps, 2)
    x[torch.arange(steps) >= lengths[:, None]] = math.nan
    return x, lengths, torch.tensor(TASKS[task])[which]


def learned(tasks=3, make_loader=lambda task: [task_batch(task)], **options):
    gim = GIM(2, 4, **(SMALL | options))
    for task in range(tasks):
        gim.add_task(TASKS[task])
        gim.end_task(make_loader(task))
    return gim


def test_equals_ridge_regression_on_all_tasks_at_once():
    gate, batches = AnalyticGate(2, 8, 60), []
    for count in (2, 3):
        x, lengths = ragged(torch.randn(700, 4, 2) + count)
        batches.append((x, lengths, torch.randint(count, (700,))))
        gate.learn_task([batches[-1], batches[-1], [part[:1] for part in batches[-1]]], count)
    x, lengths, y = (torch.cat([a, a, a[:1], b, b, b[:1]]) for a, b in zip(*batches, strict=True))
    y[1401:] += 2
    features = RandomFeatures(gate.state_dict(), x.device)
    phi = features.expand(features.pool(x, lengths)).double()
    ridge = 0.005 + 1e-5 * phi.square().sum() / 60
    weight = torch.linalg.solve(
        phi.T @ phi + ridge * torch.eye(60), phi.T @ torch.eye(5).double()[y]
    )
    assert_near(gate.scores(x, lengths), phi @ weight, 1e-3)


@pytest.mark.parametrize(
    ("size", "steps", "distort"),
    [
        (40, 12, lambda x: x),
        (12, 12, lambda x: x),
        (10, 400, lambda x: x),
        (40, 12, lambda x: x * torch.tensor([1e4, 1e-6]) + torch.tensor([1e6, 0])),
    ],
    ids=["plain", "few samples", "long", "unscaled"],
)
def test_routes_single_sequences_with_its_defaults(size, steps, distort):
    def batch(task, size):
        x, lengths, y = task_batch(task, size, steps)
        return distort(x), lengths, y

    gim = learned(3, lambda task: [batch(task, size)], gate_size=None, gate_features=1000)
    for task in range(3):
        x, lengths, y = batch(task, 30)
        assert (gim.route(x, lengths) == task).float().mean() > 0.95
        assert (gim.predict(x, lengths) == y).float().mean() > 0.9


@pytest.mark.parametrize("first", [0, 1e-3])
def test_first_task_with_little_variety(first):
    """Such as silence: it sets the scaling, and later tasks are far louder."""
    gim = GIM(2, 4, gate="analytic", gate_features=1000)
    gim.add_task([0])
    gim.end_task([(first * torch.randn(20, 12, 2), torch.zeros(20, dtype=torch.int64))])
    for task in range(3):
        gim.add_task(TASKS[task])
        gim.end_task([task_batch(task)])
    for task in range(3):
        x, lengths, _ = task_batch(task)
        assert (gim.route(x, lengths) == task + 1).float().mean() > 0.9


def test_a_sample_does_not_depend_on_its_batch_or_backend():
    gim, (x, lengths, _) = learned(), task_batch(1, 5)
    alone = [gim.gate.scores(x[i : i + 1, :n]) for i, n in enumerate(lengths)]
    for name in ("native", "torch"):
        with fastcl.backend(name), torch.autocast("cpu"):
            assert_near(gim.gate.scores(x, lengths), torch.cat(alone), 1e-4)


def test_experts_settle_what_the_gate_cannot():
    gim, x = GIM(2, 4, **SMALL), torch.randn(1, 3, 2)
    gim.add_task([5, 2])
    gim.end_task([(x.expand(2, 3, 2), torch.tensor([5, 2]))])
    gim.experts.heads[0].weight.data.zero_()
    gim.experts.heads[0].bias.data = torch.tensor([math.log(9), 0])
    assert gim.predict(x).tolist() == [5]
    assert_near(gim.predict_proba(x), torch.tensor([[0.7 * 0.1 + 0.15, 0.7 * 0.9 + 0.15]]), 1e-3)


def test_novelty_groups_and_relatedness():
    gim, (x, lengths, y), unknown = learned(2), task_batch(1), task_batch(2)
    assert gim.novelty(x, lengths).quantile(0.9) < gim.novelty(*unknown[:2]).quantile(0.1)
    assert gim.novelty(torch.full((1, 2, 2), math.nan)).tolist() == [math.inf]
    x[0], lengths[0] = (part[0] for part in task_batch(0)[:2])
    assert gim.route(x, lengths)[:2].tolist() == [0, 1]
    assert gim.route(x, lengths, groups=0 * y).unique().tolist() == [1]
    related = gim.relatedness([task_batch(1)], 1)
    assert related[0] < 0.2 < related[1] == 1


def test_keeps_no_sample_and_changes_no_expert():
    few, many = (learned(2, lambda t, n=n: [task_batch(t, n)]) for n in (4, 3000))
    assert [v.shape for v in few.state_dict().values()] == [
        v.shape for v in many.state_dict().values()
    ]
    x, lengths, _ = task_batch(0)
    before = few.experts(x, lengths, 0)
    few.add_task(TASKS[2])
    few.end_task([task_batch(2)])
    assert torch.equal(few.experts(x, lengths, 0), before)


def test_an_iterator_serves_as_well_as_a_list():
    states = []
    for wrap in (list, iter):
        torch.manual_seed(1)
        states.append(
            learned(2, lambda t, wrap=wrap: wrap([task_batch(t), task_batch(t)])).state_dict()
        )
    torch.testing.assert_close(*states, rtol=0, atol=0)


@pytest.mark.parametrize("done", [0, 2])
def test_resumes_in_the_middle_of_a_task(done):
    gim, fresh, batch = learned(done), GIM(2, 4, **SMALL), task_batch(done)
    gim.add_task(TASKS[done])
    nn.Sequential(fresh).load_state_dict(reloaded(nn.Sequential(gim).state_dict()))
    for model in (gim, fresh):
        model.end_task([batch])
    assert torch.equal(fresh.predict_proba(*batch[:2]), gim.predict_proba(*batch[:2]))


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
def test_a_cast_leaves_the_sums_whole(dtype):
    gim, (x, lengths, y) = learned(), task_batch(2)
    before = copy.deepcopy(gim.gate.state_dict())
    probabilities = gim.to(dtype).predict_proba(x.to(dtype), lengths)
    assert probabilities.dtype == dtype
    assert (gim.classes[probabilities.argmax(1)] == y).float().mean() > 0.9
    torch.testing.assert_close(gim.gate.state_dict(), before, rtol=0, atol=0)


X, Y = torch.zeros(2, 3, 2), torch.tensor([-1, 100])


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda gim: gim.predict(X), r"call end_task\(loader\) first"),
        (lambda gim: gim.add_task([9]), r"call end_task\(loader\) first"),
        (lambda gim: gim.end_task([]), "loader yielded no samples"),
        (lambda gim: gim.end_task([(X, Y), (X / 0, Y)]), "x must be finite"),
        (lambda gim: gim.end_task([(X, Y + 1)]), "y must hold the newest task's classes"),
        (lambda gim: gim.end_task([(X[..., :1], Y)]), "x must have shape"),
        (lambda gim: gim.load_state_dict(learned(gate_features=9).state_dict()), "other settings"),
        (
            lambda gim: gim.load_state_dict(learned(gate="autoencoder").state_dict()),
            "other settings",
        ),
        (lambda _: learned(1).end_task([task_batch(0)]), "has ended already"),
    ],
)
def test_misuse_is_named_and_changes_nothing(misuse, message):
    gim = learned(1)
    gim.add_task(TASKS[1])
    before = copy.deepcopy(gim.state_dict())
    with pytest.raises((RuntimeError, TypeError, ValueError), match=message):
        misuse(gim)
    torch.testing.assert_close(gim.state_dict(), before, rtol=0, atol=0)
    assert gim.predict(X, task=1).shape == (2,)
