"""Whether novelty tells the unknown, and whether its limit keeps its meaning as classes come.

    python bench/novelty.py TEXTS GEARBOX [--seeds N] [--validation]

TEXTS has the CSV files of CLINC150 and Banking77. GEARBOX has the folders `Healthy` and
`BrokenTooth`, with a file for each load. The constants of novelty are chosen under --validation.
"""

import argparse
from pathlib import Path

import intents
import numpy as np
import pandas as pd
from classifiers import some_of
from sklearn.metrics import roc_auc_score

from fastcl.estimators import FeatureClassifier, SequenceClassifier

WINDOW = 256


def area(classifier, known, unknown):
    novelty = np.r_[classifier.novelty(known), classifier.novelty(unknown)]
    return roc_auc_score(np.arange(len(novelty)) >= len(known), novelty)


def of_labels(samples, labels):
    return samples[0][np.isin(samples[1], labels)]


def on_clinc(folder, shots, seed, is_validation):
    """The limit is set on ten intents. Then 130 more come, and ten of five samples each."""
    train, validation, test = intents.splits(folder, "clinc150")
    out_of_scope, split = intents.read(folder, "clinc150-out-of-scope")
    scored, name = (validation, "val") if is_validation else (test, "test")
    labels = np.random.default_rng(seed).permutation(np.unique(train[1]))
    first, more, small = np.split(labels, [10, 140])

    classifier = FeatureClassifier(random_state=seed).fit(*some_of(*train, first, shots, seed))
    classifier.set_max_novelty(of_labels(validation, first), 0.05)

    def refused(labels):
        return np.mean(classifier.novelty(of_labels(scored, labels)) > classifier.max_novelty)

    before = refused(first)
    classifier.partial_fit(*some_of(*train, more, shots, seed))
    classifier.partial_fit(*some_of(*train, small, 5, seed))
    size = f"{shots or 'all'} a class"
    figures = {
        f"Refused of ten intents, {size}": before,
        f"Refused of those ten, among 150, {size}": refused(first),
        f"Refused of all 150, {size}": refused(labels),
        f"Refused of the classes of five, {size}": refused(small),
    }
    whole = FeatureClassifier(random_state=seed).fit(*some_of(*train, labels, shots, seed))
    return figures | {
        f"AUC, out of scope, {size}": area(whole, scored[0], out_of_scope[split == name])
    }


def on_banking(folder, seed, is_validation):
    part, validation, test = intents.splits(folder, "banking77")
    train, scored = (
        (part, validation) if is_validation else (intents.read(folder, "banking77-train"), test)
    )
    known, unknown = np.split(np.unique(train[1]), [-17])
    classifier = FeatureClassifier(random_state=seed).fit(*some_of(*train, known, None, seed))
    samples = of_labels(scored, known), of_labels(scored, unknown)
    return {"AUC, Banking77's last 17 intents": area(classifier, *samples)}


def on_gearbox(folder, seed):
    """It learns the healthy gearbox at the five lowest loads, and is scored at the others."""

    def windows(name, loads):
        files = (next((folder / name).glob(f"*hz{load}.csv")) for load in loads)
        tables = [pd.read_csv(file).to_numpy() for file in files]
        return np.concatenate(
            [t[: len(t) // WINDOW * WINDOW].reshape(-1, WINDOW, 4) for t in tables]
        )

    X, others = windows("Healthy", range(0, 50, 10)), range(50, 100, 10)
    classifier = SequenceClassifier(random_state=seed).fit(X, len(X) * ["healthy"])
    samples = windows("Healthy", others), windows("BrokenTooth", others)
    return {"AUC, a broken tooth": area(classifier, *samples)}


def on_level(seed):
    """Eight steady sensors with a percent of noise. The fault is one more percent on one level."""
    random, levels = np.random.default_rng(seed), np.array([30, 230, 1.2, 70, 0.03, 26, 0.2, 90])

    def windows(shift):
        drift, noise = random.normal(0, 0.002, (200, 1, 8)), random.normal(0, 0.01, (200, 60, 8))
        return levels * (1 + drift + noise + shift * np.eye(8)[0])

    classifier = SequenceClassifier(random_state=seed).fit(windows(0), 200 * ["healthy"])
    return {"AUC, one level off by a percent": area(classifier, windows(0), windows(0.01))}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("texts", type=Path)
    parser.add_argument("gearbox", type=Path)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--validation", action="store_true", help="read no test split")
    arguments = parser.parse_args()
    rows = [
        on_clinc(arguments.texts, 20, seed, arguments.validation)
        | on_clinc(arguments.texts, None, seed, arguments.validation)
        | on_banking(arguments.texts, seed, arguments.validation)
        | on_gearbox(arguments.gearbox, seed)
        | on_level(seed)
        for seed in range(arguments.seeds)
    ]
    print("| Figure, % | Mean | Each seed |\n" + 3 * "|---" + "|")
    for name in rows[0]:
        values = [100 * row[name] for row in rows]
        print(f"| {name} | {np.mean(values):.1f} | {', '.join(f'{v:.1f}' for v in values)} |")


if __name__ == "__main__":
    main()
