"""The features of the analytic classifier: the kernel, its reference, and what they ignore."""

import math

import pytest
import torch
from helpers import assert_near, ragged

import fastcl
from fastcl.analytic.features import SequenceFeatures, VectorFeatures

pytestmark = pytest.mark.usefixtures("on_cpu")


@pytest.fixture
def on_cpu():
    with torch.device("cpu"):
        yield


@pytest.mark.parametrize("count", [1, 300])
@pytest.mark.parametrize(("steps", "channels"), [(1, 1), (2, 3), (37, 1), (1100, 2), (9, 230)])
def test_the_kernel_equals_the_composed_ops(steps, channels, count, dtype):
    features = SequenceFeatures.drawn(0, channels, steps, count).to(torch.device("cpu"), dtype)
    x = torch.randn(5, steps, channels).cumsum(1) * 10 ** torch.randn(channels) + 3
    x[0, :, 0], x[1] = 7, 0
    x, lengths = ragged(x.to(dtype))
    with fastcl.backend("native"):
        actual = features(x, lengths)
    with fastcl.backend("torch"):
        expected = features(x, lengths)
    assert actual.values.shape == (5, features.width)
    assert (actual.values - expected.values).abs().quantile(0.999) < 1e-3
    assert_near(actual.plain, expected.plain)


@pytest.mark.parametrize("name", ["native", "torch"])
def test_a_nan_spoils_its_own_sample_alone(name):
    x, lengths = torch.randn(3, 20, 2).double(), torch.full((3,), 20)
    x[1, 4, 0] = math.nan
    with fastcl.backend(name):
        values = SequenceFeatures.drawn(0, 2, 20, 50)(x, lengths).values
    assert values.isnan().any(1).tolist() == [False, True, False]


def test_units_change_only_the_levels():
    features, x = SequenceFeatures.drawn(0, 2, 50, 300), torch.randn(1, 50, 2).double() + 1
    values = features(torch.cat([x, 1e-9 * x, 1e9 * x]), torch.full((3,), 50)).values
    shapes = values[:, : features.heads[-2].columns.start]
    assert_near(shapes, shapes[:1].expand_as(shapes), 1e-4)


@pytest.mark.parametrize(
    "draw",
    [
        lambda seed: SequenceFeatures.drawn(seed, 3, 40, 99),
        lambda seed: VectorFeatures.drawn(seed, 3, 99),
    ],
)
def test_they_are_a_function_of_their_seed_and_survive_their_state(draw):
    features, x, lengths = draw(0), torch.randn(2, 40, 3).double(), torch.full((2,), 40)
    assert features == draw(0) != draw(1)
    restored = type(features).from_state(features.state())
    assert torch.equal(restored(x, lengths).values, features(x, lengths).values)


@pytest.mark.parametrize(
    "name", ["contests.filters", "outline.heights", "levels.runs", "levels.mixes"]
)
def test_damaged_weights_never_reach_the_kernel(name):
    state = SequenceFeatures.drawn(0, 3, 40, 99).state()
    features = SequenceFeatures.from_state(state | {name: state[name][..., :1]})
    with pytest.raises((RuntimeError, ValueError)), fastcl.backend("native"):
        features(torch.randn(1, 40, 3).double(), torch.tensor([40]))
