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


def learn_shard(blank: SequenceClassifier, X: np.ndarray, y: np.ndarray) -> SequenceClassifier:
    return blank.blank().fit(X, y)  # A worker may be given the same object for several shards.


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

    # A first few samples set the features, which all shards then share.
    classifier = SequenceClassifier(random_state=0).fit(X[:100], y[:100])
    blank, shards = classifier.blank(), np.array_split(np.arange(100, len(y)), 4)
    with parallel_config(n_jobs=2, **backend):
        for part in Parallel()(delayed(learn_shard)(blank, X[rows], y[rows]) for rows in shards):
            classifier.merge(part)

    difference = classifier.predict_proba(X_test) - blank.fit(X, y).predict_proba(X_test)
    print(f"Accuracy: {classifier.score(X_test, y_test):.3f}")
    print(f"Largest difference from one fit: {abs(difference).max():.3f}")


if __name__ == "__main__":
    main()
