"""GIM on inputs with no answer, labels that return, glitches and very uneven lengths."""

import math

import pytest
import torch
from helpers import assert_near, small_gate

from fastcl.nn import GIM, AnalyticGate, _by_length

gates = pytest.mark.parametrize("gate", ["autoencoder", "analytic"])


def samples(*labels, count=30):
    y = torch.tensor(labels).repeat(count)
    return torch.eye(4)[y][:, None] + 0.3 * torch.randn(len(y), 5, 4), y


def taught(gate, *tasks):
    """Its experts have learned nothing."""
    gim = GIM(4, 6, **small_gate(gate, 100, 8))
    for x, y in tasks:
        gim.add_task(y.unique().tolist())
        gim.end_task([(x, y)])
    return gim


@gates
@pytest.mark.parametrize("task", [None, 1])
def test_a_nan_frame_gets_no_label_and_spoils_no_other_row(gate, task):
    gim, (x, _) = taught(gate, samples(0, 1), samples(2, 3)), samples(0, 1, 2, count=1)
    x[1, 2, 0] = math.nan
    assert gim.predict_proba(x).isnan().any(1).tolist() == [False, True, False]
    with pytest.raises(ValueError, match="sequence 1 has no label"):
        gim.predict(x, task=task)


@pytest.mark.parametrize("steps", [100, 2000])
def test_the_analytic_gate_answers_for_experts_that_diverge(steps):
    gim, (x, y) = taught("analytic", samples(0, 1), samples(2, 3)), samples(0, 1, 2, 3, count=2)
    for cell in gim.experts.cells:
        cell._take_paper_form()
        cell.w_mm.data *= 1.6
    x = x.repeat(1, steps // 5, 1)
    assert_near(gim.predict_proba(x), gim.gate.scores(x))
    with pytest.raises(ValueError, match="expert has diverged"):
        gim.predict(x[y < 2], task=0)


def test_a_label_that_comes_in_instalments_is_one_class():
    first, (x, y), (unseen, _) = samples(0, 1), samples(2, count=60), samples(0, 1, 2, 3)
    models = []
    for parts in (1, 6):
        torch.manual_seed(1)
        models.append(taught("analytic", first, *zip(x.chunk(parts), y.chunk(parts), strict=True)))
        for head in models[-1].experts.heads:
            head.weight.data.zero_(), head.bias.data.zero_()
    whole, split = models
    assert_near(split.novelty(unseen), whole.novelty(unseen), 1e-3)
    assert_near(split.predict_proba(unseen), whole.predict_proba(unseen), 1e-3)


@gates
def test_predict_is_the_likeliest_when_tasks_share_labels(gate):
    gim, x = taught(gate, samples(0, 1), samples(1, 2), samples(1, 3)), torch.randn(300, 5, 4)
    assert torch.equal(gim.predict(x), gim.classes[gim.predict_proba(x).argmax(1)])


def test_a_glitch_does_not_blind_the_analytic_gate():
    (x, y), (test, truth), gate = samples(0, 1, 2, 3), samples(0, 1, 2, 3), AnalyticGate(4, 16, 200)
    x[7, 1] = 9.97e36
    gate.learn_task([(x, None, y)], 4)
    assert (gate.scores(test).argmax(1) == truth).float().mean() > 0.95


@gates
def test_running_by_length_changes_no_result(gate, monkeypatch):
    gim, x = taught(gate, samples(0, 1), samples(2, 3)), torch.randn(9, 40, 4)
    lengths, y = torch.tensor([3, 40, 1, 9, 22, 3, 40, 2, 5]), torch.arange(9) % 2 + 2

    def results():
        learning = [p for p in gim.parameters() if p.requires_grad]
        grads = torch.autograd.grad(gim(x, y, lengths), learning)
        answers = gim.predict(x, lengths), gim.predict(x, lengths, task=y - 2)
        return [*grads, gim.predict_proba(x, lengths), *(own.float() for own in answers)]

    expected = results()
    monkeypatch.setattr(_by_length, "_FRAMES_AT_ONCE", 45)
    for ours, theirs in zip(results(), expected, strict=True):
        assert_near(ours, theirs, 1e-4)
