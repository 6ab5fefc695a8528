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

from fastcl._checks import checked_positive
from fastcl._progress import bar_of_shares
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

Knowledge = pickles.Record  # Released pickles look for it here.

_log = logging.getLogger(__name__)


class Classifier(ClassifierMixin, OnDevice):  # type: ignore[misc]
    """The calls that all five classifiers share. Build one of those, and not this class.

    A classifier is a scikit-learn estimator, so `clone`, pickle, pipelines and searches work. Each
    call that teaches returns the classifier, and changes nothing if it fails. Threads may learn and
    predict at once.

    Every classifier but a GIM is *analytic*: it keeps sums over its samples, and solves for its
    weights. That is what lets it merge and unlearn. A GIM refuses those calls.

    Attributes:
        classes_: The labels that it predicts, sorted.
        class_count_: The samples of each, or their weight. A GIM from `fastcl run` starts at 0.
        n_features_in_, feature_names_in_: The number of channels, and any names that they have.

    Example:
        >>> from fastcl.estimators import FeatureClassifier
        >>> clf = FeatureClassifier(random_state=0).fit([[0, 1], [1, 0]], ["a", "b"])
        >>> other = clf.blank().fit([[1, 1]], ["c"])
        >>> clf.merge(other).forget("a").classes_.tolist()
        ['b', 'c']
    """

    method: str
    verbose: bool

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Starts afresh, and learns these samples.

        A classifier that came from `blank` keeps its features. To add to what it knows, call
        `partial_fit`.

        Args:
            X: N samples. Sequences are `[N, T, D]`, `[N, T]` or a list of `[T, D]`, and vectors are
                `[N, D]`. Texts, photos and sounds are a list, whose items each class describes.
            y: One label for each sample. Labels are all numbers or all text.
            sample_weight: How many times each sample counts, from 0 to 1e12. By default it is once.
        """
        with self._changing():
            learned = vars(self).get("_learned")
            start = learned if learned and learned.is_blank else None
            return self._learn(X, y, sample_weight, None, start)

    def partial_fit(self, X: Any, y: Any, classes: Any = None, sample_weight: Any = None) -> Self:
        """Learns new labels, more samples of old labels, or both, and keeps what it knows.

        Args:
            X, y: The new samples and their labels, as for `fit`. One sample is enough.
            classes: Labels that are yet to come. Each gets its column of `predict_proba` now, with
                a probability of 0 until it is learned.
            sample_weight: How many times each sample counts. By default it is once.
        """
        with self._changing():
            return self._learn(X, y, sample_weight, classes, vars(self).get("_learned"))

    def predict(self, X: Any, *, unknown: Any = ...) -> Array:
        """Gives the likeliest label of each sample, as an array `[N]`.

        Args:
            X: The samples, in any form that `fit` takes.
            unknown: The label to give each sample whose novelty is above `max_novelty`, which must
                then be set. Without it, every sample gets a known label.
        """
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
        """Gives probabilities `[N, C]`, with columns that follow `classes_`.

        Args:
            X: The samples, in any form that `fit` takes.
        """
        return self._answers(X, self._taught(), with_novelty=False)[0]

    def novelty(self, X: Any) -> Array:
        """Says how unlike every known class each sample is, as an array `[N]`.

        For an analytic classifier it runs from 0 to 1, and a usual sample has about 0.5.

        Args:
            X: The samples, in any form that `fit` takes.
        """
        return self._answers(X, self._taught(), with_novelty=True)[1]

    def answers(self, X: Any) -> tuple[Array, Array]:
        """Gives `predict_proba` and `novelty` as a pair, for little more than the cost of one.

        Args:
            X: The samples, in any form that `fit` takes.
        """
        return self._answers(X, self._taught(), with_novelty=True)

    def usual_ranges(self) -> Array | None:
        """Gives the lowest and the highest usual value of each channel, as an array `[D, 2]`.

        It is None for a GIM, for a model of an earlier release, for very many channels, and for
        texts, photos and sounds.
        """
        with working_on_cpu():
            ranges, order = usual_ranges(self._taught()), self._channel_order()
        return ranges if ranges is None or order is None else ranges[np.argsort(order)]

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Gives the share of the samples that get their own label.

        Args:
            X, y: The samples and their labels, as for `fit`.
            sample_weight: How much each sample counts in that share.
        """
        given = self.predict(X).tolist()
        truth = labels_of(y, X, len(given), self._learned.labels)
        hits = [ours == theirs for ours, theirs in zip(given, truth, strict=True)]
        with working_on_cpu():
            return float(np.average(hits, weights=weights_of(sample_weight, X, len(hits)).numpy()))

    def set_max_novelty(self, X: Any, false_refusals: float = 0.05) -> Self:
        """Sets `max_novelty`, the limit above which a sample is of no known class.

        The limit is saved with the classifier. Streams and `fastcl predict` apply it, and so does
        `predict` when it is given `unknown`.

        Args:
            X: Samples of known classes that the classifier has not learned. Learned ones are
                refused wherever the sums show them.
            false_refusals: The share of samples like these that is to lie above the limit, on
                average.
        """
        with self._changing():
            learned = self._taught()
            self.max_novelty = novelty_limit(learned, self._read(X, learned), false_refusals)
        return self

    def blank(self) -> Self:
        """Gives an untaught classifier with the same features, so that the two can merge later."""
        learned = self._analytic("blank")
        other = copy.copy(self)
        return other._adopt(learned.blank())

    def merge(self, other: "Classifier") -> Self:
        """Adds all that another classifier has learned, as if this one had seen its samples.

        Args:
            other: A classifier with the same seed and shape, as `has_features_of` tells. It is left
                as it is.
        """
        with self._changing():
            return self._change_to(self._analytic("merge") + self._alike(other))

    def subtract(self, other: "Classifier", *, as_merged: bool = False) -> Self:
        """Takes away all that another classifier has learned. This undoes `merge`.

        Args:
            other: A classifier whose samples this one holds. It is refused if the sums show
                otherwise.
            as_merged: Whether to look its merge up in the record, and so to follow any renaming or
                decay since then. The record must show that merge.
        """
        with self._changing():
            ours, theirs = self._analytic("subtract"), self._alike(other)
            return self._change_to(ours.without_merged(theirs) if as_merged else ours - theirs)

    def unlearn(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Takes back samples, and leaves the classifier that would never have seen them.

        Samples that were never learned are refused wherever the sums show it.

        Args:
            X, y: The samples, and the labels with which they were learned.
            sample_weight: The weights that they have now, after any `decay`. By default they are 1.
        """
        with self._changing():
            learned = self._analytic("unlearn")
            samples, labels, weights = self._labelled(X, y, sample_weight, learned)
            taken = self._with_samples(learned.blank().model, samples, labels, weights)
            return self._change_to(learned.with_model(learned.model - taken, learned.provenance))

    def forget(self, labels: Any) -> Self:
        """Removes these classes, with no need for their samples.

        A GIM only stops predicting them until they are learned again, since its experts stay.

        Args:
            labels: One label, or several. At least one class must remain.
        """
        with self._changing():
            learned, gone = self._fitted(), self._known(labels, "forget")
            if not {*learned.model.labels} - {*gone}:
                raise ValueError("a model cannot forget all of its labels")
            return self._change_to(learned.without(gone)) if gone else self

    def rename(self, names: Mapping[Any, Any]) -> Self:
        """Gives classes new labels. Classes that get the same label become one.

        Args:
            names: A mapping from old labels to new ones.
        """
        with self._changing():
            learned, old = self._fitted(), self._known(names, "rename")
            is_whole = len(old) == len(learned.labels)  # Then the labels may change their kind.
            new = labels_like([*names.values()], [] if is_whole else learned.labels)
            return self._change_to(learned.renamed(dict(zip(old, new, strict=True))))

    def decay(self, factor: float) -> Self:
        """Lowers the weight of every sample so far, so that later samples count for more.

        A class that gets no new samples becomes less likely by the same factor.

        Args:
            factor: What each weight is multiplied by. It is above 0, and at most 1.
        """
        if checked_positive("factor", factor) > 1:
            raise ValueError(f"factor must be at most 1, got {factor}")
        with self._changing():
            return self._change_to(self._analytic("decay") * float(factor))

    def has_features_of(self, other: "Classifier") -> bool:
        """Says whether two classifiers have the same features, and so can merge.

        Args:
            other: Another analytic classifier that has learned, or that came from `blank`.
        """
        ours, theirs = (each._analytic("merging").model.features for each in (self, other))
        return bool(ours == theirs) and {*self._channels()} == {*other._channels()}

    @property
    def provenance_(self) -> Provenance:
        """The `Provenance`, which is the record of the files and the models that it has learned."""
        return self._fitted().provenance

    @provenance_.setter
    def provenance_(self, provenance: Provenance) -> None:
        with self._changing():
            self._adopt(dataclasses.replace(self._fitted(), provenance=provenance))

    def summary(self) -> str:
        """Describes its method, channels, record and classes, as `fastcl inspect` prints them."""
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
            "Max novelty": None if self.max_novelty is None else f"{self.max_novelty:.5g}",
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
        with bar_of_shares("Learning") as bar:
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
