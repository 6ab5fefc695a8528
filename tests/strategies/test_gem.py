import copy
import math
import pickle

import pytest
import torch
from helpers import assert_near, padded
from strategy_cases import learn, make_model, make_task, same_bits, train
from torch import nn
from torch.nn.functional import cross_entropy
from torch.nn.utils import parameters_to_vector

from fastcl.nn import LMN
from fastcl.ops import gem_project
from fastcl.strategies import GEM


class Dot(nn.Module):
    """Its loss has the batch's mean input as its gradient."""

    def __init__(self):
        super().__init__()
        self.a, self.b, self.idle = (nn.Parameter(torch.zeros(())) for _ in range(3))

    def forward(self, x):
        return self.a * x[:, 0] + self.b * x[:, 1]


def gem_with_rows(*rows, margin=0, **options):
    model = Dot()
    gem = GEM(
        model, 4, margin, forward=lambda m, x: m(x), loss=lambda out, _: out.mean(), **options
    )
    for row in rows:
        gem.end_task([torch.tensor([row])])
    return model, gem


def flat_gradient(model, loss):
    return parameters_to_vector(torch.autograd.grad(loss, list(model.parameters())))


def assert_projects_onto(gem, memory_loss):
    """Checks GEM's row through a gradient that opposes `memory_loss`."""
    model = gem.model
    row = flat_gradient(model, memory_loss)
    grad = 0.1 * row.std() * torch.randn_like(row) - row
    for parameter, part in zip(
        model.parameters(), grad.split([p.numel() for p in model.parameters()]), strict=True
    ):
        parameter.grad = part.view_as(parameter).clone()
    gem.before_step()
    actual = parameters_to_vector(p.grad for p in model.parameters())
    assert_near(actual, gem_project(grad, row[None]), 1e-4)


def test_parameter_without_a_gradient_gets_its_share(backend):
    model, gem = gem_with_rows([1.0, 1.0])
    model.a.grad = torch.tensor(-1.0)
    gem.before_step()
    assert [model.a.grad, model.b.grad] == pytest.approx([-0.5, 0.5])
    assert model.idle.grad is None


def test_one_row_per_task_and_the_margin():
    model, gem = gem_with_rows([1.0, 0.0], [0.0, 1.0], margin=0.5)
    gem.step(torch.tensor([[-0.1, 1.0]]), torch.optim.SGD(model.parameters(), lr=1))
    assert [model.a.item(), model.b.item()] == pytest.approx([-0.4, -1.5])


def test_sample_size_takes_a_fresh_part_of_the_memory_each_step():
    model, gem = gem_with_rows(sample_size=1)
    gem.end_task([torch.eye(2)])
    results = set()
    for _ in range(20):
        model.a.grad, model.b.grad = torch.tensor(-1.0), torch.tensor(-1.0)
        gem.before_step()
        results.add((model.a.grad.item(), model.b.grad.item()))
    assert results == {(0, -1), (-1, 0)}


def test_refresh_every_staggers_the_tasks_and_uses_every_row():
    passes = []
    model, gem = gem_with_rows([1.0, 0.0], [2.0, 0.0], [0.0, 3.0], [4.0, 0.0], refresh_every=3)
    model.register_forward_hook(lambda _, inputs, out: passes[-1].append(int(inputs[0].sum())))

    def step():
        passes.append([])
        model.a.grad, model.b.grad = torch.tensor(-1.0), torch.tensor(-1.0)
        gem.before_step()
        assert [model.a.grad, model.b.grad] == pytest.approx([0, 0], abs=1e-6)

    for _ in range(5):
        step()
    assert passes == [[1, 2, 3, 4], [2], [3], [1, 4], [2]]
    model.idle.requires_grad_(False)  # The kept rows no longer fit.
    step()
    gem.end_task([torch.tensor([[5.0, 0.0]])])
    step()
    assert passes[5:] == [[1, 2, 3, 4], [1, 2, 3, 4, 5]]


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda gem: pickle.loads(pickle.dumps(gem))])
def test_a_copy_goes_on_like_the_original(clone):
    gem, task = GEM(make_model(), margin=0.5, refresh_every=2), make_task(1)
    learn(gem, [make_task(0)])
    train(gem, task)
    other = clone(gem)
    assert same_bits(learn(gem, [task]), learn(other, [task]))


def test_chunks_give_the_one_batch_gradient():
    model, x, y = nn.Linear(5, 3), torch.randn(256, 5), torch.randint(3, (256,))
    sizes = []
    model.register_forward_hook(lambda _, inputs, output: sizes.append(len(output)))
    gem = GEM(model, memory_size=256, chunk_size=100)
    gem.end_task(zip(x.split(64), y.split(64), strict=True))
    assert_projects_onto(gem, cross_entropy(model(x), y))
    assert sizes == [3, 2, 3, 256, 85, 85, 86]  # The first three check the batch's layout.


@pytest.mark.parametrize("collates", [False, True])
@pytest.mark.parametrize("as_dict", [False, True])
def test_one_memory_holds_batches_of_two_paddings(as_dict, collates):
    model = nn.ModuleDict({"lmn": LMN(2, 4), "head": nn.Linear(4, 3)})
    lengths, y = torch.tensor([7, 2, 5, 12, 3]), torch.randint(3, (5,))
    x = padded(torch.randn(5, 12, 2), lengths)
    keys = ("x", "lengths", "y") if as_dict else range(3)

    def batch_of(*fields):
        return dict(zip(keys, fields, strict=True)) if as_dict else fields

    def forward(model, batch):
        return model.head(model.lmn(batch[keys[0]], batch[keys[1]])[1])

    def collate(items):
        xs, *others = ([item[key] for item in items] for key in keys)
        return batch_of(nn.utils.rnn.pad_sequence(xs, True), *map(torch.stack, others))

    gem = GEM(
        model,
        forward=forward,
        loss=lambda output, batch: cross_entropy(output, batch[keys[2]]),
        collate=collate if collates else None,
    )
    gem.end_task([batch_of(x[:3, :7], lengths[:3], y[:3]), batch_of(x[3:], lengths[3:], y[3:])])
    assert_projects_onto(gem, cross_entropy(forward(model, batch_of(x, lengths, y)), y))


def test_memory_pass_is_in_eval_mode_and_leaves_no_trace():
    model = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Dropout(), nn.Linear(4, 2))
    x, y = torch.randn(8, 3), torch.randint(2, (8,))
    gem = GEM(model)
    gem.end_task([(x, y)])
    memory_loss = cross_entropy(model.eval()(x), y)
    model.train()[0].eval()
    buffers = copy.deepcopy(list(model.buffers()))
    gem.penalty((x, y))  # So it knows that training is in float32.
    gem.before_step = torch.autocast("cpu", torch.bfloat16)(gem.before_step)
    assert_projects_onto(gem, memory_loss)
    assert [module.training for module in model] == [False, True, True, True]
    assert all(map(torch.equal, model.buffers(), buffers))


def test_overflowed_row_is_dropped_with_one_warning():
    model, gem = gem_with_rows([math.inf, 1.0], [1.0, 0.0])
    optimizer = torch.optim.SGD(model.parameters(), lr=1)
    with pytest.warns(RuntimeWarning, match="not finite"):
        gem.step(torch.tensor([[-1.0, -1.0]]), optimizer)
    gem.step(torch.tensor([[-1.0, -1.0]]), optimizer)
    assert [model.a.item(), model.b.item()] == pytest.approx([0, 2])


def test_overflowed_gradient_is_left_for_the_scaler():
    model, gem = gem_with_rows([1.0, 1.0])
    model.a.grad, model.b.grad = torch.tensor(-math.inf), torch.tensor(2.0)
    gem.before_step()
    assert [model.a.grad, model.b.grad] == [-math.inf, 2]


def test_sparse_gradients_stay_sparse():
    model = nn.Embedding(4, 2, sparse=True)
    gem = GEM(model, loss=lambda output, batch: (output * batch[1]).sum())
    gem.end_task([(torch.tensor([1]), torch.tensor([[1.0, 0.0]]))])
    gem.step(
        (torch.tensor([1]), torch.tensor([[-1.0, 3.0]])), torch.optim.SparseAdam(model.parameters())
    )
    assert model.weight.grad.is_sparse
    assert model.weight.grad.to_dense()[1].tolist() == pytest.approx([0, 3])
