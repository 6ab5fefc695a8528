"""EWC and LwF on outputs that are not one softmax, and means under weights and ignored labels."""

import math

import pytest
import torch
from helpers import assert_near
from strategy_cases import Bias, blank, grown, make_task, train
from torch import nn
from torch.nn import functional as F

from fastcl.strategies import AGEM, EWC, GEM, LwF, Naive, Replay

KL = 4 * (0.5 * math.log(0.5 / 0.75) + 0.5 * math.log(0.5 / 0.25))  # at temperature 2


def on_target(function, **options):
    return lambda output, batch: function(output, batch[-1], **options)


BCE, MSE = on_target(F.binary_cross_entropy_with_logits), on_target(F.mse_loss)


def lwf_after_shift(model, bias, batch, **options):
    """The penalty once the first output has risen from 0 by 2 log 3."""
    bias.data.zero_()
    lwf = LwF(model, **options)
    lwf.end_task([batch])
    assert lwf.penalty(batch) == 0
    bias.data[0] += 2 * math.log(3)
    return lwf.penalty(batch).item()


@pytest.mark.parametrize(
    ("width", "options", "expected"),
    [
        (1, {"loss": BCE}, KL),
        (3, {"loss": BCE}, KL),
        (3, {"loss": on_target(F.binary_cross_entropy_with_logits, pos_weight=torch.rand(3))}, KL),
        (3, {"likelihood": "bernoulli"}, KL),
        (1, {"loss": lambda output, batch: BCE(output.squeeze(), [batch[1].squeeze()])}, KL),
        (1, {"loss": MSE}, 2 * math.log(3) ** 2),
        (
            3,
            {"loss": lambda output, batch: F.mse_loss(output, 1e6 * batch[1])},
            2 * math.log(3) ** 2,
        ),
        (3, {"loss": on_target(F.l1_loss), "likelihood": "gaussian"}, 2 * math.log(3) ** 2),
    ],
)
def test_lwf_on_independent_outputs(width, options, expected):
    model, batch = nn.Linear(2, width), (torch.zeros(4, 2), torch.ones(4, width))
    assert lwf_after_shift(model, model.bias, batch, **options) == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize(
    "loss",
    [
        None,
        on_target(F.cross_entropy, ignore_index=255, label_smoothing=0.1),
        lambda output, batch: F.nll_loss(output.log_softmax(1), batch[1]),
        lambda output, batch: (
            F.cross_entropy(output, batch[1]) + 1e-4 * output.logsumexp(1).square().mean()
        ),
    ],
)
@pytest.mark.parametrize("side", [2, 5])
def test_lwf_on_segmentation(loss, side):
    model, batch = nn.Conv2d(1, 2, 1), (torch.zeros(2, 1, 3, side), torch.zeros(2, 3, side).long())
    assert lwf_after_shift(model, model.bias, batch, loss=loss) == pytest.approx(KL, rel=1e-4)


def test_log_probabilities_and_soft_labels_are_categorical():
    model = nn.Sequential(nn.Linear(1, 2), nn.LogSoftmax(1))
    assert lwf_after_shift(
        model, model[0].bias, blank(0, 1), loss=on_target(F.nll_loss)
    ) == pytest.approx(KL, rel=1e-4)
    soft = torch.zeros(2, 1), torch.tensor([[0.2, 0.8], [1, 0]])
    assert lwf_after_shift(model[0], model[0].bias, soft) == pytest.approx(KL, rel=1e-4)


def test_lwf_keeps_old_sigmoids_that_the_new_loss_leaves_out():
    model, x = nn.Sequential(nn.Linear(3, 2)), torch.zeros(4, 3)
    model[0].bias.data.zero_()
    lwf = LwF(model, loss=lambda output, batch: BCE(output[:, -2:], batch))
    lwf.end_task([(x, torch.ones(4, 2))])
    model[0] = grown(model[0], 4)
    model[0].bias.data[1:] += 2 * math.log(3)
    assert lwf.penalty((x, torch.ones(4, 2))).item() == pytest.approx(KL, rel=1e-4)


@pytest.mark.parametrize("method", [EWC, LwF])
@pytest.mark.parametrize(
    "options",
    [
        {},  # The loop computes its own loss, on targets that are no classes.
        {"loss": on_target(F.l1_loss)},
        {"loss": on_target(F.poisson_nll_loss)},
        {"loss": on_target(F.binary_cross_entropy), "forward": lambda m, b: m(b[0]).sigmoid()},
    ],
)
def test_a_likelihood_that_cannot_be_told_is_asked_for(method, options):
    with pytest.raises(ValueError, match=r'cannot tell .* pass likelihood="categorical"'):
        method(nn.Linear(2, 3), **options).end_task([(torch.randn(4, 2), torch.ones(4, 3))])


def test_with_no_loss_and_no_target_nothing_is_guessed():
    with pytest.raises(ValueError, match=r"cannot tell from the loss.*pass likelihood="):
        EWC(nn.Linear(2, 3), forward=lambda model, x: model(x)).end_task([torch.randn(4, 2)])


def test_the_default_loss_refuses_a_regression():
    with pytest.raises(ValueError, match=r"output \[4, 1\] has no classes; pass loss="):
        train(Naive(nn.Linear(2, 1)), [(torch.randn(4, 2), torch.randn(4, 1))])
    with pytest.warns(RuntimeWarning, match="neither classes nor their probabilities"):
        train(Naive(nn.Linear(2, 3)), [(torch.randn(4, 2), torch.ones(4, 3))])


@pytest.mark.parametrize(
    ("loss", "fisher", "expected"),
    [
        (BCE, "exact", [0.25, 0.1875]),
        (BCE, "sampled", [0.25, 0.1875]),
        (BCE, "predicted", [0.25, 0.0625]),
        (MSE, "exact", [1, 1]),
        (MSE, "sampled", [1, 1]),
    ],
)
def test_fisher_of_independent_outputs(loss, fisher, expected):
    model = nn.Linear(1, 2)
    model.bias.data = torch.tensor([0, math.log(3)])
    ewc = EWC(model, fisher=fisher, loss=loss)
    ewc.end_task([(torch.zeros(20_000, 1), torch.ones(20_000, 2))])
    assert ewc.importance["bias"].tolist() == pytest.approx(
        expected, rel=0.04 if fisher == "sampled" else 1e-4
    )


def test_estimates_that_cannot_serve_name_one_that_can():
    with pytest.raises(ValueError, match="is zero for a regression"):
        EWC(Bias(0.0), fisher="predicted", loss=MSE).end_task(
            [(torch.ones(2, 1), torch.ones(2, 1))]
        )
    batch = torch.zeros(1, 1, 80, 80), torch.zeros(1, 80, 80).long()
    with pytest.raises(ValueError, match=r'12,800 backward passes.*fisher="sampled"'):
        EWC(nn.Conv2d(1, 2, 1)).end_task([batch])


@pytest.mark.parametrize("fisher", ["exact", "empirical"])
@pytest.mark.parametrize("loss", [None, on_target(F.cross_entropy)])
def test_ignored_samples_do_not_dilute_the_fisher(fisher, loss):
    model, (x, y) = nn.Linear(6, 4), make_task(0)[0]
    plain, padded = (EWC(model, fisher=fisher, loss=loss) for _ in range(2))
    plain.end_task([(x[:9], y[:9])])
    padded.end_task([(x, 0 * y - 100), (x, y.masked_fill(torch.arange(16) >= 9, -100))])
    assert_near(padded.importance["weight"], plain.importance["weight"])


WEIGHTS = torch.tensor([1.0, 9, 0, 2])
WEIGHTED = {
    "default": None,
    "class weights": on_target(F.cross_entropy, weight=WEIGHTS),
    "by hand": lambda output, batch: (
        F.cross_entropy(output, batch[-1], reduction="none") @ batch[1] / batch[1].sum()
    ),
}


@pytest.mark.parametrize("method", [Replay, GEM, AGEM])
@pytest.mark.parametrize("name", WEIGHTED)
@pytest.mark.parametrize("is_ragged", [False, True])
def test_weighted_means_equal_those_of_one_batch(method, name, is_ragged):
    model, x, weights = nn.Linear(2, 4), torch.randn(7, 1, 2), torch.tensor([0, 0, 3, 1, 0.5, 2, 1])
    y = torch.tensor([-100, -100, 1, 0, 2, -100, 3])
    loader = [
        (x[[i]].repeat(1, 1 + is_ragged * (i // 2), 1), weights[[i]], y[[i]]) for i in range(7)
    ]
    loss = WEIGHTED[name] or on_target(F.cross_entropy)
    (expected,) = torch.autograd.grad(loss(model(x[:, 0]), (weights, weights, y)), model.weight)

    model.bias.requires_grad_(False)
    strategy = method(
        model, chunk_size=2, forward=lambda m, b: m(b[0].mean(1)), loss=WEIGHTED[name]
    )
    strategy.end_task(loader)
    if method is Replay:
        assert_near(torch.autograd.grad(strategy.penalty(None), model.weight)[0], expected)
    else:  # A gradient that is exactly opposed is projected to nothing.
        model.weight.grad = -expected
        strategy.before_step()
        assert model.weight.grad.abs().max() < 1e-5


@pytest.mark.parametrize("loss", [None, on_target(F.cross_entropy)])
def test_a_draw_with_no_label_adds_nothing(loss):
    replay = Replay(Bias(0.0, 1.0), loss=loss)
    replay.end_task([blank(-100, -100)])
    assert replay.penalty(None) == 0


def dice(output, batch):
    return 1 - (output.sigmoid() * batch[1]).sum() / (output.sigmoid() + batch[1]).sum()


MASKS = torch.tensor([[1.0, 1, 0], [1, 1, 0], [0, 0, 1], [0, 0, 0]])
NO_MEANS = {
    "dice": dice,
    "root mean square": lambda output, batch: MSE(output, batch).sqrt(),
    "sum": lambda output, batch: (output - batch[1]).square().sum(),
}


@pytest.mark.parametrize("name", NO_MEANS)
@pytest.mark.parametrize("seed", range(5))
def test_a_loss_that_is_no_mean_takes_whole_batches(name, seed):
    torch.manual_seed(seed)
    model, loss = nn.Linear(2, 3), NO_MEANS[name]
    batches = [(torch.randn(4, 2), torch.randint(2, (4, 3)).float()) for _ in range(2)]
    replay = Replay(model, loss=loss, chunk_size=2)
    replay.end_task(batches)
    assert replay.batch_format.sample_dims == "none"
    assert_near(replay.penalty(None), sum(loss(model(b[0]), b) for b in batches) / 2)


def test_a_loss_that_cannot_be_split_is_refused_in_pieces():
    replay = Replay(nn.Linear(2, 3), loss=dice, chunk_size=2, batch_dim=0)
    replay.end_task([(torch.randn(4, 2), MASKS)])
    with pytest.raises(ValueError, match=r'not a weighted mean.*batch_dim="none"'):
        replay.penalty(None)
