"""The classifiers on real data, a few classes at a time: accuracy, calibration and rare classes.

    python bench/classifiers.py FILE... [--vectors] [--classes N] [--shots N] [--seeds N]

Each file has a test split. For the rare classes, the last third of the labels get five samples
each. Their cost is the accuracy that the others lose when they come.
"""

import argparse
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


def some_of(X, y, labels, count, seed):
    order = np.random.default_rng(seed).permutation(len(y))
    rows = np.concatenate([order[y[order] == label][:count] for label in labels])
    return X[rows], y[rows]


def rare_classes(classifier, train, test, size):
    """Their recall, and their cost."""
    labels = in_order(train[1])
    common, rare = np.split(labels, [len(labels) - len(labels) // 3])
    if not len(rare):
        return np.nan, np.nan
    old, new = ([part[np.isin(test[1], own)] for part in test] for own in (common, rare))
    before = in_turn(classifier, *train, common, size).score(*old)
    classifier.partial_fit(*some_of(*train, rare, 5, classifier.random_state))
    return classifier.score(*new), before - classifier.score(*old)


def figures(make, train, test, size, shots, seed):
    labels = in_order(train[1])
    taught = in_turn(make(random_state=seed), *some_of(*train, labels, shots, seed), labels, size)
    rare = rare_classes(make(random_state=seed), train, test, size)
    return taught.score(*test), calibration_error(taught, *test), *rare


def show(name, accuracy, error, recall, cost):
    cells = f"{accuracy:.2%}", f"{error:.3f}", f"{recall:.0%}", f"{100 * cost:.1f}"
    print("|", " | ".join([name, *cells]), "|", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("files", nargs="+", type=Path)
    parser.add_argument("--vectors", action="store_true", help="use FeatureClassifier")
    parser.add_argument("--classes", type=int, default=2, help="classes in each call")
    parser.add_argument("--shots", type=int, help="samples of each class; all by default")
    parser.add_argument("--seeds", type=int, default=3)
    arguments = parser.parse_args()
    make, rows = FeatureClassifier if arguments.vectors else SequenceClassifier, []
    print("| Set | Accuracy | Calibration error | Rare recall | Rare cost |\n" + 5 * "|---" + "|")
    for path in arguments.files:
        splits = read_recordings(path, TableOptions(), True), read_test_split(path, TableOptions())
        train, test = (arrays(split, arguments.vectors) for split in splits)
        trial = make, train, test, arguments.classes, arguments.shots
        rows.append(np.mean([figures(*trial, seed) for seed in range(arguments.seeds)], 0))
        show(path.stem, *rows[-1])
    show("Mean", *np.nanmean(rows, 0))


if __name__ == "__main__":
    main()
