"""An LMN whose memory cannot explode, and the GIM that is built on it."""

import copy
import pickle

import pytest
import torch
from helpers import assert_near, reloaded
from torch import nn

from fastcl.nn import GIM, LMN
from fastcl.nn._contraction import contraction
from fastcl.ops import lmn


def gain(w):
    return torch.linalg.matrix_norm(w.double(), 2).item()


def trained(make_optimizer=lambda own: torch.optim.Adam(own, 0.05), **options):
    gim, x, y = GIM(2, 8, **options), torch.randn(8, 9, 2), torch.arange(8) % 2
    for _ in range(2):
        gim.add_task([0, 1])
        optimizer = make_optimizer([p for p in gim.parameters() if p.requires_grad])

        def closure(optimizer=optimizer):
            optimizer.zero_grad()
            (loss := gim(x, y)).backward()
            return loss

        for _ in range(10):
            optimizer.step(closure)
    return gim, x


@pytest.mark.parametrize(
    ("steps", "rate", "seed"),
    [*((10, 0.02, seed) for seed in range(20)), *((500, 0.01, seed) for seed in range(4))],
)
def test_a_plain_loop_at_a_high_rate_learns_two_tasks(steps, rate, seed):
    def make_batch(classes):
        y = torch.tensor(classes)[torch.randint(2, (32,))]
        x = 0.1 * torch.randn(32, steps, 4) + torch.eye(4)[y][:, None]
        return x, torch.randint(1, steps + 1, (32,)), y

    torch.manual_seed(seed)
    gim = GIM(input_size=4, hidden_size=16)
    for classes in ([0, 1], [2, 3]):
        loader = [make_batch(classes) for _ in range(60)]
        gim.add_task(classes)
        optimizer = torch.optim.Adam((p for p in gim.parameters() if p.requires_grad), lr=rate)
        for x, lengths, y in loader:
            optimizer.zero_grad()
            gim(x, y, lengths=lengths).backward()
            optimizer.step()
        gim.end_task(loader)

    x, lengths, y = make_batch([0, 3])
    assert (gim.predict(x, lengths) == y).all()


@pytest.mark.parametrize("size", [1, 2, 33, 200])
@pytest.mark.parametrize("scale", [0, 1e-20, 0.3, 1, 1.9, 2.1, 30, 1e15])
def test_no_matrix_keeps_a_gain_above_1(size, scale):
    for w in (torch.randn(size, size) / size**0.5, torch.eye(size), torch.ones(size, size) / size):
        assert gain(contraction(scale * w)) <= 1 + 2e-6


def test_one_growing_direction_leaves_the_others_as_they_were():
    rotation = nn.init.orthogonal_(torch.empty(5, 5, dtype=torch.float64))
    before, after = (rotation * rotation.new_tensor([1, 1, 1, 1, s]) for s in (1.2, 0.936))
    assert_near(contraction(before), after)
    assert torch.autograd.gradcheck(contraction, before.requires_grad_())


@pytest.mark.parametrize(
    "make_optimizer",
    [
        lambda own: torch.optim.AdamW(own, 1.0),
        lambda own: torch.optim.SGD(own, 1.0, momentum=0.9),
        lambda own: torch.optim.RMSprop(own, 0.1),
        lambda own: torch.optim.LBFGS(own, max_iter=3, line_search_fn="strong_wolfe"),
    ],
    ids=["adamw", "sgd", "rmsprop", "lbfgs"],
)
def test_a_memory_grows_no_faster_than_its_steps_under_any_optimizer(make_optimizer):
    gim, _ = trained(make_optimizer)
    for cell in gim.experts.cells:
        last = cell(torch.ones(1, 20_000, cell.input_size))[1]
        assert last.norm() <= 20_000 * (gain(cell.w_hm) * 8**0.5 + cell.b_m.norm())


@pytest.mark.parametrize("half", [torch.float16, torch.bfloat16])
def test_rounding_to_half_precision_lifts_no_gain(half):
    for size in (3, 64):
        w = nn.init.orthogonal_(torch.empty(size, size)).to(half)
        assert torch.linalg.eigvals(contraction(w).double()).abs().max() <= 1


def test_the_papers_form_takes_its_parameters_as_they_are():
    gim, x = trained(stable_memory=False)
    for cell in (gim.experts.cells[0], LMN(2, 3)):
        cell.w_mm.data *= 1.1
        assert torch.equal(cell(x)[1], lmn(x, *cell.parameters())[2])


@pytest.mark.parametrize("saved_form", [False, True])
@pytest.mark.parametrize("own_form", [False, True])
def test_a_state_brings_its_form(saved_form, own_form):
    """Released states have the paper's, and often a gain above 1."""
    (gim, x), fresh = trained(stable_memory=saved_form), GIM(2, 8, stable_memory=own_form)
    assert gain(gim.experts.cells[1].w_mm) > 1.05
    fresh.load_state_dict(reloaded(gim.state_dict()))
    assert torch.equal(fresh.experts(x), gim.experts(x))
    fresh.add_task([2])
    assert [cell.stable_memory for cell in fresh.experts.cells] == [saved_form] * 2 + [own_form]


def test_a_released_pickle_predicts_as_it_did_and_gains_stable_experts():
    gim, x = trained(stable_memory=False)
    expected = gim.predict_proba(x)
    del gim.experts.stable_memory
    for cell in gim.experts.cells:
        del cell._buffers["scales"], cell._contraction
    opened = pickle.loads(pickle.dumps(gim))
    assert torch.equal(opened.predict_proba(x), expected)
    opened.add_task([2])
    assert opened.experts.cells[2].stable_memory


def test_nothing_but_the_optimizer_changes_a_state():
    gim, x = trained()
    before = copy.deepcopy(gim.state_dict())
    gim(x, torch.ones(8, dtype=torch.int64)).backward()
    gim.predict(x)
    gim.end_task([])
    gim.add_task([5])
    assert all(torch.equal(value, gim.state_dict()[key]) for key, value in before.items())


def test_taking_the_papers_form_changes_no_result():
    gim, x = trained()
    expected = gim.predict_proba(x)
    for cell in gim.experts.cells:
        cell._take_paper_form()
    assert torch.equal(gim.predict_proba(x), expected)


def test_a_resting_layer_sees_every_change_of_its_weights():
    cell, x = LMN(2, 4, stable_memory=True).requires_grad_(False), torch.randn(2, 5, 2)
    with torch.inference_mode():
        cell(x)
    cell(x.requires_grad_())[1].sum().backward()
    for change in (lambda: cell.w_mm.data.mul_(0.5), cell.double):
        change()
        assert torch.equal(cell.weights()[3], contraction(cell.w_mm))
