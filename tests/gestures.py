"""Small labelled sequences, and classifiers that learn them in a moment."""

from functools import partial

import numpy as np

from fastcl.estimators import SequenceClassifier

SMALL = partial(SequenceClassifier, features=150, random_state=0)
_GIM = partial(SequenceClassifier, hidden_size=8, steps=60, random_state=0)
CLASSIFIERS = {
    "analytic": SMALL,
    "gim-lmn": partial(_GIM, "gim-lmn", gate="autoencoder"),
    "gim-lstm": partial(_GIM, "gim-lstm", gate="autoencoder"),
    "gim-lmn, analytic gate": partial(_GIM, "gim-lmn", features=150),
}
LEVELS = {"wave": (0, 0), "007": (0, 3), "NA": (3, 0), "=1+1": (3, 3), "café": (-3, 0)}


def gestures(labels, count=12, seed=0, lengths=(5, 12)):
    """A list of [T, 3], with a channel far from 0, and its labels."""
    random, y = np.random.default_rng(seed), np.array(count * list(labels))
    X = [random.normal([*LEVELS[own], 100], 0.3, (random.integers(*lengths), 3)) for own in y]
    return X, y


def taught(make):
    """On two labels, then a new one with more of an old one, then another new one."""
    classifier = make()
    for seed, labels in enumerate((["wave", "007"], ["NA", "wave"], ["=1+1"])):
        classifier.partial_fit(*gestures(labels, seed=seed))
    return classifier
