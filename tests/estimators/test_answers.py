"""Answers stay honest after a poor first call, with rare or many classes, and on strange input."""

import numpy as np
import pytest
from gestures import CLASSIFIERS, SMALL, gestures, taught
from sklearn.datasets import load_digits

from fastcl.estimators import FeatureClassifier, SequenceClassifier, load

seeds = pytest.mark.parametrize("seed", range(3))


def shakes(random, count=40, steps=60):
    """Four classes, of two rates and two sizes."""
    y = np.arange(4 * count) % 4
    rates, sizes = np.array([0.3, 0.5])[y % 2], np.array([1, 2])[y // 2]
    angles = rates[:, None, None] * np.arange(steps)[:, None] + random.uniform(0, 7, (len(y), 1, 2))
    return sizes[:, None, None] * np.sin(angles) + random.normal(0, 0.2, angles.shape), y


def digits(random):
    X, y = load_digits(return_X_y=True)
    rows = random.permutation(len(y))[:800]
    return X[rows], y[rows]


FIRST_CALLS = {
    "repeated": lambda X, y, noise: (X[20 * [0, 1]], y[20 * [0, 1]]),
    "one class": lambda X, y, noise: (X[y == 0], y[y == 0]),
    "at rest": lambda X, y, noise: (X[0].mean() + 1e-3 * noise, 20 * [77]),
    "two quiet classes": lambda X, y, noise: (X[0].mean() + 1e-3 * noise, 10 * [77, 78]),
}


@seeds
@pytest.mark.parametrize("first", FIRST_CALLS)
@pytest.mark.parametrize(
    ("make", "data"), [(SequenceClassifier, shakes), (FeatureClassifier, digits)]
)
def test_a_poor_first_call_does_no_lasting_harm(make, data, first, seed):
    random = np.random.default_rng(seed)
    (X, unseen), (y, truth) = (np.split(part, 2) for part in data(random))
    lot = FIRST_CALLS[first](X, y, random.normal(size=X[:20].shape))
    make(features=600, random_state=seed).fit(*lot).save("model.pt")
    joint = make(features=600, random_state=seed).fit(X, y).score(unseen, truth)
    assert load("model.pt").partial_fit(X, y).score(unseen, truth) > joint - 0.02


@pytest.mark.parametrize("count", [50, 600])
def test_loud_vectors_leave_the_others_alone(count):
    X, y = digits(np.random.default_rng(0))
    classifier = FeatureClassifier(features=600, random_state=0).fit(X[:400], y[:400])
    assert classifier.partial_fit(1e3 * X[:count], count * [77]).score(X[400:], y[400:]) > 0.9


def postures(random, count=30):
    """They differ only in where gravity points, by a few degrees."""
    y = np.arange(3 * count) % 3
    levels = np.array([[0.3, 9.6, 2.0], [0.1, 9.8, 0.5], [0.8, 9.7, 1.0]])[y, None]
    levels = levels + random.normal(0, 0.05, levels.shape)
    return levels + random.normal(0, 0.03, (len(y), 60, 3)), y


@seeds
@pytest.mark.parametrize(("count", "size"), [(100, 8), (900, 8), (100, 1e4)])
def test_a_loud_class_leaves_the_quiet_ones_alone(count, size, seed):
    random = np.random.default_rng(seed)
    angles = 0.9 * np.arange(60)[:, None] + random.uniform(0, 7, (count + 20, 1, 3))
    loud = size * (np.sin(angles) + random.normal(0, 0.1, angles.shape))
    classifier = SMALL(features=600, random_state=seed).fit(*postures(random))
    classifier.partial_fit(loud[20:], count * [9])
    assert classifier.score(*postures(random, 100)) > 0.95
    assert classifier.score(loud[:20], 20 * [9]) == 1


@pytest.mark.parametrize("factor", [1e-12, 1e-3, 1e12])
@pytest.mark.parametrize("offset", [0, 1e6])
def test_units_and_offsets_cost_no_accuracy(factor, offset):
    random = np.random.default_rng(0)
    (X, y), (unseen, truth) = shakes(random), shakes(random)
    classifier = SMALL().fit(factor * (X + offset), y)
    assert classifier.score(factor * (unseen + offset), truth) > 0.97


def test_a_constant_channel_adds_no_noise():
    X, y = shakes(np.random.default_rng(0))
    rounding = np.random.default_rng(0).normal(0, 1e-15, X.shape[:2])
    X = np.dstack([X, 3.3 + rounding])
    classifier = SMALL().fit(X, y)
    np.testing.assert_allclose(classifier.novelty(X.astype("f4")), classifier.novelty(X), atol=1e-3)


@seeds
def test_a_stray_label_costs_the_others_little(seed):
    X, y = digits(np.random.default_rng(seed))
    classifier = FeatureClassifier(random_state=seed).fit(X[:400], y[:400])
    before = classifier.score(X[400:], y[400:])
    assert classifier.partial_fit(X[-1:], [99]).score(X[400:], y[400:]) > before - 0.02


@pytest.mark.parametrize(("classes", "count", "noise"), [(1000, 3, 1.0), (1000, 3, 1.6)])
def test_probabilities_follow_accuracy(classes, count, noise):
    random, y = np.random.default_rng(0), np.arange(classes * count + 1000) % classes
    X = random.normal(size=(classes, 96))[y] + noise * random.normal(size=(len(y), 96))
    chances = FeatureClassifier(random_state=0).fit(X[1000:], y[1000:]).predict_proba(X[:1000])
    assert abs(chances.max(1).mean() - np.mean(chances.argmax(1) == y[:1000])) < 0.15


def test_probabilities_follow_accuracy_with_one_sample_a_class():
    gaps = []
    for seed in range(10):
        X, y = digits(np.random.default_rng(seed))
        first = np.unique(y, return_index=True)[1]
        chances = FeatureClassifier(random_state=seed).fit(X[first], y[first]).predict_proba(X)
        gaps.append(chances.max(1).mean() - np.mean(chances.argmax(1) == y))
    assert abs(np.mean(gaps)) < 0.1


@seeds
def test_noise_and_fragments_are_novel(seed):
    random = np.random.default_rng(seed)
    classifier = SMALL(random_state=seed).fit(*shakes(random))
    limit = classifier.set_max_novelty(shakes(random)[0]).max_novelty
    for size in 0.01, 1, 100:
        assert (classifier.novelty(size * random.normal(size=(20, 60, 2))) > limit).all()
    X, y = shakes(random, steps=4)
    assert (classifier.novelty(X) > limit).all()
    assert classifier.predict_proba(X).max(1).mean() < classifier.score(X, y) + 0.1


def test_the_limit_refuses_the_chosen_share_and_is_stored():
    random = np.random.default_rng(0)
    classifier = SMALL().fit(*shakes(random))
    classifier.set_max_novelty(shakes(random, 250)[0], false_refusals=0.2).save("model.pt")
    refused = classifier.novelty(shakes(random, 250)[0]) > load("model.pt").max_novelty
    assert refused.mean() == pytest.approx(0.2, abs=0.06)
    with pytest.raises(ValueError, match="needs 99 held-out samples, got 8"):
        classifier.set_max_novelty(shakes(random, 2)[0], 0.01)


@pytest.mark.parametrize("name", ["analytic", "gim-lmn"])
def test_declared_classes_have_columns_and_no_probability(name):
    X, y = gestures(["wave", "007"])
    chances = taught(CLASSIFIERS[name]).partial_fit(X, y, ["0", "zebra"]).predict_proba(X)
    assert (chances.shape[1], chances[:, [0, -1]].max()) == (6, 0)
