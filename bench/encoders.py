"""Encoders on validation data. The defaults of the classifiers of texts and photos are chosen here.

    python bench/encoders.py --texts FOLDER --photos CIFAR100.npz [ENCODER...]

It never reads a test split. To try another value of a constant of `EmbeddingFeatures`, change it
and compare the means: the embeddings are kept in build/bench.
"""

import argparse
import time
from pathlib import Path

import intents
import numpy as np
import pandas as pd
from classifiers import calibration_error

from fastcl.analytic.features import EmbeddingFeatures
from fastcl.analytic.model import Model
from fastcl.estimators import FeatureClassifier, ImageClassifier, TextClassifier

TEXT_ENCODERS = [
    "sentence-transformers/all-MiniLM-L6-v2",
    "sentence-transformers/all-MiniLM-L12-v2",
    "sentence-transformers/all-mpnet-base-v2",
    "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
    "intfloat/e5-small-v2",
]
IMAGE_ENCODERS = ["facebook/dinov2-small", "microsoft/resnet-50", "google/vit-base-patch16-224"]
CACHE = Path(__file__).parents[1] / "build/bench"
SAMPLES_OF_CLASS, SHOTS, DRAWS = 30, (5, 20), 3


class OnEmbeddings(FeatureClassifier):
    """What stands behind an encoder."""

    def _untaught(self, samples, seed):
        return Model.blank(EmbeddingFeatures.drawn(seed, self.n_features_in_, self.features))


def ranks_within_classes(y, seed):
    order = np.random.default_rng(seed).permutation(len(y))
    return pd.Series(order).groupby(y).rank().to_numpy() - 1


def embedded(classifier, name, X):
    """With the samples that it encodes in a second."""
    cached = CACHE / f"{name}-{classifier.encoder.replace('/', '-')}.npz"
    if not cached.exists():
        samples, start = classifier._read(X, None), time.perf_counter()
        embeddings = samples.in_memory().frames.float().numpy()
        CACHE.mkdir(parents=True, exist_ok=True)
        np.savez(cached, embeddings=embeddings, speed=len(X) / (time.perf_counter() - start))
    with np.load(cached) as content:
        return content["embeddings"], float(content["speed"])


def figures(x, y, shots, seed):
    is_learned = ranks_within_classes(y, seed) < shots
    classifier = OnEmbeddings(random_state=seed).fit(x[is_learned], y[is_learned])
    held_out = x[~is_learned], y[~is_learned]
    return classifier.score(*held_out), calibration_error(classifier, *held_out)


def show(classifier, name, X, y):
    rows = ranks_within_classes(y, 0) < SAMPLES_OF_CLASS
    x, speed = embedded(classifier, f"validation-{name}", X[rows])
    means = (np.mean([figures(x, y[rows], n, seed) for seed in range(DRAWS)], 0) for n in SHOTS)
    cells = (f"{accuracy:.1%}, {error:.3f}" for accuracy, error in means)
    print("|", " | ".join([classifier.encoder, name, *cells, f"{speed:.1f}"]), "|", flush=True)


def show_whole(folder, name):
    """The default encoder, with all of the training texts."""
    train, validation, _ = intents.splits(folder, name)
    print(f"{name}, whole: {OnEmbeddings(random_state=0).fit(*train).score(*validation):.2%}")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("encoders", nargs="*")
    parser.add_argument("--texts", type=Path, help="The folder of CLINC150 and Banking77.")
    parser.add_argument("--photos", type=Path, help="CIFAR-100 as an .npz file.")
    arguments = parser.parse_args()

    print("| Encoder | Set | 5 a class: accuracy, calibration error | 20 a class | A second |")
    for encoder in arguments.encoders or TEXT_ENCODERS if arguments.texts else ():
        for name in "clinc150", "banking77":
            X, y = pd.read_csv(arguments.texts / f"{name}-train.csv").to_numpy(str).T
            show(TextClassifier(encoder, verbose=False), name, X, y)
    for name in ("clinc150", "banking77") if arguments.texts else ():
        show_whole(arguments.texts, name)
    for encoder in arguments.encoders or IMAGE_ENCODERS if arguments.photos else ():
        with np.load(arguments.photos) as content:
            X, y = content["x_train"], content["y_train"]
        is_used = y % 4 == 0  # A quarter of the classes keeps this to minutes on a CPU.
        show(ImageClassifier(encoder, verbose=False), "cifar100", X[is_used], y[is_used])


if __name__ == "__main__":
    main()
