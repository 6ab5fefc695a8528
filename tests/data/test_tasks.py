import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

from fastcl.data import DataError, collate_sequences, load_digits, permute, split_by_class

LABELS = [7, 3, 10, 3, 7, 5, 1]


@pytest.mark.parametrize("wrap", [int, torch.tensor, np.int8, lambda label: np.array([label])])
def test_split_any_dataset_by_class(wrap):
    tasks = split_by_class([(row, "extra", wrap(label)) for row, label in enumerate(LABELS)], 2)
    assert [task.classes for task in tasks] == [[1, 3, 5], [7, 10]]
    assert [[sample[0] for sample in task] for task in tasks] == [[1, 3, 5, 6], [0, 2, 4]]


def test_split_by_given_classes_and_labels():
    samples = [{"text": letter} for letter in "abc"]
    first, second = split_by_class(samples, [["dog"], ["cat", "dog"]], labels=["cat", "dog", "ant"])
    assert (list(first), list(second)) == (samples[1:2], samples[:2])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda data: split_by_class(data, 6), "cannot split 5 classes into 6 tasks"),
        (lambda data: split_by_class(data, [[1], [2]]), r"task 1 \(classes \[2\]\) has no samples"),
        (lambda data: split_by_class(data, 2, labels=[1]), "each of 7 samples, got 1"),
        (lambda data: split_by_class(data, 2, labels=torch.eye(7)), "must be one value"),
        (lambda data: split_by_class(iter(data), 2), "must have a length"),
        (lambda _: split_by_class([{"y": 1}], 1), "together with labels="),
        (lambda _: permute([], 2), "dataset is empty"),
        (lambda _: permute([([1], 0), ([1, 2], 0)], 2)[1][1], "must share one size"),
        (lambda _: collate_sequences([(np.ones((2, 3)), 0), (np.ones(2), 0)]), r"got \[1, 3\]"),
        (lambda _: collate_sequences([([], 0)]), "T >= 1"),
    ],
)
def test_misuse_is_named(call, message):
    with pytest.raises((DataError, TypeError, ValueError), match=message):
        call(list(enumerate(LABELS)))


def test_permute_gives_train_and_test_the_same_orders():
    x = torch.arange(24.0).view(2, 3, 4)
    train, test = (permute(TensorDataset(x + shift, torch.tensor([5, 6])), 3) for shift in (0, 100))
    assert torch.equal(train[0][1][0], x[1])
    assert len({tuple(task[1][0].flatten().tolist()) for task in train}) == 3
    for ours, theirs in zip(train, test, strict=True):
        assert torch.equal(ours[1][0] + 100, theirs[1][0])
        assert torch.equal(ours[1][0], ours[0][0] + 12)
        assert (ours[1][0].flatten().sort().values.view(3, 4) == x[1]).all()
        assert ours[1][1] == 6


def test_collate_pads_ragged_samples():
    samples = [([1, 2], 4), (np.array([[3.0]]), 5), (torch.tensor([6.0, 7, 8, torch.nan]), 3, 6)]
    x, lengths, y = collate_sequences(samples)
    assert (x.dtype, x[..., 0].tolist()) == (torch.float32, [[1, 2, 0], [3, 0, 0], [6, 7, 8]])
    assert (lengths.tolist(), y.tolist()) == ([2, 1, 3], [4, 5, 6])


def test_a_readers_samples_are_a_dataset():
    task = split_by_class(load_digits().train, 5)[4]
    x, lengths, y = next(iter(DataLoader(task, 20, collate_fn=collate_sequences)))
    assert (x.shape, set(lengths.tolist()), set(y.tolist())) == ((20, 8, 8), {8}, {8, 9})
