"""Batches whose samples are not simply the rows of every tensor."""

import copy
import warnings

import pytest
import torch
from helpers import assert_near, assert_same_weights, reloaded
from strategy_cases import METHODS, learn
from torch import nn
from torch.nn.functional import cross_entropy, mse_loss

from fastcl.data import collate_sequences
from fastcl.strategies import EWC, GEM, Replay


class Tagger(nn.Module):
    """Time-major, as `nn.GRU` is by default."""

    def __init__(self, read=lambda states: states[-1]):
        super().__init__()
        self.rnn, self.head, self.read = nn.GRU(2, 5), nn.Linear(5, 3), read

    def forward(self, x, *start):
        return self.head(self.read(self.rnn(x, *start)[0]))


def replayed(model, batch, **options):
    """The count and the mean loss of a memory that holds the batch, in passes of two samples."""
    replay = Replay(model, sample_size=99, chunk_size=2, **options)
    replay.end_task([batch])
    replay.load_state_dict(reloaded(replay.state_dict()))
    return replay.memory_counts, replay.penalty(batch)


@pytest.mark.parametrize("name", METHODS)
@pytest.mark.parametrize("steps", [4, 7])
def test_time_major_batches_train_as_batch_first_ones_do(name, steps):
    tasks = [[(torch.randn(steps, 4, 2), torch.randint(3, (4,))) for _ in range(3)] for _ in "ab"]
    model, flipped = Tagger(), [[(x.transpose(0, 1), y) for x, y in task] for task in tasks]
    options = {"forward": lambda model, batch: model(batch[0].transpose(0, 1))}
    expected = learn(METHODS[name](copy.deepcopy(model), **options), flipped)
    assert_same_weights(learn(METHODS[name](model), tasks), expected)


@pytest.mark.parametrize("options", [{}, {"batch_dim": 1}])
@pytest.mark.parametrize(("T", "B"), [(6, 5), (5, 5), (6, 1), (6, 2)])
@pytest.mark.parametrize("is_flat", [False, True])
def test_time_major_tokens(T, B, is_flat, options):
    model = Tagger(lambda states: states.flatten(0, 1) if is_flat else states)
    batch = torch.randn(T, B, 2), torch.randint(3, (T, B))

    def loss(output, batch):
        return cross_entropy(output.flatten(0, -2), batch[1].flatten())

    counts, penalty = replayed(model, batch, loss=loss, **options)
    assert counts == [B]
    assert_near(penalty, loss(model(batch[0]), batch))


def test_a_start_state_has_its_samples_in_another_dimension_than_the_inputs():
    model, (x, start, y) = (
        Tagger(),
        (torch.randn(5, 7, 2), torch.randn(1, 5, 5), torch.arange(5) % 3),
    )
    options = {"forward": lambda model, batch: model(batch[0].transpose(0, 1), batch[1])}
    counts, penalty = replayed(model, (x, start, y), **options)
    assert counts == [5]
    assert_near(penalty, cross_entropy(model(x.transpose(0, 1), start), y))


def test_attention_is_not_cut_along_its_steps_though_their_order_does_not_matter():
    model, x = nn.TransformerEncoderLayer(4, 2, 8, dropout=0), torch.randn(6, 3, 4)
    counts, penalty = replayed(model, (x, x), loss=lambda output, batch: mse_loss(output, batch[1]))
    assert counts == [3]
    assert_near(penalty, mse_loss(model(x), x))


def test_a_constant_as_long_as_the_first_batch_stays_whole():
    model, scale = nn.Linear(4, 3), torch.rand(4)
    x, y = torch.randn(10, 4), torch.arange(10) % 3
    replay = Replay(model, chunk_size=3, forward=lambda model, batch: model(batch[0] * batch[1]))
    replay.end_task([(x[:4], scale, y[:4]), (x[4:], scale, y[4:])])
    assert_near(replay.penalty(None), cross_entropy(model(x * scale), y))


@pytest.mark.parametrize("form", [list, tuple])
def test_lengths_as_plain_numbers(form):
    def forward(model, batch):
        return model(torch.stack([x[:n].mean(0) for x, n in zip(*batch[:2], strict=True)]))

    model, batch = nn.Linear(2, 3), (torch.randn(3, 5, 2), form([5, 1, 2]), torch.arange(3))
    expected = cross_entropy(forward(model, batch), batch[2])
    assert_near(replayed(model, batch, forward=forward)[1], expected)


def test_a_list_with_one_tensor_per_sample():
    def forward(model, batch):
        return model(torch.stack([x.mean(0) for x in batch[0]]))

    model, batch = nn.Linear(2, 3), ([torch.randn(n, 2) for n in (5, 5, 2)], torch.arange(3))
    counts, penalty = replayed(model, batch, forward=forward)
    assert counts == [3]
    assert_near(penalty, cross_entropy(forward(model, batch), batch[1]))


@pytest.mark.parametrize(
    "forward",
    [
        lambda model, batch: model(batch[0] - batch[0].mean(0)),
        lambda model, batch: model(batch[0] + torch.randn_like(batch[0])),
        lambda model, batch: model(batch[0].view(8, 4)),
    ],
    ids=["batch statistics", "noise", "one size"],
)
def test_models_that_no_check_can_pass_still_work(forward):
    gem = GEM(nn.Linear(4, 3), forward=forward)
    gem.end_task([(torch.randn(8, 4), torch.arange(8) % 3)])
    assert gem.memory_counts == [8]


class Graph(nn.Linear):
    def forward(self, nodes, graph_of_node):
        pooled = torch.zeros(int(graph_of_node.max()) + 1, 2).index_add(0, graph_of_node, nodes)
        return super().forward(pooled)


@pytest.mark.parametrize(
    ("model", "inputs"),
    [
        (nn.EmbeddingBag(9, 4), (torch.arange(9), torch.tensor([0, 2, 5, 7]))),
        (Graph(2, 4), (torch.rand(9, 2), torch.arange(9) // 2.5)),
    ],
)
def test_flattened_samples_stay_in_their_batch(model, inputs):
    batch = inputs[0], inputs[1].long(), torch.arange(4)
    counts, penalty = replayed(model, batch)
    assert counts == [4]
    assert_near(penalty, cross_entropy(model(*batch[:2]), batch[2]))
    with pytest.raises(ValueError, match=r"EWC needs single samples.*cannot be cut into samples"):
        learn(EWC(model), [[batch]])


def test_a_memory_that_takes_a_pass_per_sample_says_so():
    task = [(torch.randn(1, n, 2), torch.tensor([n]), torch.tensor([0])) for n in range(1, 20)]
    options = {"forward": lambda model, batch: model(batch[0].sum(1)), "chunk_size": 19}
    with pytest.warns(RuntimeWarning, match="19 remembered samples take 19 passes.*collate="):
        GEM(nn.Linear(2, 2), **options).end_task(task)
    with warnings.catch_warnings(action="error"):
        GEM(nn.Linear(2, 2), collate=collate_sequences, **options).end_task(task)
