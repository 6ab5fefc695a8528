import math

import numpy as np
import pytest
import torch
from helpers import assert_near, ragged

import fastcl
from fastcl.analytic.features.contests import Contests
from fastcl.ops._contests import pool_contests

DILATIONS, KINDS = [1, 3, 3, 40], [0, 1, 2, 3]
backends = pytest.mark.parametrize("name", ["native", "torch"])


def make_contests(channels):
    return Contests.drawn(np.random.RandomState(0), channels, 100, 2500).filters.double()


def by_definition(x, weight, dilation, kind):
    """One sequence and one group."""
    (T, D), x, reach = x.shape, x.numpy(), 4 * dilation
    mix, taps, levels = np.split(weight.numpy(), [D, D + 72])
    signal = (np.diff(x, axis=0, append=x[-1:]) if kind % 2 else x - x.mean(0)) @ mix
    signal = np.pad(signal, ((reach, reach), (0, 0)))
    steps = range(reach, T - reach) if kind > 1 and 2 * reach + 1 < T else range(T)
    y = np.array([(taps.reshape(8, 9, 16) * signal[t::dilation][:9]).sum(1) for t in steps])
    sizes = np.abs(y).mean(0) + 1e-6
    above = [50 * (y / sizes - level) + 0.5 for level in levels.reshape(8, 3, 16).swapaxes(0, 1)]
    y = y / sizes.mean(0)
    wins, loses = 1 - 50 * (y.max(1, keepdims=True) - y), 1 - 50 * (y - y.min(1, keepdims=True))
    return np.mean([*np.clip(above, 0, 1), wins.clip(0, 1) * y.clip(0), loses.clip(0, 1)], 1)


@backends
@pytest.mark.parametrize("steps", [1, 30, 400])
def test_equals_its_definition(name, dtype, steps):
    (x, lengths), weight = ragged(torch.randn(3, steps, 2).double() + 1), make_contests(2)
    groups = [*zip(weight.split(16, 1), DILATIONS, KINDS, strict=True)]
    expected = [
        np.concatenate([by_definition(own[:length], *group) for group in groups], 2)
        for own, length in zip(x, lengths, strict=True)
    ]
    with fastcl.backend(name):
        actual = pool_contests(x.to(dtype), lengths, weight.to(dtype), DILATIONS, KINDS)
    assert_near(actual, torch.tensor(np.stack(expected)))


@backends
def test_level_and_scale_change_nothing_and_a_nan_spoils_its_own_sample_alone(name):
    x, lengths, weight = torch.randn(50, 2).double(), torch.full((3,), 50), make_contests(2)
    batch = torch.stack([x, 1000 * x + 77, x])
    batch[2, 4] = math.nan
    with fastcl.backend(name):
        pooled = pool_contests(batch, lengths, weight, DILATIONS, KINDS)
    assert_near(pooled[1], pooled[0], 1e-3)
    assert pooled[2].isnan().all()


@pytest.mark.parametrize(
    ("channels", "dilations", "message"),
    [(3, DILATIONS, r"weight must be \[98, 64\]"), (2, [0, 1, 1, 1], "positive dilation")],
)
def test_bad_sizes_never_reach_the_kernel(channels, dilations, message):
    x = torch.ones(1, 3, 2).double()
    with pytest.raises(ValueError, match=message):
        pool_contests(x, torch.tensor([3]), make_contests(channels), dilations, KINDS)
