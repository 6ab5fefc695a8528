"""`FeatureClassifier` beside logistic regression that is trained on all classes at once.

    python bench/vectors.py FOLDER [--seeds N]

The folder has the CSV files of CLINC150 and Banking77. We learn ten intents a call. The rival's
penalty is chosen for each row on validation data. scikit-learn's tables are cross-validated in five
folds, and there the rival's columns are standardized.
"""

import argparse
import warnings
from pathlib import Path

import intents
import numpy as np
from classifiers import calibration_error, in_turn, some_of
from sklearn import datasets
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import StratifiedKFold, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from fastcl.estimators import FeatureClassifier

TABLES = "wine", "breast_cancer", "iris", "digits"


def logistic_regression(X, y, C):
    with warnings.catch_warnings(action="ignore"):  # It doubts a class for each sample.
        return LogisticRegression(C=C, max_iter=1000).fit(X, y)


def on_intents(folder, name, shots, seeds):
    """Our accuracy, the rival's, and our calibration error."""
    part, validation, test = intents.splits(folder, name)
    train, labels = intents.read(folder, f"{name}-train"), np.unique(test[1])
    some = some_of(*part, labels, shots, 0)
    C = max((1, 10, 100, 1000), key=lambda C: logistic_regression(*some, C).score(*validation))
    rows = []
    for seed in range(seeds):
        X, y = some_of(*train, labels, shots, seed)
        ours = in_turn(FeatureClassifier(random_state=seed), X, y, labels, 10)
        theirs = logistic_regression(X, y, C)
        rows.append([ours.score(*test), theirs.score(*test), calibration_error(ours, *test)])
    return np.mean(rows, 0)


def on_table(name, seeds):
    X, y = getattr(datasets, f"load_{name}")(return_X_y=True)
    rows = []
    for seed in range(seeds):
        folds = StratifiedKFold(5, shuffle=True, random_state=seed)
        theirs = make_pipeline(StandardScaler(), LogisticRegression(max_iter=1000))
        rivals = FeatureClassifier(random_state=seed), theirs
        rows.append([cross_val_score(rival, X, y, cv=folds).mean() for rival in rivals])
    return np.mean(rows, 0)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seeds", type=int, default=3)
    arguments = parser.parse_args()
    print("| Set | Ours | Logistic regression | Our calibration error |\n" + 4 * "|---" + "|")
    for name in TABLES:
        print(
            "| {} | {:.2%} | {:.2%} | |".format(name, *on_table(name, arguments.seeds)), flush=True
        )
    for name in "clinc150", "banking77":
        for shots in 1, 5, None:
            row = on_intents(arguments.folder, name, shots, arguments.seeds)
            print(
                "| {}, {} a class | {:.2%} | {:.2%} | {:.3f} |".format(name, shots or "all", *row)
            )


if __name__ == "__main__":
    main()
