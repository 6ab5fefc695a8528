import copy
import math
import weakref

import pytest
import torch
from helpers import assert_near, ragged, reloaded
from torch import nn

import fastcl
from fastcl.nn import GIM, AnalyticGate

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


@pytest.mark.parametrize(("features", "size"), [(30, 700), (600, 100), (600, 400)])
def test_equals_one_task_with_all_classes(features, size):
    gate, batches = AnalyticGate(2, features=features, length=4), []
    joint = copy.deepcopy(gate)
    for first, count in (0, 2), (2, 3):
        (x, lengths), y = ragged(torch.randn(size, 4, 2) + count), torch.randint(count, (size,))
        batches.append((x, lengths, first + y))
        state, gate = reloaded(gate.state_dict()), AnalyticGate(2, features=features, length=4)
        gate.load_state_dict(state)
        gate.learn_task([(x[:1], lengths[:1], y[:1]), (x[1:], lengths[1:], y[1:])], count)
    joint.learn_task(batches, 5)
    assert_near(gate.scores(x, lengths), joint.scores(x, lengths), 1e-3)
    assert_near(gate.novelty(x, lengths), joint.novelty(x, lengths), 1e-3)


def test_a_class_with_no_sample_is_never_the_answer():
    gate, (x, lengths, _) = AnalyticGate(2, features=100), task_batch(0)
    gate.learn_task([(x, lengths, 2 * (torch.arange(40) % 2))], 3)
    assert gate.scores(x, lengths).amax(0).round().tolist() == [1, 0, 1]


def test_end_task_reads_its_loader_once_and_keeps_few_batches():
    class Loader:
        reads, alive, most = 0, weakref.WeakValueDictionary(), 0

        def __iter__(self):
            self.reads += 1
            for index in range(40):
                batch = task_batch(0, 100)
                self.alive[index] = batch[2]
                self.most = max(self.most, len(self.alive))
                yield batch

    loader = Loader()
    learned(1, lambda _: loader)
    assert loader.reads == 1
    assert loader.most <= 3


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
    """Such as silence, beside which later tasks are far louder."""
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
