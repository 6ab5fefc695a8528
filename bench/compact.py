"""Compact classifiers beside the whole one, and beside emlearn's random forest in the same flash.

    python bench/compact.py FILE... [--vectors] [--validation] [--seed N]

It needs `pip install emlearn`, and gcc. The forest reads the usual statistics of each channel, or a
vector's own numbers. It may take the flash of our constants; neither side's code is counted. The
number of its trees is chosen out of the bag, and then they grow as far as that flash allows.

`--validation` holds out a third of the training data, and never reads a test split. To try another
value of a constant of `fastcl.analytic.compact`, change it and compare the means.
"""

import argparse
import contextlib
import tempfile
import warnings
from pathlib import Path

import numpy as np
from classifiers import arrays, calibration_error
from scipy import stats
from sklearn.ensemble import RandomForestClassifier

from fastcl.data.any_file import read_recordings, read_test_split
from fastcl.data.recordings import TableOptions
from fastcl.estimators import FeatureClassifier, SequenceClassifier

COLUMNS, TREES = (64, 128, 256), (8, 32, 128)
NODE_BYTES = 8  # of an EmlTreesNode


def statistics_of(x):
    """Each channel's moments, quartiles, roughness and crossings, and its power in 8 bands."""
    centred = x - x.mean(0)
    powers = np.abs(np.fft.rfft(centred, max(len(x), 16), axis=0)) ** 2 / len(x) ** 2
    columns = [
        *(x.mean(0), x.std(0), np.sqrt(np.square(x).mean(0)), stats.skew(x), stats.kurtosis(x)),
        *np.percentile(x, [0, 25, 50, 75, 100], axis=0),
        np.abs(np.diff(x, axis=0)).mean(0),
        np.diff(centred > 0, axis=0).mean(0),
        *(band.sum(0) for band in np.array_split(powers[1:], 8)),
    ]
    return np.nan_to_num(np.concatenate(columns))


def in_integers(train, test):
    """emlearn's compact trees compare 16-bit integers. Ranks lose nothing by that."""
    ordered = np.sort(train, 0)

    def ranks(x):
        return np.column_stack([*map(np.searchsorted, ordered.T, x.T)]).astype(np.int16)

    return ranks(train), ranks(test)


def forest(flash, train, y, test, truth, seed):
    """The accuracy of emlearn's own C code."""
    with np.errstate():  # Its import makes every underflow an error.
        import emlearn

    def grown(trees):
        leaves = flash // NODE_BYTES // trees
        model = RandomForestClassifier(trees, max_leaf_nodes=leaves, oob_score=True)
        return model.set_params(random_state=seed).fit(train, y)

    best = max(map(grown, TREES), key=lambda model: model.oob_score_)
    if train.shape[1] > 127:  # emlearn reads no more features.
        used = best.feature_importances_.argsort()[-127:]
        train, test = train[:, used], test[:, used]
        best.fit(train, y)
    converted = emlearn.convert(best, method="loadable")
    code = converted.save(name="mytree", include_proba=True)
    converted.save = lambda **_: f"#define EMTREES_MAX_CLASSES {len(best.classes_)}\n{code}"
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):  # It builds there.
        places = converted.predict(test)
    return np.mean(best.classes_[places] == truth)


def splits_of(path, arguments):
    X, y = arrays(read_recordings(path, TableOptions(), is_training=True), arguments.vectors)
    if not arguments.validation:
        return (X, y), arrays(read_test_split(path, TableOptions()), arguments.vectors)
    is_held = np.random.default_rng(arguments.seed).permutation(len(y)) % 3 == 0
    return (X[~is_held], y[~is_held]), (X[is_held], y[is_held])


def figures(path, arguments):
    (X, y), (test, truth) = splits_of(path, arguments)
    cls = FeatureClassifier if arguments.vectors else SequenceClassifier
    whole = cls(random_state=arguments.seed).fit(X, y)
    window = None if arguments.vectors else int(np.median([*map(len, X)]))
    if not arguments.validation:
        tables = (x if arguments.vectors else np.array([*map(statistics_of, x)]) for x in (X, test))
        numbers, test_numbers = in_integers(*tables)
    row = [100 * whole.score(test, truth)]
    for columns in COLUMNS:
        small = whole.compact(columns)
        flash = small.device_sizes(0, window=window).flash
        if arguments.validation:
            other = calibration_error(small, test, truth)
        else:
            other = forest(flash, numbers, y, test_numbers, truth, arguments.seed)
        row += [100 * small.score(test, truth), 100 * other, flash / 1e3]
    return row


def show(name, row):
    cells = ("{:.1f}, {:.1f}, {:.0f} kB".format(*part) for part in np.reshape(row[1:], (-1, 3)))
    print("|", " | ".join([name, f"{row[0]:.1f}", *cells]), "|", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("files", nargs="+", type=Path)
    parser.add_argument("--vectors", action="store_true")
    parser.add_argument("--validation", action="store_true")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")  # A few trees leave some samples in every bag.
    other = "calibration error" if arguments.validation else "the forest's"
    print(f"| Set | Whole | At {COLUMNS} columns: accuracy, {other}, flash |")
    rows = []
    for path in arguments.files:
        rows.append(figures(path, arguments))
        show(path.stem, rows[-1])
    show("Mean", np.mean(rows, 0))
    near = sum(row[0] - row[-3] <= 3 for row in rows)
    print(f"At {COLUMNS[-1]} columns, {near} of {len(rows)} are within three points of the whole.")


if __name__ == "__main__":
    main()
