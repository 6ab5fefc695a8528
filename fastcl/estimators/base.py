"""What the two classifiers share: their labels, their first samples and their files."""

import contextlib
import dataclasses
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np
import torch
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils import check_random_state
from sklearn.utils.validation import check_is_fitted
from torch import Tensor
from tqdm import tqdm

from fastcl._devices import cpu_by_default
from fastcl._precision import without_autocast
from fastcl.data import Sequences
from fastcl.data.storage import replacing, save_tensors
from fastcl.estimators._inputs import Array, labels_of
from fastcl.estimators.models import Model

CLASSIFIER_FORMAT = 2
LEAST_FOR_SCALING = 10


@dataclasses.dataclass(frozen=True, eq=False)
class Knowledge:
    """Labels are in the order in which they came, which is that of the model's outputs."""

    model: Model
    labels: Array
    counts: Array
    shown: Array  # False for those that were forgotten
    seed: int
    longest: int | None
    held: Sequences | None = None  # every sample so far, while they are too few to set the scaling

    @property
    def columns(self) -> Array:
        """The outputs of the labels that are shown, in their sorted order."""
        order = np.argsort(self.labels, kind="stable")
        return order[self.shown[order]]


class Classifier(ClassifierMixin, BaseEstimator):  # type: ignore[misc]
    random_state: Any
    verbose: bool
    _table: dict[str, Any]  # how `fastcl learn` read its tables
    _models: ClassVar[Mapping[str, Any]]  # by the name under which they are stored

    def fit(self, X: Any, y: Any) -> Self:
        """Starts afresh, and learns these samples."""
        return self._learn(X, y, None)

    def partial_fit(self, X: Any, y: Any, classes: Any = None) -> Self:
        """Learns new labels, more of old labels, or both. If it fails, nothing has changed.

        The first call sets the scaling. Until ten samples have come, they are kept, and each call
        starts over with them all. `classes` is accepted for scikit-learn's sake, and not needed.
        """
        return self._learn(X, y, getattr(self, "_knowledge", None))

    def predict(self, X: Any) -> Array:
        """The likeliest label of each sample."""
        probabilities = self.predict_proba(X)
        if (rows := np.flatnonzero(np.isnan(probabilities).any(1))).size:
            raise ValueError(f"sample {rows[0]} has no label, since the model diverges on it")
        return self.classes_[probabilities.argmax(1)]

    def predict_proba(self, X: Any) -> Array:
        """[N, C], with columns that follow `classes_`."""
        return self._answer(self._checked(X))[0]

    def novelty(self, X: Any) -> Array:
        """[N], and high for a sample of none of the known classes.

        To refuse those, set a threshold at a quantile of the novelty of held-out samples.
        """
        return self._answer(self._checked(X))[1]

    def forget(self, labels: Any) -> Self:
        """Stops predicting these labels, until more of their samples are learned.

        This is not unlearning: what their samples added to the model stays in it.
        """
        check_is_fitted(self)
        known, wanted = self._knowledge, np.array([labels] if np.isscalar(labels) else [*labels])
        wanted = labels_of(wanted, len(wanted), known.labels) if len(wanted) else wanted
        if unknown := [own for own in wanted.tolist() if own not in self.classes_.tolist()]:
            raise ValueError(f"the model has no label {unknown[0]!r} to forget")
        shown = known.shown & ~np.isin(known.labels, wanted)
        if not shown.any():
            raise ValueError("a model cannot forget all of its labels")
        self._adopt(dataclasses.replace(known, shown=shown))
        return self

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes one file for `load`, whole or not at all. It holds no code."""
        check_is_fitted(self)
        save_tensors(Path(path), "classifier", CLASSIFIER_FORMAT, self._state())

    @cpu_by_default()
    def export_onnx(self, path: str | os.PathLike[str]) -> None:
        """Writes one ONNX file that needs neither fastcl nor torch. It needs the extra `onnx`."""
        from fastcl.estimators.export import as_onnx

        check_is_fitted(self)
        model, columns = self._knowledge.model, torch.from_numpy(self._knowledge.columns)
        content = as_onnx(model, columns, self._channel_order(), self._metadata())
        with replacing(Path(path)) as file:
            file.write(content)

    def _read(self, X: Any, is_first: bool) -> Sequences:
        """On the first call, also sets `n_features_in_`, and any `feature_names_in_`."""
        raise NotImplementedError

    def _start(self, samples: Sequences) -> Model:
        raise NotImplementedError

    def _channel_order(self) -> list[int] | None:
        """The user's channel for each of the model's, or None for vectors."""
        return None

    @cpu_by_default()
    def _checked(self, X: Any) -> Sequences:
        check_is_fitted(self)
        return self._read(X, is_first=False)

    @cpu_by_default()
    def _answer(self, samples: Sequences) -> tuple[Array, Array]:
        known = self._knowledge
        with without_autocast(torch.device("cpu")):
            probabilities, novelty = known.model.answer(samples, known.shown)
        return probabilities[:, known.columns], novelty

    @cpu_by_default()
    def _learn(self, X: Any, y: Any, known: Knowledge | None) -> Self:
        before = dict(vars(self))
        try:
            samples = self._read(X, is_first=known is None)
            y = labels_of(y, len(samples), None if known is None else known.labels)
            with torch.random.fork_rng(devices=[]), without_autocast(torch.device("cpu")):
                self._adopt(self._with(samples, y, known))
        except BaseException:
            self.__dict__ = before
            raise
        return self

    def _with(self, samples: Sequences, y: Array, known: Knowledge | None) -> Knowledge:
        old = y[:0] if known is None else known.labels
        new, inverse = np.unique(y, return_inverse=True)
        labels = np.concatenate([old, new[~np.isin(new, old)]])
        places = {label: place for place, label in enumerate(labels.tolist())}
        columns = np.array([places[label] for label in new.tolist()])[inverse]
        counts = np.bincount(columns, minlength=len(labels))
        samples, shown = dataclasses.replace(samples, labels=torch.from_numpy(columns)), counts > 0
        longest: int | None = int(samples.lengths.max())
        if known is None:
            seed = int(check_random_state(self.random_state).randint(2**31))
        else:
            seed, longest = known.seed, known.longest and max(known.longest, longest or 0)
            counts[: len(old)] += known.counts
            shown[: len(old)] |= known.shown

        is_starting = known is None or known.held is not None
        if known is not None and known.held is not None:
            samples = Sequences(
                *map(torch.cat, zip(_fields(known.held), _fields(samples), strict=True))
            )
        torch.default_generator.manual_seed(seed)
        model = self._start(samples) if known is None or is_starting else known.model
        layout = "Learning {percentage:3.0f}%|{bar}| {elapsed}<{remaining}"
        with (
            tqdm(total=1.0, bar_format=layout) if self.verbose else contextlib.nullcontext() as bar
        ):
            model = model.learned(
                samples, seed, lambda share: bar and bar.update(min(share, 1) - bar.n)
            )
        held = samples if is_starting and len(samples) < LEAST_FOR_SCALING else None
        return Knowledge(model, labels, counts, shown, seed, longest, held)

    def _adopt(self, known: Knowledge) -> None:
        self._knowledge = known
        self.classes_, self.class_count_ = known.labels[known.columns], known.counts[known.columns]

    def _metadata(self) -> dict[str, Any]:
        names = getattr(self, "feature_names_in_", None)
        channels = {} if names is None else {"channels": names.tolist()}
        return {"classes": self.classes_.tolist(), **channels, **getattr(self, "_table", {})}

    @cpu_by_default()
    def _state(self) -> dict[str, Any]:
        known, names = self._knowledge, getattr(self, "feature_names_in_", None)
        parameters = self.get_params() | {"verbose": False}
        if isinstance(self.random_state, np.random.RandomState):
            parameters["random_state"] = None
        return {
            "class": next(c.__name__ for c in type(self).__mro__ if "_models" in vars(c)),
            "parameters": {
                k: v.item() if isinstance(v, np.generic) else v for k, v in parameters.items()
            },
            "model_type": next(k for k, cls in self._models.items() if type(known.model) is cls),
            "model": known.model.state(),
            **{name: getattr(known, name).tolist() for name in ("labels", "counts", "shown")},
            "seed": known.seed,
            "longest": known.longest,
            "held": None if known.held is None else _fields(known.held),
            "channels": None if names is None else [str(name) for name in names],
            "table": getattr(self, "_table", {}),
        }

    @classmethod
    def _from_state(cls, state: Mapping[str, Any]) -> Self:
        model = cls._models[state["model_type"]].from_state(state["model"])
        labels, counts, shown = (np.array(state[name]) for name in ("labels", "counts", "shown"))
        held = None if state["held"] is None else Sequences(*state["held"])
        known = Knowledge(model, labels, counts, shown, state["seed"], state["longest"], held)
        self = cls._knowing(known, **state["parameters"])
        self._table = dict(state["table"])
        if state["channels"] is not None:
            self.feature_names_in_ = np.array(state["channels"], object)
        return self

    @classmethod
    def _knowing(cls, known: Knowledge, **parameters: Any) -> Self:
        self = cls(**parameters)
        self._adopt(known)
        self.n_features_in_ = len(known.model.scaling.centre)
        return self


def _fields(samples: Sequences) -> tuple[Tensor, Tensor, Tensor]:
    return samples.frames, samples.lengths, samples.labels
