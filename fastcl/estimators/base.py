"""What the two classifiers share: their calls, their first samples and their files."""

import contextlib
import copy
import dataclasses
import logging
import os
import threading
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np
import torch
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.exceptions import NotFittedError
from sklearn.utils import check_random_state
from sklearn.utils.validation import check_is_fitted
from torch import Tensor
from tqdm import tqdm

from fastcl._checks import checked_non_negative, checked_positive
from fastcl._devices import cpu_by_default
from fastcl._precision import without_autocast
from fastcl.data import Sequences
from fastcl.data.recordings import are_one_rate
from fastcl.data.storage import replacing, save_tensors
from fastcl.estimators import _first_samples as first
from fastcl.estimators._answers import novelty_limit
from fastcl.estimators._inputs import Array, labels_like, labels_of, weights_of
from fastcl.estimators.knowledge import Knowledge
from fastcl.estimators.models import AnalyticModel, Model

CLASSIFIER_FORMAT = 3
PROGRESS_LAYOUT = "Learning {percentage:3.0f}%|{bar}| {elapsed}<{remaining}"
_log = logging.getLogger(__name__)


class Classifier(ClassifierMixin, BaseEstimator):  # type: ignore[misc]
    """Each call that teaches returns the classifier, and changes nothing if it fails."""

    random_state: Any
    verbose: bool
    max_novelty: float | None = None
    _table: dict[str, Any]  # how `fastcl learn` read its tables
    _models: ClassVar[Mapping[str, Any]]  # by the name under which they are stored

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Starts afresh, and learns these samples. One from `blank` keeps its features."""
        with self._changing():
            known = getattr(self, "_knowledge", None)
            is_blank = known is not None and not len(known.labels)
            return self._learn(X, y, sample_weight, None, known if is_blank else None)

    def partial_fit(self, X: Any, y: Any, classes: Any = None, sample_weight: Any = None) -> Self:
        """Learns new labels, more of old labels, or both.

        The first samples set the scaling. They are kept until ten different ones of two classes
        have come. Any `classes` get their columns now, with a probability of 0 until they come.
        """
        with self._changing():
            return self._learn(X, y, sample_weight, classes, getattr(self, "_knowledge", None))

    def predict(self, X: Any) -> Array:
        """The likeliest label of each sample."""
        samples, known = self._checked(X), self._knowledge
        probabilities, _ = self._answer(samples, known, with_novelty=False)
        if (rows := np.flatnonzero(np.isnan(probabilities).any(1))).size:
            raise ValueError(f"sample {rows[0]} has no label, since the model diverges on it")
        return known.labels[known.columns[probabilities.argmax(1)]]

    def predict_proba(self, X: Any) -> Array:
        """[N, C], with columns that follow `classes_`."""
        return self._answer(self._checked(X), self._knowledge, with_novelty=False)[0]

    def novelty(self, X: Any) -> Array:
        """[N], and high for a sample of none of the known classes."""
        return self._answer(self._checked(X), self._knowledge, with_novelty=True)[1]

    def set_max_novelty(self, X: Any, false_refusals: float = 0.05) -> Self:
        """Sets `max_novelty` so that this share of samples like `X` lies above it, on average.

        `X` has samples of known classes that the model has not learned.
        """
        self.max_novelty = novelty_limit(self.novelty(X), false_refusals)
        return self

    def blank(self) -> Self:
        """An untaught classifier with the same features, whose learning can be merged into this.

        So this one's scaling is fixed from now on, however few samples it has.
        """
        with self._changing():
            self._adopt(dataclasses.replace(self._sums("blank"), held=None, is_fixed=True))
            other = copy.copy(self)
            other._adopt(self._knowledge.blank())
            return other

    def merge(self, other: "Classifier") -> Self:
        """Adds all that `other` has learned. It must have the same features, as from `blank`."""
        with self._changing():
            self._adopt(self._sums("merge").plus(self._alike(other)))
            self._table = getattr(other, "_table", {}) | getattr(self, "_table", {})
            return self

    def subtract(self, other: "Classifier") -> Self:
        """Takes away all that `other` has learned, or raises if the sums show it never came."""
        with self._changing():
            return self._adopt(self._sums("subtract").minus(self._alike(other)))

    def unlearn(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Takes back these samples, which must have been learned with these labels and weights."""
        with self._changing():
            known = self._sums("unlearn")
            samples, y, weights = self._labelled(X, y, sample_weight, known)
            taken = known.blank().with_labels(y)
            samples = dataclasses.replace(samples, labels=torch.from_numpy(taken.places(y)))
            held = None if known.held is None else first.as_tally(samples, weights)
            taken = dataclasses.replace(self._taught(taken, samples, weights), held=held)
            return self._adopt(self._rescaled(known.minus(taken)))

    def forget(self, labels: Any) -> Self:
        """Removes these classes, with no need for their samples.

        A GIM only stops predicting them until they are learned again, since its experts stay.
        """
        with self._changing():
            check_is_fitted(self)
            known = self._knowledge
            gone = np.isin(known.labels, self._known(labels, "forget"))
            if not (known.answering & ~gone).any():
                raise ValueError("a model cannot forget all of its labels")
            if isinstance(known.model, AnalyticModel):
                return self._adopt(self._rescaled(known.without(gone)))
            targets = np.where(gone, -1, np.arange(len(gone))).tolist()
            held, files = (
                known.held and known.held.relabelled(targets),
                known.files.relabelled(targets),
            )
            known = dataclasses.replace(known, shown=known.shown & ~gone, held=held, files=files)
            return self._adopt(self._rescaled(known))

    def rename(self, names: Mapping[Any, Any]) -> Self:
        """Gives each old label its new one. Classes that get the same label become one."""
        with self._changing():
            check_is_fitted(self)
            known, old = self._knowledge, self._known(names, "rename")
            is_whole = len(old) == len(known.labels)  # Then the labels may change their kind.
            new = labels_like([*names.values()], None if is_whole else known.labels)
            if isinstance(known.model, AnalyticModel):
                known = known.without(~known.shown & np.isin(known.labels, new))
            renamed = dict(zip(old.tolist(), new.tolist(), strict=True))
            every = [renamed.get(label, label) for label in known.labels.tolist()]
            labels = [*dict.fromkeys(every)]
            targets = np.array([labels.index(label) for label in every], np.int64)
            return self._adopt(known.relabelled(targets, np.array(labels)))

    def decay(self, factor: float) -> Self:
        """Multiplies the weight of every sample so far by `factor`, which is at most 1."""
        if checked_positive("factor", factor) > 1:
            raise ValueError(f"factor must be at most 1, got {factor}")
        with self._changing():
            return self._adopt(self._sums("decay").times(float(factor)))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes one file for `load`, whole or not at all. It holds no code."""
        check_is_fitted(self)
        save_tensors(Path(path), "classifier", CLASSIFIER_FORMAT, self._state())

    @cpu_by_default()
    def export_onnx(self, path: str | os.PathLike[str]) -> None:
        """Writes one ONNX file that needs neither fastcl nor torch. It needs the extra `onnx`."""
        from fastcl.estimators.export import as_onnx

        check_is_fitted(self)
        _check_taught(known := self._knowledge)
        content = as_onnx(known, self._channel_order(), self._metadata())
        with replacing(Path(path)) as file:
            file.write(content)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in super().__getstate__().items() if name != "_lock"}

    def _read(self, X: Any, is_first: bool) -> Sequences:
        """On the first call, also sets `n_features_in_`, and any `feature_names_in_`."""
        raise NotImplementedError

    def _start(self, samples: Sequences, seed: int) -> Model:
        raise NotImplementedError

    def _channel_order(self) -> list[int] | None:
        """The user's channel for each of the model's, or None for vectors."""
        return None

    @contextlib.contextmanager
    def _changing(self) -> Iterator[None]:
        """One change at a time. Predictions do not wait, since `Knowledge` is only replaced."""
        lock = self.__dict__.setdefault("_lock", threading.RLock())
        with lock, cpu_by_default(), without_autocast(torch.device("cpu")):
            before = dict(vars(self))
            try:
                yield
            except BaseException:
                self.__dict__ = before
                raise

    @cpu_by_default()
    def _checked(self, X: Any) -> Sequences:
        check_is_fitted(self)
        return self._read(X, is_first=False)

    @cpu_by_default()
    def _answer(
        self, samples: Sequences, known: Knowledge, with_novelty: bool
    ) -> tuple[Array, Array]:
        _check_taught(known)
        with without_autocast(torch.device("cpu")):
            return known.answer(samples, with_novelty)

    def _sums(self, call: str) -> Knowledge:
        check_is_fitted(self)
        if not isinstance(self._knowledge.model, AnalyticModel):
            raise ValueError(f"{call} needs an analytic model, since a GIM cannot do it exactly")
        return self._knowledge

    def _alike(self, other: Any) -> Knowledge:
        if not isinstance(other, Classifier):
            raise TypeError(f"other must be a classifier of fastcl, got {type(other).__name__}")
        theirs: Knowledge = other._sums("other")
        ours: Any = self._knowledge.model
        if not ours.has_features_of(theirs.model) or self._channels() != other._channels():
            raise ValueError("the models have unlike features; start each from one model's blank()")
        windows = {getattr(each, "_table", {}).get("window", 0) for each in (self, other)} - {0}
        if len(windows) > 1:
            raise ValueError(f"the models have unlike windows, of {sorted(windows)} rows")
        periods = [getattr(each, "_table", {}).get("period") for each in (self, other)]
        if not are_one_rate(*periods):
            raise ValueError(f"the models have unlike sampling rates, with periods of {periods}")
        labels = labels_like(theirs.labels, self._knowledge.labels)
        return dataclasses.replace(theirs, labels=labels, held=None)  # So the scaling is fixed.

    def _channels(self) -> set[str]:
        return {*getattr(self, "feature_names_in_", ())}

    def _known(self, labels: Any, call: str) -> Array:
        known = self._knowledge.labels
        wanted = labels_like([labels] if np.isscalar(labels) else [*labels], known)
        if unknown := [label for label in wanted.tolist() if label not in known.tolist()]:
            raise ValueError(f"the model has no label {unknown[0]!r} to {call}")
        return wanted

    def _labelled(
        self, X: Any, y: Any, sample_weight: Any, known: Knowledge | None
    ) -> tuple[Sequences, Array, Tensor]:
        """Without the samples of no weight."""
        samples = self._read(X, is_first=known is None)
        y = labels_of(y, len(samples), None if known is None else known.labels)
        weights = weights_of(sample_weight, len(samples))
        if not weights.all():
            rows = weights.nonzero()[:, 0]
            samples, y, weights = samples.take(rows), y[rows.numpy()], weights[rows]
        return samples, y, weights

    def _learn(
        self, X: Any, y: Any, sample_weight: Any, classes: Any, known: Knowledge | None
    ) -> Self:
        self._checked_max_novelty()
        samples, y, weights = self._labelled(X, y, sample_weight, known)
        labels = np.unique(y if classes is None else np.append(y, labels_like(classes, y)))
        if known is None:
            samples = dataclasses.replace(samples, labels=torch.from_numpy(labels.searchsorted(y)))
            seed = int(check_random_state(self.random_state).randint(2**31))
            return self._adopt(self._started(samples, weights, labels, seed))
        known = known.with_labels(labels)
        samples = dataclasses.replace(samples, labels=torch.from_numpy(known.places(y)))
        if known.held is None:
            known = self._unless_quiet(known, samples, weights)
            return self._adopt(self._taught(known, samples, weights))
        held = known.held.plus(first.as_tally(samples, weights))
        if first.changes_little(known.held, held):
            return self._adopt(
                dataclasses.replace(self._taught(known, samples, weights), held=held)
            )
        return self._adopt(self._rescaled(dataclasses.replace(known, held=held)))

    def _started(self, samples: Sequences, weights: Tensor, labels: Array, seed: int) -> Knowledge:
        distinct = first.distinct(samples)
        known = Knowledge.untaught(self._start(distinct, seed), labels, seed)
        held = None if first.are_enough(distinct) else first.as_tally(samples, weights)
        return dataclasses.replace(self._taught(known, samples, weights), held=held, is_fixed=False)

    def _unless_quiet(self, known: Knowledge, samples: Sequences, weights: Tensor) -> Knowledge:
        """Samples that outweigh all before them, and are far louder, set the scaling anew."""
        quiet, is_most = known.model, float(weights.sum()) >= known.counts.sum()
        if known.is_fixed or not (is_most and isinstance(quiet, AnalyticModel)):
            return known
        if not first.were_quiet(quiet.scaling, samples):
            return known
        _log.warning(
            "These samples are far louder than all before them, so they set the scaling anew. "
            "To tell the earlier classes apart by their levels, teach them again."
        )
        model: Any = self._start(first.distinct(samples), known.seed)
        return dataclasses.replace(known, model=model.after_quiet(quiet, known.shortest))

    def _rescaled(self, known: Knowledge) -> Knowledge:
        """Starts over with the samples that are held, if any are."""
        if not known.held:
            return known
        samples, weights = first.as_samples(known.held, self.n_features_in_)
        started = self._started(samples, weights, known.labels, known.seed)
        return dataclasses.replace(started, shown=known.shown, files=known.files)

    def _taught(self, known: Knowledge, samples: Sequences, weights: Tensor) -> Knowledge:
        with (
            tqdm(total=1.0, bar_format=PROGRESS_LAYOUT)
            if self.verbose
            else contextlib.nullcontext() as bar
        ):
            return known.learned(
                samples, weights, lambda share: bar and bar.update(min(share, 1) - bar.n)
            )

    def _adopt(self, known: Knowledge) -> Self:
        counts = known.counts[known.columns]
        self._knowledge, self.classes_ = known, known.labels[known.columns]
        self.class_count_ = counts if (counts % 1).any() else counts.astype(np.int64)
        return self

    def _checked_max_novelty(self) -> float | None:
        limit = self.max_novelty
        return None if limit is None else checked_non_negative("max_novelty", limit)

    def _metadata(self) -> dict[str, Any]:
        names = getattr(self, "feature_names_in_", None)
        optional = {
            "channels": None if names is None else names.tolist(),
            "max_novelty": self._checked_max_novelty(),
        }
        given = {name: value for name, value in optional.items() if value is not None}
        return {"classes": self.classes_.tolist(), **given, **getattr(self, "_table", {})}

    @cpu_by_default()
    def _state(self) -> dict[str, Any]:
        known, names = self._knowledge, getattr(self, "feature_names_in_", None)
        parameters = self.get_params() | {"verbose": False}
        parameters["max_novelty"] = self._checked_max_novelty()
        if isinstance(self.random_state, np.random.RandomState):
            parameters["random_state"] = None
        return {
            "class": next(c.__name__ for c in type(self).__mro__ if "_models" in vars(c)),
            "parameters": {
                k: v.item() if isinstance(v, np.generic) else v for k, v in parameters.items()
            },
            "model_type": next(k for k, cls in self._models.items() if type(known.model) is cls),
            **known.state(),
            "channels": None if names is None else [str(name) for name in names],
            "table": getattr(self, "_table", {}),
        }

    @classmethod
    def _from_state(cls, state: Mapping[str, Any]) -> Self:
        model = cls._models[state["model_type"]].from_state(state["model"])
        self = cls._knowing(Knowledge.from_state(model, state), **state["parameters"])
        self._table = dict(state["table"])
        if state["channels"] is not None:
            self.feature_names_in_ = np.array(state["channels"], object)
        return self

    @classmethod
    def _knowing(cls, known: Knowledge, **parameters: Any) -> Self:
        self = cls(**parameters)._adopt(known)
        self.n_features_in_ = len(known.model.scaling.centre)
        return self


def _check_taught(known: Knowledge) -> None:
    if isinstance(known.model, AnalyticModel) and not known.counts[known.shown].any():
        raise NotFittedError("the classifier is blank; teach it, or merge another into it")
