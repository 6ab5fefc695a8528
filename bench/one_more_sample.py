"""What one more sample and a prediction cost, beside a fit and a prediction.

    python bench/one_more_sample.py FILE [--vectors] [--samples N] [--more N]

The mean is over all the further samples, so it includes the calls that must solve anew.
"""

import argparse
import time
from pathlib import Path

import numpy as np
from classifiers import arrays

from fastcl.data.any_file import read_recordings
from fastcl.data.recordings import TableOptions
from fastcl.estimators import FeatureClassifier, SequenceClassifier


def seconds_of(learn, X, y):
    start = time.perf_counter()
    learn(X, y).predict(X[:1])
    return time.perf_counter() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("file", type=Path)
    parser.add_argument("--vectors", action="store_true", help="use FeatureClassifier")
    parser.add_argument("--samples", type=int, default=3000)
    parser.add_argument("--more", type=int, default=200)
    arguments = parser.parse_args()
    X, y = arrays(read_recordings(arguments.file, TableOptions(), True), arguments.vectors)
    first, rest = np.split(np.random.default_rng(0).permutation(len(y)), [arguments.samples])
    classifier = (FeatureClassifier if arguments.vectors else SequenceClassifier)(random_state=0)
    fit = min(seconds_of(classifier.fit, X[first], y[first]) for _ in range(3))
    rows = rest[: arguments.more, None]
    more = [seconds_of(classifier.partial_fit, X[row], y[row]) for row in rows]
    print(f"A fit takes {fit:.2f} s.")
    for name, seconds in ("median", np.median(more)), ("mean", np.mean(more)):
        print(f"One more, {name}: {1e3 * seconds:.0f} ms, or 1/{fit / seconds:.0f} of a fit.")


if __name__ == "__main__":
    main()
