"""Each strategy on the models and batches that break other libraries."""

import copy

import pytest
import torch
from helpers import assert_same_weights, padded, reloaded
from strategy_cases import (
    METHODS,
    ONLINE,
    STRATEGIES,
    TwoPart,
    grown,
    learn,
    make_model,
    make_task,
    same_bits,
    train,
)
from torch import nn
from torch.nn.functional import cross_entropy

from fastcl.nn import KAF, LMN
from fastcl.strategies import Naive

every_method = pytest.mark.parametrize("name", METHODS)


def assert_takes_effect(name, model, tasks):
    """Trains `model`, and checks that the result is sound and is not plain training's."""
    plain = copy.deepcopy(model)
    for strategy in (Naive(plain), METHODS[name](model, seed=0)):
        torch.manual_seed(1)
        learn(strategy, tasks, 0.02)
    assert all(parameter.isfinite().all() for parameter in model.parameters())
    assert not same_bits(list(model.parameters()), list(plain.parameters()))


def opposed_tasks(*inputs):
    """The same inputs under two labels, so that the tasks surely conflict."""
    return [3 * [(*inputs, torch.full((len(inputs[0]),), label))] for label in (0, 1)]


@every_method
def test_dict_batches_equal_tuples(name):
    tasks, model = [make_task(0), make_task(1)], make_model()
    expected = learn(METHODS[name](copy.deepcopy(model)), tasks)
    as_dicts = [
        [{"in": {"x": x}, "y": y, "id": [str(i) for i in y], "scale": 1.0} for x, y in task]
        for task in tasks
    ]
    strategy = METHODS[name](
        model,
        forward=lambda model, batch: model(batch["in"]["x"] * batch["scale"]),
        loss=lambda output, batch: cross_entropy(output, batch["y"]),
    )
    assert_same_weights(learn(strategy, as_dicts), expected)
    strategy.load_state_dict(reloaded(strategy.state_dict()))


class Recurrent(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.rnn = LMN(2, 5) if kind == "lmn" else nn.LSTM(2, 5, batch_first=True)
        self.head = nn.Linear(5, 2)

    def forward(self, x, lengths):
        if isinstance(self.rnn, LMN):
            return self.head(self.rnn(x, lengths)[1])
        packed = nn.utils.rnn.pack_padded_sequence(x, lengths, True, enforce_sorted=False)
        return self.head(self.rnn(packed)[1][0][0])


@every_method
@pytest.mark.parametrize("kind", ["lmn", "lstm"])
def test_ragged_sequences(name, kind):
    lengths, x = torch.tensor([7, 2, 5, 12, 3]), torch.randn(5, 12, 2)
    x = padded(x, lengths)
    short, long = opposed_tasks(x[:3, :7], lengths[:3]), opposed_tasks(x[3:], lengths[3:])
    assert_takes_effect(name, Recurrent(kind), [a + b for a, b in zip(short, long, strict=True)])


def test_cudnn_is_off_while_a_torch_rnn_runs_in_eval_mode():
    model, seen = Recurrent("lstm"), set()
    model.rnn.register_forward_hook(
        lambda m, *_: seen.add((m.training, torch.backends.cudnn.enabled))
    )
    learn(METHODS["gem"](model), opposed_tasks(torch.randn(2, 3, 2), torch.tensor([3, 1])))
    assert seen == {(True, True), (False, False)}


@every_method
def test_channels_last_with_batch_norm_dropout_and_kaf(name):
    layers = nn.Conv2d(2, 3, 2), nn.BatchNorm2d(3), KAF(3), nn.Flatten(), nn.Dropout()
    model = nn.Sequential(*layers, nn.Linear(12, 2))
    tasks, last = opposed_tasks(torch.randn(6, 2, 3, 3)), copy.deepcopy(model)
    for each in (model, last.to(memory_format=torch.channels_last)):
        assert_takes_effect(name, each, tasks)
    assert_same_weights(last, model, 1e-3)
    assert last[0].weight.is_contiguous(memory_format=torch.channels_last)


class Odd(nn.Module):
    """With frozen, unused, tied and sparse parameters."""

    def __init__(self):
        super().__init__()
        self.tokens = nn.Embedding(5, 4)
        self.places = nn.Embedding(5, 4, sparse=True)
        self.frozen = nn.Linear(4, 4).requires_grad_(False)
        self.head = nn.Linear(4, 5)
        self.head.weight = self.tokens.weight
        self.unused = nn.Linear(3, 3)

    def forward(self, tokens):
        return self.head(self.frozen(self.tokens(tokens) + self.places(tokens)).relu_().mean(1))


@every_method
def test_frozen_unused_tied_and_sparse_parameters(name):
    model = Odd()
    before = copy.deepcopy(model)
    assert_takes_effect(name, model, opposed_tasks(torch.randint(5, (6, 3))))
    assert same_bits([model.frozen, model.unused], [before.frozen, before.unused])
    assert model.unused.weight.grad is None
    assert model.head.weight is model.tokens.weight


@every_method
def test_layer_frozen_between_tasks_stays_put(name):
    strategy = METHODS[name](make_model())
    frozen = copy.deepcopy(learn(strategy, [make_task(0)])[0].requires_grad_(False))
    assert same_bits(learn(strategy, [make_task(1), make_task(0)])[0], frozen)


@every_method
def test_heads_added_between_tasks(name):
    def first_head(model, batch, tasks_done):
        return model(batch[0], 0)

    options = {"old_outputs": first_head} if name == "lwf" else {}
    strategy = METHODS[name](TwoPart(), **options)
    for index in (0, 1, 2):
        strategy.model.heads.add_task(2 + index)
        fresh = copy.deepcopy(strategy.model.heads.heads[index])
        learn(strategy, [[(x, 0 * y + index, y % 2) for x, y in make_task(index % 2)]])
        assert not same_bits(strategy.model.heads.heads[index], fresh)

    resumed = METHODS[name](TwoPart(), **options)
    resumed.model.load_state_dict(strategy.model.state_dict())
    resumed.load_state_dict(reloaded(strategy.state_dict()))
    batch = torch.randn(4, 6), torch.tensor([0, 2, 1, 2]), torch.tensor([1, 3, 2, 0])
    assert train(resumed, 2 * [batch]) == train(strategy, 2 * [batch])


@every_method
def test_head_that_grows_learns_its_new_rows(name):
    model = make_model()
    model[2] = nn.Linear(16, 2)
    strategy = METHODS[name](model)
    learn(strategy, [make_task(0)])
    model[2] = grown(model[2], 5)
    new_rows = model[2].weight[2:].clone()
    learn(strategy, [make_task(1), make_task(0)])
    assert (model[2].weight[2:] != new_rows).all()


@pytest.mark.parametrize("name", ["ewc exact", "online ewc", "si", "lwf", "embedding reference"])
def test_parameter_that_shrank_is_named(name):
    strategy = METHODS[name](make_model())
    learn(strategy, [make_task(0)])[2] = nn.Linear(16, 3)
    with pytest.raises(ValueError, match=r"2.weight shrank from \[4, 16\] to \[3, 16\]"):
        train(strategy, make_task(0))


@pytest.mark.parametrize("name", STRATEGIES)
@pytest.mark.filterwarnings("ignore:.*weight_norm:FutureWarning")
def test_weight_norm_and_a_last_batch_of_one(name):
    model = make_model().insert(1, nn.BatchNorm1d(16))
    nn.utils.weight_norm(model[0])
    strategy, task = STRATEGIES[name](model), make_task(0, size=17)
    train(strategy, task[:1])
    strategy.end_task(task)
    penalty = strategy.penalty(task[1])
    assert penalty > 0 if name in ("replay", "outside", *ONLINE) else abs(penalty) < 1e-6
