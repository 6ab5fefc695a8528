"""The calls that all classifiers share."""

import contextlib
import copy
import dataclasses
import logging
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Self

import numpy as np
from sklearn.base import ClassifierMixin
from sklearn.utils import check_random_state
from torch import Tensor
from tqdm import tqdm

from fastcl._checks import checked_positive
from fastcl._stored import pickles
from fastcl.analytic.compact.model import CompactModel
from fastcl.analytic.model import Model
from fastcl.data import Sequences
from fastcl.data.rates import are_one_rate
from fastcl.estimators._host import working_on_cpu
from fastcl.estimators._limit import novelty_limit
from fastcl.estimators._ranges import usual_ranges
from fastcl.estimators.gim.model import GimModel
from fastcl.estimators.inputs import Array, Samples
from fastcl.estimators.labels import as_array, labels_like, labels_of, weights_of
from fastcl.estimators.learned import Learned, featured
from fastcl.estimators.on_device import OnDevice
from fastcl.estimators.provenance import Provenance

PROGRESS_LAYOUT = "Learning {percentage:3.0f}%|{bar}| {elapsed}<{remaining}"
Knowledge = pickles.Record  # Released pickles look for it here.

_log = logging.getLogger(__name__)


class Classifier(ClassifierMixin, OnDevice):  # type: ignore[misc]
    """Each call that teaches returns the classifier, and changes nothing if it fails."""

    method: str
    verbose: bool

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Starts afresh, and learns these samples. One from `blank` keeps its features."""
        with self._changing():
            learned = vars(self).get("_learned")
            start = learned if learned and learned.is_blank else None
            return self._learn(X, y, sample_weight, None, start)

    def partial_fit(self, X: Any, y: Any, classes: Any = None, sample_weight: Any = None) -> Self:
        """Learns new labels, more of old labels, or both.

        Any `classes` get their columns now, with a probability of 0 until they come.
        """
        with self._changing():
            return self._learn(X, y, sample_weight, classes, vars(self).get("_learned"))

    def predict(self, X: Any, *, unknown: Any = ...) -> Array:
        """The likeliest label of each sample, or `unknown` for one above `max_novelty`."""
        learned, refuses = self._taught(), unknown is not ...
        limit = self._checked_max_novelty() if refuses else None
        if refuses and limit is None:
            raise ValueError("unknown needs a limit on novelty; call set_max_novelty first")
        probabilities, novelty = self._answers(X, learned, with_novelty=refuses)
        if np.isnan(probabilities).any():
            row = np.isnan(probabilities).any(1).argmax()
            raise ValueError(f"sample {row} has no label, since the model diverges on it")
        places = probabilities.argmax(1)
        if limit is None:
            return learned.classes[places]
        return as_array([*learned.classes.tolist(), unknown])[np.where(novelty > limit, -1, places)]

    def predict_proba(self, X: Any) -> Array:
        """[N, C], with columns that follow `classes_`."""
        return self._answers(X, self._taught(), with_novelty=False)[0]

    def novelty(self, X: Any) -> Array:
        """[N], and high for a sample of none of the known classes."""
        return self._answers(X, self._taught(), with_novelty=True)[1]

    def answers(self, X: Any) -> tuple[Array, Array]:
        """`predict_proba` and `novelty`, for little more than the cost of one."""
        return self._answers(X, self._taught(), with_novelty=True)

    def usual_ranges(self) -> Array | None:
        """[D, 2]: the lowest and the highest usual value of each channel, over all classes.

        It is None for a GIM, for a model of an earlier release, for very many channels, and for
        texts, photos and sounds.
        """
        with working_on_cpu():
            ranges, order = usual_ranges(self._taught()), self._channel_order()
        return ranges if ranges is None or order is None else ranges[np.argsort(order)]

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """The share of the samples that get their own label."""
        given = self.predict(X).tolist()
        truth = labels_of(y, X, len(given), self._learned.labels)
        hits = [ours == theirs for ours, theirs in zip(given, truth, strict=True)]
        with working_on_cpu():
            return float(np.average(hits, weights=weights_of(sample_weight, X, len(hits)).numpy()))

    def set_max_novelty(self, X: Any, false_refusals: float = 0.05) -> Self:
        """Sets `max_novelty` so that this share of samples like `X` lies above it, on average.

        `X` has samples of known classes that the model has not learned.
        """
        with self._changing():
            learned = self._taught()
            self.max_novelty = novelty_limit(learned, self._read(X, learned), false_refusals)
        return self

    def blank(self) -> Self:
        """An untaught classifier with the same features, which its `fit` keeps."""
        learned = self._analytic("blank")
        other = copy.copy(self)
        return other._adopt(learned.blank())

    def merge(self, other: "Classifier") -> Self:
        """Adds all that `other` has learned. It must have the same seed and shape."""
        with self._changing():
            return self._change_to(self._analytic("merge") + self._alike(other))

    def subtract(self, other: "Classifier", *, as_merged: bool = False) -> Self:
        """Takes away all that `other` has learned, or raises if the sums show it never came.

        With `as_merged`, the record must show its merge, and any renaming or decay since then is
        followed.
        """
        with self._changing():
            ours, theirs = self._analytic("subtract"), self._alike(other)
            return self._change_to(ours.without_merged(theirs) if as_merged else ours - theirs)

    def unlearn(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Takes back these samples, which must have been learned with these labels and weights."""
        with self._changing():
            learned = self._analytic("unlearn")
            samples, labels, weights = self._labelled(X, y, sample_weight, learned)
            taken = self._with_samples(learned.blank().model, samples, labels, weights)
            return self._change_to(learned.with_model(learned.model - taken, learned.provenance))

    def forget(self, labels: Any) -> Self:
        """Removes these classes, with no need for their samples.

        A GIM only stops predicting them until they are learned again, since its experts stay.
        """
        with self._changing():
            learned, gone = self._fitted(), self._known(labels, "forget")
            if not {*learned.model.labels} - {*gone}:
                raise ValueError("a model cannot forget all of its labels")
            return self._change_to(learned.without(gone)) if gone else self

    def rename(self, names: Mapping[Any, Any]) -> Self:
        """Gives each old label its new one. Classes that get the same label become one."""
        with self._changing():
            learned, old = self._fitted(), self._known(names, "rename")
            is_whole = len(old) == len(learned.labels)  # Then the labels may change their kind.
            new = labels_like([*names.values()], [] if is_whole else learned.labels)
            return self._change_to(learned.renamed(dict(zip(old, new, strict=True))))

    def decay(self, factor: float) -> Self:
        """Multiplies the weight of every sample so far by `factor`, which is at most 1."""
        if checked_positive("factor", factor) > 1:
            raise ValueError(f"factor must be at most 1, got {factor}")
        with self._changing():
            return self._change_to(self._analytic("decay") * float(factor))

    def has_features_of(self, other: "Classifier") -> bool:
        """Whether the two can merge."""
        ours, theirs = (each._analytic("merging").model.features for each in (self, other))
        return bool(ours == theirs) and {*self._channels()} == {*other._channels()}

    @property
    def provenance_(self) -> Provenance:
        """The record of what it has learned."""
        return self._fitted().provenance

    @provenance_.setter
    def provenance_(self, provenance: Provenance) -> None:
        with self._changing():
            self._adopt(dataclasses.replace(self._fitted(), provenance=provenance))

    def summary(self) -> str:
        """Its method, channels, record and classes, as `fastcl inspect` prints them."""
        learned = self._fitted()
        facts = [f"{name}: {fact}" for name, fact in self._facts().items() if fact is not None]
        return "\n".join([*facts, learned.summary()])

    def _read(self, X: Any, learned: Learned | None) -> Samples:
        """With nothing `learned`, it also sets `n_features_in_` and any `feature_names_in_`."""
        raise NotImplementedError

    def _untaught(self, samples: Samples, seed: int) -> Model | GimModel:
        raise NotImplementedError

    def _facts(self) -> dict[str, Any]:
        channels, model = self._channels() or [self.n_features_in_], self._learned.model
        return {
            "Method": self.method,
            "Channels": ", ".join(map(str, channels)),
            "Compact": f"{model.features.width} columns"
            if isinstance(model, CompactModel)
            else None,
            "Max novelty": self.max_novelty,
        }

    @contextlib.contextmanager
    def _changing(self) -> Iterator[None]:
        """One change at a time. Predictions do not wait, since `Learned` is only replaced."""
        lock = self.__dict__.setdefault("_lock", threading.RLock())
        with lock, working_on_cpu():
            before = dict(vars(self))
            try:
                yield
            except BaseException:
                self.__dict__ = before
                raise

    def _answers(self, X: Any, learned: Learned, with_novelty: bool) -> tuple[Array, Array]:
        with working_on_cpu():
            return learned.answers(self._read(X, learned), with_novelty)

    def _analytic(self, call: str) -> Learned:
        learned = self._fitted()
        if not isinstance(learned.model, Model):
            raise ValueError(f"{call} needs an analytic model, since a GIM cannot do it exactly")
        return learned

    def _alike(self, other: Any) -> Learned:
        """What `other` has learned, with labels of our kind."""
        if not isinstance(other, Classifier):
            raise TypeError(f"other must be a classifier of fastcl, got {type(other).__name__}")
        if other._stored_as != self._stored_as:
            raise ValueError(f"a {self._stored_as} and a {other._stored_as} have unlike features")
        tables = [each.provenance_.table for each in (self, other)]
        if len(windows := {table["window"] for table in tables if "window" in table}) > 1:
            raise ValueError(f"the models have unlike windows, of {sorted(windows)}")
        if not self.has_features_of(other):
            raise ValueError(
                "the models have unlike features; give both the same random_state, features, "
                "channels and length, or start one from the other's blank()"
            )
        if not are_one_rate(*(periods := [table.get("period") for table in tables])):
            raise ValueError(f"the models have unlike sampling rates, with periods of {periods}")
        theirs = other._learned
        labels = labels_like(theirs.labels, self._learned.labels)
        return theirs.renamed(dict(zip(theirs.labels, labels, strict=True)))

    def _known(self, labels: Any, call: str) -> list[Any]:
        known = self._learned.labels
        wanted = labels_like([labels] if np.isscalar(labels) else [*labels], known)
        if unknown := [label for label in wanted if label not in known]:
            raise ValueError(f"the model has no label {unknown[0]!r} to {call}")
        return wanted

    def _labelled(
        self, X: Any, y: Any, sample_weight: Any, learned: Learned | None
    ) -> tuple[Samples, list[Any], Tensor]:
        """Without the samples of no weight."""
        samples = self._read(X, learned)
        labels = labels_of(y, X, len(samples), learned.labels if learned else [])
        weights = weights_of(sample_weight, X, len(samples))
        if weights.all():
            return samples, labels, weights
        rows = weights.nonzero()[:, 0]
        return samples.take(rows), [labels[row] for row in rows.tolist()], weights[rows]

    def _learn(
        self, X: Any, y: Any, sample_weight: Any, classes: Any, learned: Learned | None
    ) -> Self:
        self._checked_max_novelty()
        samples, labels, weights = self._labelled(X, y, sample_weight, learned)
        declared = [] if classes is None else labels_like(classes, labels)
        if learned is None:
            seed = int(check_random_state(self.random_state).randint(2**31))
            learned = Learned(self._untaught(samples, seed))

        shortest, longest = map(int, samples.lengths.aminmax())
        provenance = learned.provenance.with_lengths(shortest, longest)
        if not learned.model.labels:
            provenance = dataclasses.replace(provenance, shortest=shortest, longest=longest)
        model = self._with_samples(learned.model, samples, labels, weights)
        return self._change_to(Learned(model, provenance, tuple({*learned.declared, *declared})))

    def _with_samples(
        self, model: Any, samples: Samples, labels: list[Any], weights: Tensor
    ) -> Any:
        with self._progress() as show:
            if isinstance(model, GimModel):
                assert isinstance(samples, Sequences)
                return model.learned(samples, labels, show)
            return model.learned(featured(model.features, samples, labels, weights, show))

    @contextlib.contextmanager
    def _progress(self) -> Iterator[Callable[[float], None]]:
        """A function that is told the share of the work that is done."""
        if not self.verbose:
            yield lambda share: None
            return
        with tqdm(total=1.0, bar_format=PROGRESS_LAYOUT) as bar:
            yield lambda share: bar.update(min(share, 1) - bar.n)

    def _change_to(self, learned: Learned) -> Self:
        before = vars(self).get("_learned")
        had_old_scale = before and before.stored and before.stored.ridge
        if had_old_scale and not learned.stored and self.max_novelty is not None:
            _log.warning(
                "The model's limit on novelty was on an earlier release's scale, and is removed. "
                "Set it anew, with set_max_novelty or --false-refusals."
            )
            self.max_novelty = None
        return self._adopt(learned)
