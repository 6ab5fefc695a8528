"""All that a classifier has learned, as one value. A change replaces it in one move."""

import dataclasses
import math
from collections.abc import Callable, Collection, Iterator, Mapping
from functools import cached_property
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from fastcl._stored.answers import StoredAnswers
from fastcl._stored.features import FittedSequences, FittedVectors
from fastcl.analytic.compact.features import CompactSequences, CompactVectors
from fastcl.analytic.compact.model import CompactModel
from fastcl.analytic.features import (
    EmbeddingFeatures,
    Features,
    SequenceFeatures,
    SoundFeatures,
    VectorFeatures,
)
from fastcl.analytic.model import Batch, Model
from fastcl.data._labels import label_order
from fastcl.estimators.gim.model import GimModel
from fastcl.estimators.inputs import Array, Samples
from fastcl.estimators.labels import as_array
from fastcl.estimators.provenance import MODEL, Provenance, Source

_KINDS = (
    SequenceFeatures,
    VectorFeatures,
    EmbeddingFeatures,
    SoundFeatures,
    FittedSequences,
    FittedVectors,
)
_COMPACT_KINDS = CompactSequences, CompactVectors
_BATCH = 128  # Its columns stay in the cache.


@dataclasses.dataclass(frozen=True, eq=False)
class Learned:
    model: Any  # a `Model` or a `GimModel`
    provenance: Provenance = dataclasses.field(default_factory=Provenance)
    declared: tuple[Any, ...] = ()  # labels that have a column, though perhaps no sample
    is_blank: bool = False  # whether `fit` keeps its features
    stored: StoredAnswers | None = None  # an earlier release's, until the model changes

    @cached_property
    def classes(self) -> Array:
        return as_array(sorted({*self.model.labels, *self.declared}))

    @cached_property
    def columns(self) -> list[int]:
        """Where each of the model's labels lies among the `classes`."""
        places = {label: place for place, label in enumerate(self.classes.tolist())}
        return [places[label] for label in self.model.labels]

    @property
    def counts(self) -> Array:
        counts = np.zeros(len(self.classes))
        counts[self.columns] = self.model.weights
        return counts

    @property
    def hidden(self) -> dict[Any, float]:
        """The weight of each class that the model holds and does not predict."""
        if isinstance(self.model, GimModel):
            return {self.model.outputs[k]: self.model.counts[k] for k in self.model.hidden}
        return self.stored.hidden if self.stored else {}

    @property
    def labels(self) -> list[Any]:
        """Every one that it has heard of."""
        return [*self.classes.tolist(), *self.hidden]

    @property
    def has_scaled_novelty(self) -> bool:
        """Whether it is on the scale of `analytic.novelty`, which a GIM's may not be."""
        return isinstance(self.model, Model) and not self.stored

    def answers(self, samples: Samples, with_novelty: bool) -> tuple[Array, Array]:
        """The probabilities of the `classes`, and the novelty if that is wanted."""
        probabilities = np.zeros((len(samples), len(self.classes)))
        novelty = np.zeros(len(samples))
        for rows, x, lengths in batches_of(samples):
            if self.stored:
                chances, strangeness = self.stored(self.model, x, lengths)
            else:
                chances, strangeness = self.model.answers(x, lengths, with_novelty)
            probabilities[rows, self.columns] = chances.numpy()
            if with_novelty:
                novelty[rows] = strangeness.numpy()
        return probabilities, novelty

    def summary(self) -> str:
        """Its record, and each class with its weight."""
        lines = [*self.provenance.summary().splitlines(), f"Classes: {len(self.classes):,}"]
        weights = self.hidden | dict(zip(self.classes.tolist(), self.counts, strict=True))
        width = max((len(str(label)) for label in weights), default=0)
        for label in sorted(weights, key=lambda label: label_order(str(label))):
            hint = ", only hidden" if label in self.hidden else ""
            lines.append(f"  {label!s:<{width}}  {round(weights[label], 3):,.10g}{hint}")
        return "\n".join(lines)

    def with_model(self, model: Model | GimModel, provenance: Provenance) -> Self:
        """The record loses whatever belongs to a class that has gone."""
        gone = {*self.model.labels} - {*model.labels}
        declared = tuple(label for label in self.declared if label not in gone)
        return type(self)(model, provenance.only({*model.labels}), declared)

    def blank(self) -> Self:
        table = Provenance(self.provenance.table)
        return type(self)(self.model.blank(self.model.features), table, is_blank=True)

    def __add__(self, other: "Learned") -> Self:
        declared = tuple({*self.declared, *other.declared})
        if not other.model.labels:
            return dataclasses.replace(self, declared=declared)
        ours, theirs = self.provenance, other.provenance.with_sources(other._as_sources())
        if not self.model.labels:
            ours = dataclasses.replace(ours, shortest=theirs.shortest, longest=theirs.longest)
        return type(self)(self.model + other.model, ours + theirs, declared)

    def __sub__(self, other: "Learned") -> Self:
        gone = [*other.provenance.sources, *other._as_sources()]
        return self.with_model(self.model - other.model, self.provenance.without_sources(gone))

    def __mul__(self, factor: float) -> Self:
        return self.with_model(self.model * factor, self.provenance * factor)

    def without_merged(self, other: "Learned") -> Self:
        """Takes `other` away as the record has it: renamed, weighed down, or partly forgotten."""
        held = {source.identity: source for source in self.provenance.sources}
        names, factors, gone = {}, [], []
        for whole in other._as_sources():
            parts = [source for source in other.provenance.sources if source.label == whole.label]
            found = [source for source in (whole, *parts) if source.identity in held]
            if any(source.identity not in held for source in parts) and found:
                raise ValueError(f"the model holds only a part of its class {whole.label!r}")
            if found:
                names[whole.label] = held[found[0].identity].label
                factors += [held[source.identity].weight / source.weight for source in found]
                gone += found
        if not factors:
            raise ValueError("the model has never learned it, since its record shows no such merge")
        if not math.isclose(min(factors), max(factors)):
            raise ValueError("the model holds its parts at other weights than it has")
        taken = other.model.without({*other.model.labels} - {*names}).renamed(names) * factors[0]
        rest = self.model - taken
        if not rest.labels:
            raise ValueError("it holds all that the model does, so nothing would be left")
        return self.with_model(rest, self.provenance.without_sources(gone))

    def without(self, gone: Collection[Any]) -> Self:
        declared = tuple(label for label in self.declared if label not in gone)
        rest = self.with_model(self.model.without(gone), self.provenance)
        return dataclasses.replace(rest, declared=declared)

    def renamed(self, names: Mapping[Any, Any]) -> Self:
        model = self.model.renamed(names)
        declared = tuple({names.get(label, label) for label in self.declared})
        stored = self.stored if len(model.labels) == len(self.model.labels) else None
        if stored:
            hidden = {names.get(label, label): weight for label, weight in stored.hidden.items()}
            stored = dataclasses.replace(stored, hidden=hidden)
        return type(self)(model, self.provenance.renamed(names), declared, self.is_blank, stored)

    def state(self) -> dict[str, Any]:
        model = self.model
        if isinstance(model, GimModel):
            state = {"kind": "gim", **model.state()}
        else:
            tensors = model.state(solved=self.stored is None)
            state = {"kind": model.features.kind, "labels": [*model.labels], "state": tensors}
        return {
            "model": state,
            "provenance": self.provenance.state(),
            "declared": sorted(self.declared),
            "is_blank": self.is_blank,
            "stored": self.stored and self.stored.state(),
        }

    @classmethod
    def from_state(cls, state: Mapping[str, Any]) -> Self:
        saved = state["model"]
        model: Model | GimModel
        if saved["kind"] == "gim":
            model = GimModel.from_state(saved)
        else:
            kind = {kind.kind: kind for kind in (*_KINDS, *_COMPACT_KINDS)}[saved["kind"]]
            model_class = CompactModel if kind in _COMPACT_KINDS else Model
            model = model_class.from_state(saved["state"], kind, saved["labels"])
        provenance = Provenance.from_state(state["provenance"])
        stored = state["stored"] and StoredAnswers.from_state(state["stored"])
        return cls(model, provenance, tuple(state["declared"]), state["is_blank"], stored)

    def _as_sources(self) -> list[Source]:
        """How a model that this is merged into records its classes."""
        classes = zip(self.model.labels, self.model.weights, self.model.digests(), strict=True)
        return [Source("", label, weight, MODEL, digest) for label, weight, digest in classes]


def batches_of(samples: Samples) -> Iterator[tuple[slice, Tensor, Tensor]]:
    """Each one's rows, its padded sequences in float64, and their lengths."""
    start = 0
    for x, lengths, _ in samples.bounded_batches(_BATCH, torch.float64):
        yield slice(start, start + x.shape[0]), x, lengths
        start += x.shape[0]


def featured(
    features: Features,
    samples: Samples,
    labels: list[Any],
    weights: Tensor,
    on_progress: Callable[[float], None],
) -> Iterator[Batch]:
    """A batch costs something for each class in it, so the classes come one after another."""
    order = sorted(range(len(labels)), key=labels.__getitem__)
    if order != [*range(len(order))]:
        samples, labels, weights = samples.take(torch.tensor(order)), sorted(labels), weights[order]
    for rows, x, lengths in batches_of(samples):
        yield features(x, lengths), labels[rows], weights[rows]
        on_progress(rows.stop / len(samples))
