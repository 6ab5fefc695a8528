import math

import numpy as np
import pytest
import torch
from helpers import assert_near, ragged
from op_cases import make_filters

import fastcl
from fastcl.ops._convolution import pool_convolutions

DILATIONS, WINDOWS = [1, 3, 3, 40], [1, 4, 5, 61]


def by_definition(x, weight, dilation, window):
    """One sequence and one group, step by step."""
    (T, D), x, weight = x.shape, x.numpy(), weight.numpy()
    mix, taps, slack, slopes, offsets = np.split(weight, np.cumsum([D, 9, 1, 4]))
    starts = np.arange(T) - window // 2
    mixed = [x[max(start, 0) : start + window].sum(0) / window @ mix for start in starts]
    pooled = np.zeros((2, 4, 16))
    for t in range(T):
        places = enumerate(range(t - 4 * dilation, t + 5 * dilation, dilation))
        y = sum(taps[k] * mixed[place] for k, place in places if 0 <= place < T)
        above = np.clip(np.minimum(y, y[np.arange(16) ^ 1] + slack) * slopes + offsets, 0, 1)
        pooled += np.stack([above, above * ((2 * t + 1) / T - 1)]) / T
    return pooled


@pytest.mark.parametrize("steps", [1, 30, 1100])
def test_equals_its_definition(implementation, dtype, steps):
    (x, lengths), weight = ragged(torch.randn(3, steps, 2).double() + 1), make_filters(2, 4)
    groups = [*zip(weight.split(16, 1), DILATIONS, WINDOWS, strict=True)]
    expected = [
        np.concatenate([by_definition(own[:length], *group) for group in groups], 2)
        for own, length in zip(x, lengths, strict=True)
    ]
    x, weight = x.to(implementation, dtype), weight.to(implementation, dtype)
    actual = pool_convolutions(x, lengths.to(x.device), weight, DILATIONS, WINDOWS)
    assert_near(actual, torch.tensor(np.stack(expected)))


def test_rounding_does_not_grow_with_the_length(backend):
    x, lengths, weight = torch.randn(1, 300_000, 1) + 5, torch.tensor([300_000]), make_filters(1, 1)
    with fastcl.backend("torch"):
        expected = pool_convolutions(x.double(), lengths, weight, [2], [3])
    on_device = (own.to(backend) for own in (x, lengths, weight.float()))
    assert_near(pool_convolutions(*on_device, [2], [3]), expected, 1e-3)


def test_a_nan_spoils_its_own_sample_alone(implementation):
    x, weight = torch.randn(3, 9, 2, device=implementation), make_filters(2, 4, torch.float32)
    x[1, 4, 0] = math.nan
    lengths = torch.full((3,), 9, device=x.device)
    pooled = pool_convolutions(x, lengths, weight.to(x), DILATIONS, WINDOWS)
    assert pooled[1].isnan().all()
    assert pooled[::2].isfinite().all()


@pytest.mark.parametrize(
    ("weight", "dilations", "windows", "message"),
    [
        (make_filters(3, 1), [1], [1], r"weight must be \[20, 16\]"),
        (make_filters(2, 1, torch.float32), [1], [1], "weight must be .* in torch.float64"),
        (make_filters(2, 1), [0], [1], "positive dilation and window"),
        (make_filters(2, 1), [1], [1, 1], "positive dilation and window"),
    ],
)
def test_bad_sizes_never_reach_the_kernel(weight, dilations, windows, message):
    x = torch.ones(1, 3, 2, dtype=torch.float64)
    with pytest.raises(ValueError, match=message):
        pool_convolutions(x, torch.tensor([3]), weight, dilations, windows)
