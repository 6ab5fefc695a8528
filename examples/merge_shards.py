"""Learns shards in parallel, and merges them into the model that one fit would give.

    python examples/merge_shards.py
    DASK_SCHEDULER_ADDRESS=tcp://HOST:8786 python examples/merge_shards.py

The second form runs on a Dask cluster, whose workers need fastcl.
"""

import os
import sys
from pathlib import Path

import numpy as np
from joblib import Parallel, delayed, parallel_config
from sklearn.datasets import load_digits

from fastcl.estimators import SequenceClassifier


def learn(X: np.ndarray, y: np.ndarray) -> SequenceClassifier:
    return SequenceClassifier(random_state=0).fit(
        X, y
    )  # One seed and shape give one set of features.


def main() -> None:
    backend = {}
    if "DASK_SCHEDULER_ADDRESS" in os.environ:
        # The example `distributed.py` beside this one would hide Dask's package of that name.
        sys.path = [
            folder for folder in sys.path if Path(folder) != Path(__file__).resolve().parent
        ]
        from distributed import Client

        _client, backend = Client(), {"backend": "dask"}

    digits = load_digits()
    X, y, X_test, y_test = (
        digits.images[::2],
        digits.target[::2],
        digits.images[1::2],
        digits.target[1::2],
    )

    shards = np.array_split(np.arange(len(y)), 4)
    with parallel_config(n_jobs=2, **backend):
        classifier, *others = Parallel()(delayed(learn)(X[rows], y[rows]) for rows in shards)
    for other in others:
        classifier.merge(other)

    difference = classifier.predict_proba(X_test) - learn(X, y).predict_proba(X_test)
    print(f"Accuracy: {classifier.score(X_test, y_test):.3f}")
    print(f"Largest difference from one fit: {abs(difference).max():.3f}")


if __name__ == "__main__":
    main()
