"""The classifiers on folds of their training data. Their constants are chosen with this.

    python bench/validation.py FILE... [--vectors] [--seeds N] [--samples N]

It never reads a test split. Beside four folds, it learns one sample a class, and five. To try
another value of a constant, change it and compare the means.
"""

import argparse
from pathlib import Path

import numpy as np
from classifiers import arrays, calibration_error

from fastcl.data.any_file import read_recordings
from fastcl.data.recordings import TableOptions
from fastcl.estimators import FeatureClassifier, SequenceClassifier

FOLDS, SHOTS = 4, (1, 5)


def ranks_within_classes(y, seed):
    ranks = np.empty(len(y), int)
    for label in np.unique(y):
        ranks[y == label] = np.random.default_rng(seed).permutation(np.count_nonzero(y == label))
    return ranks


def figures(classifier, X, y, is_held_out):
    """The accuracy, the calibration error and the log loss."""
    classifier.fit(X[~is_held_out], y[~is_held_out])
    X, y = X[is_held_out], y[is_held_out]
    own = (classifier.predict_proba(X) * (classifier.classes_ == y[:, None])).sum(1)
    return classifier.score(X, y), calibration_error(classifier, X, y), -np.log(own + 1e-3).mean()


def trial(classifier, X, y, seed):
    ranks = ranks_within_classes(y, seed)
    # The folds of small classes differ, so that no fold holds out the first sample of them all.
    folds = (ranks + np.unique(y, return_inverse=True)[1]) % FOLDS
    whole = np.mean([figures(classifier, X, y, folds == fold) for fold in range(FOLDS)], 0)
    few = [figures(classifier, X, y, ranks >= min(shots, ranks.max())) for shots in SHOTS]
    return np.array([whole, *few])


def show(name, results):
    cells = (f"{accuracy:.2%}, {error:.3f}, {loss:.3f}" for accuracy, error, loss in results)
    print("|", " | ".join([name, *cells]), "|", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("files", nargs="+", type=Path)
    parser.add_argument("--vectors", action="store_true", help="use FeatureClassifier")
    parser.add_argument("--seeds", type=int, default=1)
    parser.add_argument("--samples", type=int, default=3000, help="the most to take of a file")
    arguments = parser.parse_args()
    print("Each cell has the accuracy, the calibration error and the log loss.\n")
    print("| Set | Folds | One sample a class | Five |\n" + 4 * "|---" + "|")
    rows = []
    for path in arguments.files:
        X, y = arrays(read_recordings(path, TableOptions(), True), arguments.vectors)
        kept = np.random.default_rng(0).permutation(len(y))[: arguments.samples]
        trials = []
        for seed in range(arguments.seeds):
            if arguments.vectors:
                classifier = FeatureClassifier(random_state=seed)
            else:
                classifier = SequenceClassifier(channels_first=False, random_state=seed)
            trials.append(trial(classifier, X[kept], y[kept], seed))
        rows.append(np.mean(trials, 0))
        show(path.stem, rows[-1])
    show("Mean", np.mean(rows, 0))


if __name__ == "__main__":
    main()
