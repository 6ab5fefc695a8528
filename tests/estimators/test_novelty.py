"""Novelty keeps its meaning as classes come and go, and needs no second class."""

import numpy as np
import pytest
from gestures import SMALL
from sklearn.metrics import roc_auc_score

from fastcl.estimators import FeatureClassifier

seeds = pytest.mark.parametrize("seed", range(3))


class Topics:
    """Unit vectors about a direction for each class, ten of which share a topic."""

    def __init__(self, seed):
        self.random = np.random.default_rng(seed)
        self.means = self.unit(self.noise(11)[np.arange(110) // 10] + self.noise(110))

    def unit(self, x):
        return x / np.linalg.norm(x, axis=1, keepdims=True)

    def noise(self, count):
        return self.unit(self.random.normal(size=(count, 96)))

    def draw(self, classes, count):
        y = np.repeat([*classes], count)
        return self.unit(self.means[y] + self.noise(len(y))), y


def machine(random, count, rates=(0.7, 1.9), level=50):
    """A pressure and a vibration, under a load that varies."""
    angles = np.arange(128)[:, None] * rates + random.uniform(0, 7, (count, 1, 2))
    vibration = np.sin(angles).sum(2) + random.normal(size=(count, 128))
    pressure = level + random.normal(0, 0.05, (count, 1)) + random.normal(0, 0.5, (count, 128))
    return np.dstack([pressure, vibration * random.uniform(1, 2, (count, 1))])


def refused(classifier, X):
    return np.mean(classifier.predict(X, unknown=-1) == -1)


@seeds
def test_a_limit_keeps_its_rate_as_classes_come_and_go(seed):
    topics = Topics(seed)
    classifier = FeatureClassifier(features=1000, random_state=seed).fit(
        *topics.draw(range(10), 15)
    )
    classifier.set_max_novelty(topics.draw(range(10), 60)[0], 0.05)
    classifier.partial_fit(*topics.draw(range(10, 90), 15))
    classifier.partial_fit(*topics.draw(range(90, 100), 5))
    assert 0.005 < refused(classifier, topics.draw(range(90), 20)[0]) < 0.1
    assert refused(classifier, topics.draw(range(90, 100), 40)[0]) < 0.15
    assert refused(classifier, topics.draw(range(100, 110), 10)[0]) > 0.95
    classifier.forget(range(3, 100))
    assert refused(classifier, topics.draw(range(3), 200)[0]) < 0.1
    assert refused(classifier, topics.draw(range(20, 30), 10)[0]) > 0.95


@seeds
@pytest.mark.parametrize("fault", [{"rates": (0.9, 1.6)}, {"level": 50.5}], ids=str)
def test_one_class_is_enough_to_notice_a_fault(fault, seed):
    random = np.random.default_rng(seed)
    classifier = SMALL(features=600, random_state=seed).fit(machine(random, 150), 150 * [0])
    novelty = classifier.novelty(np.r_[machine(random, 100), machine(random, 100, **fault)])
    assert roc_auc_score(np.arange(200) >= 100, novelty) > 0.95


@seeds
def test_a_limit_survives_a_second_class(seed):
    random = np.random.default_rng(seed)
    classifier = SMALL(features=600, random_state=seed).fit(machine(random, 150), 150 * [0])
    classifier.set_max_novelty(machine(random, 300), 0.05)
    classifier.partial_fit(machine(random, 150, (0.9, 1.6)), 150 * [1])
    assert refused(classifier, machine(random, 300)) < 0.12


@pytest.mark.parametrize("count", [1, 5, 15])
def test_samples_that_were_learned_set_no_limit(count):
    topics = Topics(0)
    X, y = topics.draw(range(40), count)
    classifier = FeatureClassifier(features=1000, random_state=0).fit(X, y)
    with pytest.raises(ValueError, match="has learned these samples"):
        classifier.set_max_novelty(X)
    assert classifier.max_novelty is None
    assert classifier.set_max_novelty(topics.draw(range(40), 2)[0]).max_novelty > 0


@pytest.mark.parametrize("unknown", [None, "other", -1])
@pytest.mark.parametrize("names", [["a", "b"], [3, 4]])
def test_predict_gives_any_label_to_the_unknown(names, unknown):
    topics = Topics(0)
    X, y = topics.draw(range(2), 20)
    classifier = FeatureClassifier(features=300, random_state=0).fit(X, np.array(names)[y])
    X = topics.draw([0, 1, 50], 1)[0]
    with pytest.raises(ValueError, match="needs a limit"):
        classifier.predict(X, unknown=unknown)
    classifier.set_max_novelty(topics.draw(range(2), 200)[0], 0.01)
    assert classifier.predict(X, unknown=unknown).tolist() == [*names, unknown]
    assert classifier.predict(X)[2] in names
