"""A stream's errors and delay on test windows that are joined end to end, and its memory.

    python bench/stream.py FILE [--run N] [--frames N]

Each class comes four times, in a run of N windows, and the hop is a quarter of a window. An answer
is wrong if its label is in no part of its window. The delay is from a change of class to the end of
the first window that has the new label.
"""

import argparse
import tracemalloc
from pathlib import Path

import numpy as np
from classifiers import arrays

from fastcl.data.any_file import read_recordings, read_test_split
from fastcl.data.recordings import TableOptions
from fastcl.estimators import SequenceClassifier


def joined(X, y, run):
    random = np.random.default_rng(0)
    pools = {label: [*random.permutation(np.flatnonzero(y == label))] for label in np.unique(y)}
    order = np.concatenate([random.permutation([*pools]) for _ in range(4)])
    rows = [pools[label].pop() for label in order for _ in range(run)]
    return np.concatenate(X[rows]), y[rows].repeat(len(X[0]))


def figures(answers, truth, window):
    starts, labels = (np.array(values) for values in [*zip(*answers, strict=True)][:2])
    first, last = truth[starts], truth[starts + window - 1]
    is_wrong, changes = (
        (labels != first) & (labels != last),
        np.flatnonzero(truth[1:] != truth[:-1]) + 1,
    )
    delays = [
        min(
            (starts + window - change)[(starts + window > change) & (labels == truth[change])],
            default=np.inf,
        )
        for change in changes
    ]
    return is_wrong[first == last].mean(), is_wrong[first != last].mean(), np.median(delays)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("file", type=Path)
    parser.add_argument("--run", type=int, default=6)
    parser.add_argument("--frames", type=int, default=1_000_000, help="for the memory")
    arguments = parser.parse_args()
    path, options = arguments.file, TableOptions()
    train, test = (
        arrays(d, False)
        for d in (read_recordings(path, options, True), read_test_split(path, options))
    )
    classifier, window = SequenceClassifier(random_state=0).fit(*train), len(train[0][0])
    frames, truth = joined(*test, arguments.run)
    print(
        "| Smoothing | Wrong within a class | Wrong across two | Median delay |\n"
        + 4 * "|---"
        + "|"
    )
    for smoothing in 0, 5:
        answers = classifier.stream(hop=window // 4, smoothing=smoothing).push(frames)
        print(
            "| {} | {:.0%} | {:.0%} | {:.0f} |".format(smoothing, *figures(answers, truth, window))
        )

    stream = classifier.stream()
    tracemalloc.start()
    for tenth in range(1, 11):
        for start in range(0, arguments.frames // 10, 100):
            stream.push(frames[start % (len(frames) - 100) :][:100])
        if tenth in (1, 10):
            held, _ = tracemalloc.get_traced_memory()
            print(f"After {tenth}0% of the frames, it holds {held:,} bytes.")


if __name__ == "__main__":
    main()
