"""Cross-validation. An analytic model is a sum, so all folds share one pass over the features."""

import functools
import numbers
import operator
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from sklearn.base import clone
from sklearn.utils import check_random_state

from fastcl._checks import checked_count, count_or_none
from fastcl._progress import progress
from fastcl.analytic.compact.choice import compacted
from fastcl.analytic.features import Columns
from fastcl.analytic.model import Model
from fastcl.data import Sequences
from fastcl.data.holding_out import FOLDS, splits_by_group
from fastcl.estimators._host import working_on_cpu
from fastcl.estimators.base import Classifier
from fastcl.estimators.evaluation import Evaluation
from fastcl.estimators.inputs import Array, plain
from fastcl.estimators.learned import batches_of
from fastcl.estimators.media.encoding import Unencoded

_BATCH = 128
_MOST_KEPT = 2**30  # bytes of features

Split = tuple[Array, Array]


class _Answer(NamedTuple):
    label: Any
    probability: float


def evaluate(
    classifier: Classifier,
    X: Any,
    y: Any,
    *,
    groups: Any = None,
    cv: int | Iterable[tuple[Any, Any]] = FOLDS,
    columns: int | None = None,
) -> Evaluation:
    """Scores each sample with a model that has learned the other folds.

    Args:
        classifier: It gives the arguments of those models, and stays as it is.
        X, y: The samples and their labels, as for `fit`.
        groups: For each sample, what it belongs to, such as its recording or its person. A group is
            held out whole. Windows of one recording are alike, so they need this.
        cv: The number of folds, or for each the indices to learn and to score, as the `split` of a
            scikit-learn splitter gives them.
        columns: Makes each fold's model compact, with so many columns of its own choice.

    Example:
        >>> from fastcl.estimators import SequenceClassifier
        >>> X = np.sin(np.arange(30) * np.tile([[0.2], [0.9]], (6, 1)) + np.arange(12)[:, None])
        >>> clf, people = SequenceClassifier(random_state=0), np.repeat(["Ann", "Bo", "Cy"], 4)
        >>> evaluate(clf, X, 6 * ["slow", "fast"], groups=people).recall
        {'fast': 1.0, 'slow': 1.0}
    """
    if not isinstance(classifier, Classifier):
        raise TypeError(f"classifier must be one of fastcl, got {type(classifier).__name__}")
    fresh = clone(classifier)
    with working_on_cpu():
        samples, labels, _ = fresh._labelled(X, y, None, None)
    if groups is not None:
        groups = np.asarray(plain(groups)).tolist()
        if np.shape(groups) != (len(labels),):
            raise ValueError(f"groups must have shape [{len(labels)}], got {[*np.shape(groups)]}")
    splits = _splits_of(cv, labels, groups)

    with working_on_cpu():  # Each sample is encoded once, and its embedding is small.
        samples = samples.in_memory() if isinstance(samples, Unencoded) else samples
    assert isinstance(samples, Sequences)
    if not fresh.method.startswith("gim"):
        answers = _by_sums(fresh, samples, labels, splits, count_or_none("columns", columns))
    elif columns is None:
        answers = _by_refitting(fresh, samples, labels, splits)
    else:
        raise ValueError("a GIM cannot be made compact, so columns does not apply")
    scored = np.concatenate([held for _, held in splits])
    order = scored.argsort(kind="stable")
    rows = scored[order].tolist()
    return Evaluation(
        [labels[row] for row in rows],
        [answers[place].label for place in order],
        rows,
        groups and [groups[row] for row in rows],
        [answers[place].probability for place in order],
    )


def _splits_of(cv: Any, labels: list[Any], groups: list[Any] | None) -> list[Split]:
    if isinstance(cv, numbers.Integral):
        units = range(len(labels)) if groups is None else groups
        if checked_count("cv", cv) < 2 or len({*units}) < 2:
            raise ValueError("cross-validation needs two folds, and two groups or samples")
        return splits_by_group(units, labels, int(cv))
    every = np.arange(len(labels))
    splits = [(np.unique(every[learned]), np.unique(every[held])) for learned, held in cv]
    for learned, held in splits:
        if not (len(learned) and len(held)) or np.isin(held, learned).any():
            raise ValueError("each fold of cv must have samples to learn, and others to score")
    if not splits:
        raise ValueError("cv must have at least one fold")
    return splits


@working_on_cpu()
def _by_sums(
    classifier: Classifier,
    samples: Sequences,
    labels: list[Any],
    splits: Sequence[Split],
    width: int | None,
) -> list[_Answer]:
    """Samples that the same folds learn are summed once. A fold's model adds up such parts."""
    seed = int(check_random_state(classifier.random_state).randint(2**31))
    blank = classifier._untaught(samples, seed)
    assert isinstance(blank, Model)
    is_learned = np.zeros((len(labels), len(splits)), bool)
    for fold, (learned, _) in enumerate(splits):
        is_learned[learned, fold] = True
    learners, part_of = np.unique(is_learned, axis=0, return_inverse=True)
    columns = _ColumnsOf(blank, samples)

    parts = []
    for part in progress("Learning", range(len(learners))):
        rows = sorted(np.flatnonzero(part_of == part).tolist(), key=labels.__getitem__)
        batches = (
            (batch, [labels[row] for row in chosen], torch.ones(len(chosen)))
            for chosen, batch in columns.at(rows if learners[part].any() else [])
        )
        parts.append(blank.learned(batches))

    answers = []
    for fold, (_, held) in enumerate(progress("Scoring", splits)):
        model = functools.reduce(operator.add, (parts[p] for p in learners[:, fold].nonzero()[0]))
        model = compacted(model, width) if width else model
        predictor = model.predictor(with_novelty=False)
        for _, batch in (_ColumnsOf(model, samples) if width else columns).at(held.tolist()):
            logits, _ = predictor.of_columns(batch)
            answers += _likeliest(logits.softmax(1, dtype=torch.float64).numpy(), model.labels)
    return answers


def _likeliest(probabilities: Array, labels: Sequence[Any]) -> list[_Answer]:
    if np.isnan(probabilities).any():
        raise ValueError("a sample has no label, since the model diverges on it")
    return [_Answer(labels[row.argmax()], float(row.max())) for row in probabilities]


class _ColumnsOf:
    """The features of samples. They are kept for their second use, as far as they fit."""

    def __init__(self, model: Model, samples: Sequences) -> None:
        self._features, self._samples = model.features, samples
        self._kept: dict[int, Columns] = {}
        self._room = _MOST_KEPT // (4 * model.features.width)

    def at(self, rows: list[int]) -> Iterator[tuple[list[int], Columns]]:
        for start in range(0, len(rows), _BATCH):
            chosen = rows[start : start + _BATCH]
            new = self._computed([row for row in chosen if row not in self._kept])
            yield chosen, Columns.joined([self._kept.get(row) or new[row] for row in chosen])
            if len(self._kept) < self._room:
                self._kept |= new

    def _computed(self, rows: list[int]) -> dict[int, Columns]:
        computed: dict[int, Columns] = {}
        for places, x, lengths in batches_of(
            self._samples.take(torch.tensor(rows, dtype=torch.int64))
        ):
            values, plain_values = self._features(x, lengths)
            each = map(Columns, values.split(1), plain_values.split(1))
            computed |= zip(rows[places], each, strict=True)
        return computed


def _by_refitting(
    classifier: Classifier, samples: Sequences, labels: list[Any], splits: Sequence[Split]
) -> list[_Answer]:
    series = [frames.numpy() for frames in samples.frames.split(samples.lengths.tolist())]
    classifier.set_params(channels_first=False)
    answers = []
    for learned, held in progress("Learning", splits):
        classifier.fit([series[row] for row in learned], [labels[row] for row in learned])
        probabilities = classifier.predict_proba([series[row] for row in held])
        answers += _likeliest(probabilities, classifier.classes_.tolist())
    return answers
