import copy
import math

import pytest
import torch
from helpers import assert_near, ragged, reloaded
from torch import nn

import fastcl
from fastcl.nn import GIM, AnalyticGate
from fastcl.nn._features import features_of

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


@pytest.mark.parametrize(
    ("features", "size", "gram_rows"),
    [(30, 700, None), (600, 100, 402), (600, 200, None)],
    ids=["narrow", "few samples", "few at first"],
)
def test_equals_ridge_regression_on_all_tasks_at_once(features, size, gram_rows):
    gate, batches, F = AnalyticGate(2, features=features), [], 2 * features
    for count in (2, 3):
        x, lengths = ragged(torch.randn(size, 4, 2) + count)
        batches.append((x, lengths, torch.randint(count, (size,))))
        state, gate = reloaded(gate.state_dict()), AnalyticGate(2, features=features)
        gate.load_state_dict(state)
        gate.learn_task([batches[-1], batches[-1], [part[:1] for part in batches[-1]]], count)
    x, lengths, y = (torch.cat([a, a, a[:1], b, b, b[:1]]) for a, b in zip(*batches, strict=True))
    y[2 * size + 1 :] += 2
    phi = features_of(gate.state_dict())(x, lengths).double()
    ridge = 0.003 + 1e-5 * phi.square().sum() / F
    weight = torch.linalg.solve(
        phi.T @ phi + ridge * torch.eye(F), phi.T @ torch.eye(5).double()[y]
    )
    assert_near(gate.scores(x, lengths), phi @ weight, 1e-3)
    assert gate.state_dict()["gram"].shape == ((gram_rows, F) if gram_rows else (F * (F + 1) // 2,))


def test_a_small_state_holds_the_gram_matrix_and_no_sample():
    gate, (x, lengths, _) = AnalyticGate(2), task_batch(0, 20)
    gate.learn_task([(x, lengths, torch.arange(20) % 2)], 2)
    phi, factor = features_of(gate.state_dict())(x, lengths), gate.state_dict()["gram"]
    assert_near(factor.T @ factor, phi.T @ phi, 1e-5)
    # Orthogonal rows are the matrix's eigenvectors, which the matrix alone determines.
    assert_near(factor @ factor.T, factor.square().sum(1).diag(), 1e-5)
    assert sum(value.nbytes for value in gate.state_dict().values()) < 1e6


def test_the_order_of_the_first_task_changes_nothing():
    (x, lengths, _), y, scores = task_batch(0, 600), torch.arange(600) % 2, []
    for parts in (torch.arange(600).split(600), torch.randperm(600).split(70)):
        torch.manual_seed(1)
        gate = AnalyticGate(2, features=100)
        gate.learn_task([(x[rows], lengths[rows], y[rows]) for rows in parts], 2)
        scores.append(gate.scores(x, lengths))
    assert_near(*scores, 1e-3)


def test_tells_a_short_pattern_anywhere_in_a_long_series():
    def batch():
        x, y = 0.3 * torch.randn(60, 600, 1), torch.arange(60) % 2
        for row, start in enumerate(torch.randint(560, (60,))):
            x[row, start : start + 40, 0] += torch.sin((0.5 + 0.5 * y[row]) * torch.arange(40))
        return x, None, y

    gate, (x, _, y) = AnalyticGate(1), batch()
    gate.learn_task([batch()], 2)
    assert (gate.scores(x).argmax(1) == y).float().mean() > 0.95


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
            lambda gim: gim.load_state_dict(
                learned(gate="autoencoder", gate_features=2000).state_dict()
            ),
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
