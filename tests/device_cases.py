"""Samples whose classes overlap, so that probabilities lie between 0 and 1 and errors show."""

import functools

import numpy as np

from fastcl.estimators import FeatureClassifier, SequenceClassifier

STEPS = 40


def samples(kind, count, classes=3, seed=0):
    """A kind is "sequences", "vectors", or either "with an offset"."""
    random, y = np.random.default_rng(seed), np.arange(count) % classes
    shade = (y + random.normal(0, 0.5, count))[:, None]
    if kind.startswith("vectors"):
        X = shade * [1, -0.5, 0, 0.1] + random.normal(0, [1, 1, 1, 0.1], (count, 4))
    else:
        angles = (0.3 + 0.1 * shade) * np.arange(STEPS) + random.uniform(0, 2, (count, 1))
        X = np.stack([np.sin(angles), np.cos(angles) ** 3, 0 * angles + 0.3 * y[:, None]], 2)
        X += random.normal(0, 0.3, X.shape) + random.normal(0, 0.2, (count, 1, 3))
    if kind.endswith("offset"):
        X[..., 2] += 101_325  # as a barometer has
    return X.astype(np.float32), y


def whole(kind, seed=0, count=60, features=400):
    cls = FeatureClassifier if kind.startswith("vectors") else SequenceClassifier
    return cls(features=features, random_state=seed).fit(*samples(kind, count, seed=seed))


@functools.cache
def _compact(kind, seed, columns):
    return whole(kind, seed).compact(columns)


def compact(kind, seed=0, columns=96):
    return _compact(kind, seed, columns).__copy__()


def assert_alike(first, second, X, tolerance=1e-3):
    assert first.classes_.tolist() == second.classes_.tolist()
    np.testing.assert_allclose(np.c_[first.answers(X)], np.c_[second.answers(X)], atol=tolerance)
