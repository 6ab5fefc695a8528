import copy
import math

import pytest
import torch
from helpers import assert_near
from strategy_cases import Bias, blank, grown, make_model, make_task
from torch import nn
from torch.nn.functional import cross_entropy

from fastcl.strategies import EWC


def fisher_of(model, loader, **options):
    ewc = EWC(model, **options)
    ewc.end_task(loader)
    return ewc.importance


def with_fishers(*fishers, **options):
    """EWC whose tasks have these diagonal Fishers. Task t ends with every weight at t."""
    model = nn.Linear(len(fishers[0]), 1, bias=False)
    linear_loss = {"forward": lambda m, x: m(x), "loss": lambda out, _: out.mean()}
    ewc = EWC(model, fisher="empirical", **linear_loss, **options)
    for task, fisher in enumerate(fishers):
        model.weight.data.fill_(task)
        ewc.end_task([torch.tensor([fisher]).sqrt()])
    return model, ewc


@pytest.mark.parametrize("fisher", ["exact", "empirical", "predicted", "sampled"])
@pytest.mark.parametrize("size", [1, 2])
def test_squares_each_sample_not_the_batch(fisher, size):
    model = nn.Linear(1, 2, bias=False)
    model.weight.data.zero_()
    loader = zip(torch.ones(2, 1).split(size), torch.tensor([0, 1]).split(size), strict=True)
    assert_near(fisher_of(model, loader, fisher=fisher)["weight"], torch.full((2, 1), 0.25))


@pytest.mark.parametrize(
    ("fisher", "expected"), [("exact", 0.1875), ("empirical", 0.5625), ("predicted", 0.0625)]
)
def test_estimates_by_hand_beside_a_masked_class(fisher, expected):
    importance = fisher_of(Bias(math.log(3), 0, -math.inf), [blank(1, 1)], fisher=fisher)
    assert importance["logits"].tolist() == pytest.approx([expected, expected, 0])


def test_sampled_estimate_tends_to_the_exact_one():
    model, batch = make_model(), (torch.randn(20_000, 6), torch.zeros(20_000).long())
    exact, sampled = (fisher_of(model, [batch], fisher=name) for name in ("exact", "sampled"))
    assert_near(sampled["0.weight"], exact["0.weight"], 0.05)
    assert not torch.equal(sampled["0.weight"], exact["0.weight"])


class Tricky(nn.Module):
    """The table, its layer and the weight of `tied` need a pass per sample."""

    def __init__(self):
        super().__init__()
        names = ("plain", "twice", "tied", "on_steps", "on_table", "hooked", "last")
        self.layers = nn.ModuleDict({name: nn.Linear(4, 4) for name in names})
        self.layers.hooked.register_forward_hook(lambda module, inputs, output: 3 * output)
        self.norm, self.table = nn.LayerNorm(4), nn.Parameter(torch.randn(5, 4))

    def forward(self, x):
        layers = self.layers
        h = layers.plain(layers.on_steps(x).tanh().mean(1)).relu_()
        h = layers.twice(layers.twice(h).tanh()) + h * layers.on_table(self.table).tanh().sum(0)
        h = layers.tied(self.norm(h)).tanh() @ layers.tied.weight
        return layers.last(layers.hooked(h).tanh())


def squared_gradients(model, losses):
    grads = [torch.autograd.grad(loss, model.parameters(), retain_graph=True) for loss in losses]
    return [sum(g.square() for g in column) for column in zip(*grads, strict=True)]


@pytest.mark.parametrize("fisher", ["exact", "empirical", "weighted"])
def test_equals_the_definition_on_a_tricky_model(fisher):
    model, x, y = Tricky().double(), torch.randn(8, 3, 4).double(), torch.randint(4, (8,))
    log_probs = model(x).log_softmax(1)
    terms, options = log_probs[range(8), y], {"fisher": "empirical"}
    if fisher == "exact":
        terms, options = (log_probs * log_probs.detach().exp().sqrt()).flatten(), {}
    elif fisher == "weighted":  # A lone sample's class weight cancels in the mean.
        weight = torch.tensor([1.0, 5, 2, 9]).double()
        options["loss"] = lambda output, batch: cross_entropy(output, batch[1], weight)
    importance = fisher_of(model, zip(x.split(5), y.split(5), strict=True), **options)
    for (name, _), total in zip(
        model.named_parameters(), squared_gradients(model, terms), strict=True
    ):
        assert_near(importance[name], total / 8, 1e-10)


def test_linear_layers_need_no_pass_per_sample():
    model, sizes = make_model(), []
    model.register_forward_hook(lambda _, inputs, output: sizes.append(len(output)))
    with torch.no_grad():
        fisher_of(model, make_task(0), max_samples=40)
    # The checks of the layout, of the likelihood and of the layers, and then the work.
    assert sizes == [3, 2, 3, 13, 1, 3, 13, 13, 14]


def test_penalty_and_its_gradient():
    model, ewc = with_fishers([1.0, 3.0], strength=2)
    model.weight.data += 1
    penalty = ewc.penalty(None)
    penalty.backward()
    assert [penalty.item(), *model.weight.grad[0].tolist()] == pytest.approx([4, 2, 6])


def test_each_task_keeps_its_own_anchor():
    model, ewc = with_fishers([2.0, 0.0], [1.0, 0.0], [4.0, 5.0], strength=2)
    model.weight.data.fill_(5)
    assert ewc.penalty(None).item() == pytest.approx(2 * 25 + 1 * 16 + 4 * 9 + 5 * 9)


def test_online_decays_and_has_one_anchor():
    model, ewc = with_fishers([2.0], [1.0], strength=2, decay=0.5)
    assert ewc.importance["weight"].item() == pytest.approx(2)
    model.weight.data.fill_(4)
    assert ewc.penalty(None).item() == pytest.approx(2 * 9)


def test_grown_head_keeps_its_old_rows_and_frees_the_new():
    model = nn.Sequential(nn.Linear(4, 2))
    ewc = EWC(model, strength=1)
    ewc.end_task([(torch.randn(8, 4), torch.randint(2, (8,)))])
    old = ewc.importance["0.weight"]
    model[0] = grown(model[0], 5)
    model[0].weight.data += 1
    ewc.penalty(None).backward()
    assert_near(model[0].weight.grad, torch.cat([old, torch.zeros(3, 4)]))


def test_half_precision_model_keeps_a_float32_fisher():
    model, task = make_model().bfloat16(), [(x.bfloat16(), y) for x, y in make_task(0)]
    wide = fisher_of(copy.deepcopy(model).float(), [(x.float(), y) for x, y in task])
    assert_near(fisher_of(model, task)["0.weight"], wide["0.weight"], 0.05)


def test_one_output_and_no_loss_needs_a_likelihood():
    with pytest.raises(ValueError, match=r"what the outputs \[1, 1\] are; pass likelihood="):
        fisher_of(Bias(0.0), [blank(0)])


def test_non_finite_fisher_is_refused():
    with pytest.raises(ValueError, match="Fisher of logits is not finite"):
        fisher_of(Bias(math.nan, 0), [blank(0)])


@pytest.mark.parametrize("scale", [1e-30, 1, 1e20])
def test_auto_strength_ignores_the_fishers_scale(scale):
    model, ewc = with_fishers([scale, 3 * scale], strength="auto")
    model.weight.data.fill_(2)
    assert ewc.penalty(None).item() == pytest.approx((0.015 + 0.045) * 4 / 2)


def test_auto_strength_keeps_sgd_stable_over_many_tasks():
    model, ewc = with_fishers(*20 * [[1e6] + 99 * [1e-3]], strength="auto")
    assert ewc.importance["weight"].max() == 1
    optimizer = torch.optim.SGD(model.parameters(), 0.9)
    for _ in range(50):
        ewc.step(torch.zeros(1, 100), optimizer)
    assert 0 < model.weight[0, 0] < 19


def test_auto_strength_of_a_zero_fisher_is_no_penalty():
    assert with_fishers([0.0, 0.0], strength="auto")[1].importance == {}
