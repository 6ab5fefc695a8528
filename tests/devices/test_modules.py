import copy

import pytest
import torch
from helpers import assert_near, assert_same_weights, reloaded, small_gate
from torch.utils._python_dispatch import TorchDispatchMode

from fastcl.data import Scaling
from fastcl.nn import GIM, KAF, MultiHeadClassifier, RidgeHead, TaskMask, _by_length
from fastcl.ops import gem_project
from fastcl.ops._projection import project_reference

GIMS = pytest.mark.parametrize(
    ("cell", "gate"),
    [("lmn", "autoencoder"), ("lstm", "autoencoder"), ("lmn", "analytic"), ("lstm", "analytic")],
)


def make_batch(task):
    y = 2 * task + torch.arange(12, device="cpu") % 2
    x = torch.randn(12, 6, 3, device="cpu") / 3 + y[:, None, None]
    return x, torch.randint(2, 7, (12,), device="cpu"), y


def step(gim, x, lengths, y):
    gim.zero_grad()
    gim(x, y, lengths=lengths).backward()
    torch.optim.SGD([p for p in gim.parameters() if p.requires_grad], 0.1).step()


@GIMS
@pytest.mark.parametrize("is_default", [False, True])
def test_gim_equals_the_cpu(request, device, cell, gate, is_default):
    expected = GIM(3, 5, cell, **small_gate(gate, 100), orthogonality=0.1 * (cell == "lmn"))
    gim, batches = copy.deepcopy(expected).to(device), [make_batch(0), make_batch(1)]
    if is_default:
        request.getfixturevalue("as_default")
    for task, (x, lengths, y) in enumerate(batches):
        with torch.device("cpu"):
            expected.add_task([2 * task, 2 * task + 1])
            start = reloaded(expected.state_dict())
            step(expected, x, lengths, y)
            expected.end_task([(x, lengths, y)])
            probabilities, novelty = (
                expected.predict_proba(x, lengths),
                expected.novelty(x, lengths),
            )
        gim.add_task([2 * task, 2 * task + 1])
        gim.load_state_dict(start)
        step(gim, x.to(device), lengths, y.to(device))
        gim.end_task([(x, lengths, y)])

    assert_same_weights(gim, expected, 1e-3)
    x = x.to(device)
    for own in (lengths, lengths.to(device)):
        assert_near(gim.predict_proba(x, own), probabilities, 1e-2)
        assert_near(gim.novelty(x, own), novelty, 1e-2)
        assert gim.predict(x, own).tolist() == probabilities.argmax(1).tolist()
        assert {*gim.predict(x, own, task=0).tolist()} <= {0, 1}
    assert len({*gim.route(x, lengths, groups=0 * y).tolist()}) == 1
    assert gim.relatedness([batches[1]], 1)[1] == 1


@GIMS
def test_a_gim_step_never_waits(device, waits, cell, gate):
    gim = GIM(3, 5, cell, **small_gate(gate, 100), orthogonality=0.1 * (cell == "lmn")).to(device)
    for task in range(3):
        x, lengths, y = make_batch(task)
        gim.add_task([2 * task, 2 * task + 1])
        gim.end_task([(x, lengths, y)])
    x = x.to(device)
    step(gim, x, lengths, y)
    with waits() as places:
        step(gim, x, lengths, y)
    assert places == []


@pytest.mark.parametrize("has_lengths", [False, True])
def test_nor_does_one_on_many_frames(device, waits, monkeypatch, has_lengths):
    monkeypatch.setattr(_by_length, "_FRAMES_AT_ONCE", 20)
    gim, (x, lengths, y) = GIM(3, 5).to(device), (own.to(device) for own in make_batch(0))
    gim.add_task([0, 1])
    step(gim, x, lengths, y)
    with waits() as places:
        step(gim, x, lengths if has_lengths else None, y)
    assert places == []


def test_scaling_keeps_a_large_offset(device):
    frames = 1e6 + torch.randn(50, 3)
    actual = Scaling.fit(frames.to(device))(frames.to(device))
    assert actual.device == device
    assert_near(actual, Scaling.fit(frames)(frames))


def test_ridge_head(device):
    features, labels = torch.randn(20, 6), torch.arange(20) % 3
    head, expected = RidgeHead(6), RidgeHead(6)
    expected.add(features, labels)
    head.add(features[:9], labels[:9])
    head.add(features[9:].to(device), labels[9:].to(device))
    assert_near(head(features.to(device)), expected(features))


def test_heads_and_kaf(device):
    x, task = torch.randn(4, 4), torch.tensor([0, 1, 1, 0])
    for module in (MultiHeadClassifier(4, [2, 3]), TaskMask([[0, 1], [2, 3]])):
        moved = copy.deepcopy(module).to(device)
        for own in (task, task.to(device), 1):
            expected = module(x, task if torch.is_tensor(own) else own)
            torch.testing.assert_close(moved(x.to(device), own).cpu(), expected)
    kaf = KAF(4)
    assert_near(copy.deepcopy(kaf).to(device)(x.to(device)), kaf(x))


def test_a_bad_task_on_the_device_shows_as_nan(device):
    mask = TaskMask([[0, 1], [2, 3]]).to(device)
    masked = mask(torch.ones(3, 4, device=device), torch.tensor([-1, 1, 2], device=device))
    assert masked.isnan().any(1).tolist() == [True, False, True]


def test_projection(device):
    rows = torch.randn(5, 300)
    grad = torch.randn(300) - rows.sum(0)
    actual = gem_project(grad.to(device), rows.to(device))
    assert actual.device == device
    assert_near(actual, gem_project(grad, rows))


def test_the_projections_reference_takes_few_launches(device, waits):
    class Counting(TorchDispatchMode):
        launches = 0

        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            result = op(*args, **(kwargs or {}))
            self.launches += torch.is_tensor(result) and not result.is_cpu and not op.is_view
            return result

    rows = torch.randn(19, 1_100_000).to(device)
    grad = -rows.sum(0)
    with Counting() as mode, waits() as places:
        project_reference(grad, rows, 0, 0)
    assert mode.launches < 30
    assert len(places) == 1
