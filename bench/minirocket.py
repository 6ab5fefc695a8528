"""`SequenceClassifier`, taught two classes a call, beside aeon's MiniRocket trained on all at once.

    python bench/minirocket.py FILE... [--seeds N] [--threads N]

Each file has a test split. Accuracy is the mean over the seeds. The rivals take turns, each in a
process of its own, since their thread pools slow each other down. A time is the least over the
seeds, after a small first run that lets aeon compile. aeon reads only series of one length.
"""

import argparse
import multiprocessing
import pickle
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import torch
from classifiers import arrays, in_order, in_turn

from fastcl.data.any_file import read_recordings, read_test_split
from fastcl.data.recordings import TableOptions
from fastcl.estimators import SequenceClassifier

COLUMNS = "Set", "Accuracy", "MiniRocket", "Learning", "Batch", "Single", "Model", "ONNX", "Pickle"


def timed(work, *arguments):
    time.sleep(0.2)  # Lets the other library's threads stop spinning.
    start = time.perf_counter()
    return work(*arguments), time.perf_counter() - start


def least(work):
    return min(timed(work)[1] for _ in range(3))


def ours(X, y, seed, threads):
    torch.set_num_threads(threads)
    model = SequenceClassifier(channels_first=X.ndim == 3, random_state=seed)
    in_turn(model, X, y, in_order(y), 2).predict(X[:1])
    return model


def theirs(X, y, seed, threads):
    from aeon.classification.convolution_based import MiniRocketClassifier

    return MiniRocketClassifier(n_jobs=threads, random_state=seed).fit(X, y)


def megabytes(write):
    with tempfile.TemporaryDirectory() as folder:
        write(path := Path(folder, "model"))
        return f"{path.stat().st_size / 1e6:.1f} MB"


def trial(learn, train, test, seed, threads):
    """The accuracy; the seconds to learn, to predict all and to predict 50 alone; and the sizes."""
    (X, y), step = test, len(train[1]) // 50
    learn(*(own[::step] for own in train), seed, threads).predict(X[:2])
    model, learning = timed(learn, *train, seed, threads)
    labels, batch = model.predict(X), least(lambda: model.predict(X))
    single = least(lambda: [model.predict(X[i : i + 1]) for i in range(50)])
    pickled = [lambda path: path.write_bytes(pickle.dumps(model))]
    writers = [model.save, model.export_onnx] if learn is ours else pickled
    return np.mean(labels == y), (learning, batch, single), [*map(megabytes, writers)]


def compared(train, test, seeds, threads):
    is_even = len({own.shape for own in [*train[0], *test[0]]}) == 1
    if is_even:  # Both get one array, in aeon's own layout.
        train, test = ((np.stack(X).swapaxes(1, 2).copy(), y) for X, y in (train, test))
    spawn = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, spawn) as first, ProcessPoolExecutor(1, spawn) as second:
        rivals = [(first, ours), (second, theirs)][: 1 + is_even]
        rows = [
            [
                pool.submit(trial, learn, train, test, seed, threads).result()
                for pool, learn in rivals
            ]
            for seed in range(seeds)
        ]
    accuracies = [f"{own:.1%}" for own in np.mean([[own[0] for own in row] for row in rows], 0)]
    seconds = np.min([[own[1] for own in row] for row in rows], 0)
    sizes = [size for own in rows[0] for size in own[2]]
    if not is_even:
        return *accuracies, *4 * [""], *sizes, ""
    return *accuracies, *(f"{own:.1f}x" for own in seconds[1] / seconds[0]), *sizes


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("files", nargs="+", type=Path)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--threads", type=int, default=2)
    arguments = parser.parse_args()
    print("|", " | ".join(COLUMNS), "|\n" + len(COLUMNS) * "|---" + "|")
    for path in arguments.files:
        splits = read_recordings(path, TableOptions(), True), read_test_split(path, TableOptions())
        train, test = (arrays(split, are_vectors=False) for split in splits)
        cells = compared(train, test, arguments.seeds, arguments.threads)
        print("|", " | ".join([path.stem, *cells]), "|", flush=True)


if __name__ == "__main__":
    main()
