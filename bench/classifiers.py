"""The classifiers on real data, a few classes at a time: accuracy, calibration and rare classes.

    python bench/classifiers.py FILE... [--vectors] [--classes N] [--seeds N]

Each file has a test split. A rare class comes last, with five samples, and each of up to ten
classes takes a turn at being it.
"""

import argparse
import copy
import time
from functools import partial
from pathlib import Path

import numpy as np

from fastcl.data.any_file import read_recordings, read_test_split
from fastcl.data.recordings import TableOptions
from fastcl.estimators import FeatureClassifier, SequenceClassifier


def arrays(data, are_vectors):
    series = data.series()
    X = np.stack(series)[..., 0] if are_vectors else np.fromiter(series, object, len(series))
    return X, np.array(data.labels)


def in_order(y):
    return sorted({*y}, key=lambda label: (label.isdecimal() * len(label), label))


def in_turn(classifier, X, y, labels, size):
    for start in range(0, len(labels), size):
        rows = np.isin(y, labels[start : start + size])
        classifier.partial_fit(X[rows], y[rows])
    return classifier


def calibration_error(classifier, X, y):
    """Over ten bins of equal width, weighted by their samples."""
    probabilities = classifier.predict_proba(X)
    best = probabilities.max(1)
    gaps = (classifier.classes_[probabilities.argmax(1)] == y) - best
    return np.abs(np.bincount(np.minimum(10 * best, 9).astype(int), gaps)).sum() / len(y)


def rare_recall(make, train, test, labels, size):
    (X, y), recalls = train, []
    for rare in labels[:: -(-len(labels) // 10)]:
        classifier = in_turn(make(), X, y, [own for own in labels if own != rare], size)
        rows = np.random.default_rng(0).permutation(np.flatnonzero(y == rare))[:5]
        classifier.partial_fit(X[rows], y[rows])
        recalls.append(classifier.score(*(part[test[1] == rare] for part in test)))
    return np.mean(recalls)


def cost_of_single_calls(first, X, y):
    """A thousand calls of one sample and a prediction, over one call and a prediction."""
    rows, seconds = np.random.default_rng(0).integers(len(y), size=1000), []
    for calls in 2 * ([rows], rows[:, None]):
        classifier, start = copy.copy(first), time.perf_counter()
        for own in calls:
            classifier.partial_fit(X[own], y[own])
        classifier.predict(X[:1])
        seconds.append(time.perf_counter() - start)
    return min(seconds[1::2]) / min(seconds[::2])


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("files", nargs="+", type=Path)
    parser.add_argument("--vectors", action="store_true", help="use FeatureClassifier")
    parser.add_argument("--classes", type=int, default=2, help="classes in each call")
    parser.add_argument("--seeds", type=int, default=3)
    arguments = parser.parse_args()
    make, size = FeatureClassifier if arguments.vectors else SequenceClassifier, arguments.classes
    print(
        "| Set | Accuracy | Calibration error | Rare recall | Single calls |\n" + 5 * "|---" + "|"
    )
    for path in arguments.files:
        splits = read_recordings(path, TableOptions(), True), read_test_split(path, TableOptions())
        train, test = (arrays(split, arguments.vectors) for split in splits)
        labels = in_order(train[1])
        models = [
            in_turn(make(random_state=s), *train, labels, size) for s in range(arguments.seeds)
        ]
        accuracy = np.mean([model.score(*test) for model in models])
        error = np.mean([calibration_error(model, *test) for model in models])
        recall = rare_recall(partial(make, random_state=0), train, test, labels, size)
        cost = cost_of_single_calls(
            in_turn(make(random_state=0), *train, labels[:size], size), *train
        )
        print(
            f"| {path.stem} | {accuracy:.1%} | {error:.3f} | {recall:.0%} | {cost:.1f}x |",
            flush=True,
        )


if __name__ == "__main__":
    main()
