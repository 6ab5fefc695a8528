import itertools

import pytest
import torch

from fastcl.data import Scaling, Sequences, load_digits


def make_sequences():
    frames = torch.stack([torch.arange(1.0, 9.0), torch.full((8,), 0.1)], 1).double()
    return Sequences(frames, torch.tensor([1, 3, 2, 1, 1]), torch.arange(5))


def test_batch_pads_with_zeros():
    x, lengths, y = make_sequences().batch(torch.tensor([4, 2]))
    assert (x[..., 0].tolist(), lengths.tolist(), y.tolist()) == ([[8, 0], [5, 6]], [1, 2], [4, 2])


def test_each_pass_holds_every_sequence_once():
    batches = make_sequences().shuffled_batches(2, torch.Generator().manual_seed(0))
    for _ in range(2):
        labels = torch.cat([y for _, _, y in itertools.islice(batches, 3)])
        assert sorted(labels.tolist()) == [0, 1, 2, 3, 4]


def test_scaling_survives_offsets_constants_and_rare_flags():
    frames = torch.tensor(
        [[0, 0.1, 5], [1, 0.1, 5], [2, 0.1, 5], [3, 0.1, 5], [14, 0.1, 9]]
    ).double()
    frames[:, 0] += 1e9
    scaling = Scaling.fit(frames)
    assert scaling(frames)[4].sinh().tolist() == pytest.approx([12 / 3.2, 0, 1])
    assert scaling(frames + 1)[0].sinh().tolist() == pytest.approx([-1 / 3.2, 1, 0.25])


def test_parts_keep_the_proportions_of_sorted_classes():
    labels = torch.tensor([0] * 50 + [1] * 10 + [2] * 2 + [4])
    whole = Sequences(torch.arange(63.0)[:, None], torch.ones_like(labels), labels)
    rest, held = whole.hold_out()
    assert held.labels.bincount().tolist() == [10, 2, 1]
    assert sorted(torch.cat([rest.frames, held.frames]).flatten().tolist()) == list(range(63))
    assert whole.of_classes([0, 1]).at_most(12).labels.bincount().tolist() == [10, 2]


def test_digits_are_rows_with_a_fifth_held_out():
    data = load_digits()
    assert (len(data.train), len(data.test)) == (1442, 355)
    assert data.train.batch(torch.tensor([0]))[0].shape == (1, 8, 8)
    assert data.test.labels.unique().tolist() == list(range(10))
