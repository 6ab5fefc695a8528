from collections import OrderedDict, namedtuple
from unittest import mock

import numpy as np
import pytest
import torch
from helpers import reloaded

from fastcl._model.batches import Samples
from fastcl._ranks import Ranks
from fastcl.strategies._memory.task import TaskMemory

Pair = namedtuple("Pair", ["x", "names"])


def sample(loader, capacity, seed=0):
    return TaskMemory.sample(
        map(Samples.of, loader), capacity, torch.Generator().manual_seed(seed), Ranks(None)
    )


def test_small_task_is_stored_whole_with_no_filler():
    (group,) = sample([torch.tensor([4, 5]), torch.tensor([6])], 256).groups
    assert group.batch.tolist() == [4, 5, 6]


def test_sorted_classes_both_get_in():
    (group,) = sample((torch.arange(100) // 50).split(10), 20).groups
    assert group.size == 20
    assert set(group.batch.tolist()) == {0, 1}


def test_every_sample_is_equally_likely():
    loader = torch.arange(30).split([1, 9, 3, 15, 2])
    kept = torch.cat([sample(loader, 3, seed).groups[0].batch for seed in range(1000)])
    assert (kept.bincount(minlength=30) - 100).abs().max() < 4 * 9.5  # four deviations


def test_keeps_copies():
    x = torch.ones(3, requires_grad=True)
    (group,) = sample([x], 5).groups
    x.data.zero_()
    assert group.batch.tolist() == [1, 1, 1]
    assert not group.batch.requires_grad


def test_nested_batch_keeps_rows_together_and_constants_whole_through_a_file():
    def batch(first):
        rows = torch.arange(first, first + 4)
        pair = Pair(rows[:, None], tuple(str(int(row)) for row in rows))
        return OrderedDict(weights=torch.ones(3), pair=pair, y=[rows], mode="train", none=None)

    memory = TaskMemory.from_state(reloaded(sample([batch(0), batch(4)], 3).state()))
    (group,) = memory.groups
    part = group.take(slice(1, 3)).batch
    assert type(part) is dict
    assert part["pair"].x[:, 0].tolist() == list(map(int, part["pair"].names))
    assert part["pair"].x[:, 0].tolist() == part["y"][0].tolist()
    assert (part["weights"].tolist(), part["mode"], part["none"]) == ([1, 1, 1], "train", None)


def test_unlike_constants_are_kept_apart():
    memory = sample([(torch.zeros(2), task) for task in (0, 1, 0)], 9)
    assert [(group.size, group.batch[1]) for group in memory.groups] == [(4, 0), (2, 1)]


@pytest.mark.parametrize(
    ("batch", "message"),
    [
        ((torch.zeros(2), np.zeros(2)), "a batch must hold tensors.*got ndarray"),
        (object(), "a batch must be a tensor"),
    ],
)
def test_batch_that_cannot_be_stored_says_why(batch, message):
    with pytest.raises(TypeError, match=message):
        sample([batch], 2)


@pytest.mark.parametrize("method", ["gather", "gather_on_first"])
def test_objects_travel_through_the_ranks_own_gpu(monkeypatch, method):
    calls = mock.MagicMock()
    calls.dist.get_rank.return_value, calls.dist.get_world_size.return_value = 0, 2
    monkeypatch.setattr("fastcl._ranks.dist", calls.dist)
    monkeypatch.setattr(torch.cuda, "device", calls.device)
    getattr(Ranks("group", torch.device("cuda:1")), method)("value")
    calls.device.assert_called_once_with(torch.device("cuda:1"))
    names = [name.rpartition(".")[2] for name, *_ in calls.mock_calls[-3:]]
    assert names == ["__enter__", mock.ANY, "__exit__"]
    assert names[1].endswith("gather_object")
