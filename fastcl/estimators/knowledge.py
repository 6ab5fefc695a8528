"""All that a classifier has learned, as a value that can be added, subtracted and relabelled."""

import dataclasses
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from fastcl.data import Sequences
from fastcl.estimators import _first_samples, _strangeness
from fastcl.estimators._inputs import Array
from fastcl.estimators._tally import Tally
from fastcl.estimators.models import AnalyticModel, Model, OnProgress
from fastcl.nn import RidgeHead

_TALLIES = "lengths", "roughness", "files", "held"


@dataclasses.dataclass(frozen=True, eq=False)
class Knowledge:
    """Labels are in the order in which they came, which is that of the model's outputs."""

    model: Model
    labels: Array
    counts: Array
    shown: Array  # False for those that are only hidden: by a GIM, or in format 1 or 2
    seed: int
    longest: int | None
    lengths: Tally | None = None  # Formats 1 and 2, and a run, recorded neither of these two.
    roughness: Tally | None = None
    files: Tally = dataclasses.field(default_factory=Tally)  # of `fastcl learn`
    held: Tally | None = None  # every sample so far, while they are too few to set the scaling
    is_fixed: bool = True  # Otherwise, far louder samples may yet replace the scaling.

    @classmethod
    def untaught(cls, model: Model, labels: Array, seed: int) -> Self:
        count = len(labels)
        model = model.relabelled([], count)
        return cls(model, labels, np.zeros(count), np.ones(count, bool), seed, 0, Tally(), Tally())

    @cached_property
    def columns(self) -> Array:
        """The outputs of the labels that are shown, in their sorted order."""
        order = np.argsort(self.labels, kind="stable")
        return order[self.shown[order]]

    @cached_property
    def shortest(self) -> int:
        return min((steps for _, steps in self.lengths or ()), default=1)

    @cached_property
    def usual_roughness(self) -> tuple[Array, Array] | None:
        moments = self.roughness
        return _strangeness.usual_roughness(moments, self.columns) if moments else None

    @cached_property
    def answering(self) -> Array:
        """The labels that it can predict. One that was only declared is not among them."""
        return self.shown & self.model.taught(len(self.labels))

    def answer(self, samples: Sequences, with_novelty: bool) -> tuple[Array, Array]:
        """The probabilities, in the order of `columns`, and the novelty."""
        scaled = self.model.scaled(samples)
        chances, novelty = self.model.answer(scaled, self.answering)
        doubt = _strangeness.too_short(samples.lengths.numpy(), self.shortest)
        chances = chances[:, self.columns]
        if doubt.max() > 1:
            chances = chances ** (1 / doubt[:, None])
            chances, novelty = chances / chances.sum(1, keepdims=True), novelty + doubt - 1
        if with_novelty and (usual := self.usual_roughness):
            novelty = novelty + _strangeness.too_rough(scaled, np.nan_to_num(chances), *usual)
        return chances, novelty

    def places(self, labels: Array) -> Array:
        places = {label: place for place, label in enumerate(self.labels.tolist())}
        return np.array([places[label] for label in labels.tolist()], np.int64)

    def with_labels(self, labels: Array) -> Self:
        """With these shown. An analytic model takes a hidden one as new."""
        known, labels = self, np.unique(labels)
        if isinstance(self.model, AnalyticModel):
            known = self.without(~self.shown & np.isin(self.labels, labels))
        if len(new := labels[~np.isin(labels, known.labels)]):
            every = np.concatenate([known.labels, new]) if len(known.labels) else new
            known = known.relabelled(np.arange(len(known.labels)), every)
        return dataclasses.replace(known, shown=known.shown | np.isin(known.labels, labels))

    def learned(self, samples: Sequences, weights: Tensor, on_progress: OnProgress) -> Self:
        lengths = Tally.of(samples.labels.tolist(), samples.lengths.tolist(), weights.tolist())
        scaled = self.model.scaled(samples)
        roughness = _strangeness.moments_of(scaled, weights.numpy())
        return dataclasses.replace(
            self,
            model=self.model.learned(scaled, weights, self.seed, on_progress),
            counts=self.counts + np.bincount(samples.labels, weights, len(self.labels)),
            longest=self._longest_with(int(samples.lengths.max())),
            lengths=None if self.lengths is None else self.lengths.plus(lengths),
            roughness=None if self.roughness is None else self.roughness.plus(roughness),
        )

    def blank(self) -> Self:
        return self.untaught(self._with_heads(RidgeHead.blank), self.labels[:0], self.seed)

    def plus(self, other: "Knowledge") -> Self:
        other = other.without(~other.shown)
        known = self.with_labels(other.labels)
        other = other.relabelled(known.places(other.labels), known.labels)
        ours = {digest for _, (digest, _) in known.files}
        if shared := [name for _, (digest, name) in other.files if digest in ours]:
            raise ValueError(f"both models have learned {shared[0]}, which would then count twice")
        return dataclasses.replace(
            known,
            model=known._combined(other, RidgeHead.merge),
            counts=known.counts + other.counts,
            longest=None if other.longest is None else known._longest_with(other.longest),
            is_fixed=True,
            **known._tallies(Tally.plus, other),
        )

    def minus(self, other: "Knowledge") -> Self:
        """A class goes with its last sample."""
        other = other.without(~other.shown | (other.counts == 0))
        if len(unknown := other.labels[~np.isin(other.labels, self.labels)]):
            raise ValueError(f"the model has never learned the label {unknown.tolist()[0]!r}")
        other = other.relabelled(self.places(other.labels), self.labels)
        model = self._combined(other, RidgeHead.subtract)
        is_left = model.heads[0].counts.numpy() > 0
        return dataclasses.replace(
            self,
            model=model,
            counts=self.counts - other.counts,
            **self._tallies(Tally.minus, other),
        ).without((other.counts > 0) & ~is_left)

    def times(self, factor: float) -> Self:
        model = self._with_heads(RidgeHead.copy)
        for head in model.heads:
            head.decay(factor)
        tallies = self._tallies(lambda tally: tally.times(factor))
        return dataclasses.replace(self, model=model, counts=factor * self.counts, **tallies)

    def without(self, gone: Array) -> Self:
        targets = np.where(gone, -1, np.cumsum(~gone) - 1)
        return self.relabelled(targets, self.labels[~gone]) if gone.any() else self

    def relabelled(self, targets: Array, labels: Array) -> Self:
        """Label k becomes `labels[targets[k]]`, or goes if that is -1."""
        kept, count = targets >= 0, len(labels)
        return dataclasses.replace(
            self,
            model=self.model.relabelled(targets.tolist(), count),
            labels=labels,
            counts=np.bincount(targets[kept], self.counts[kept], count).astype(float),
            shown=np.isin(np.arange(count), targets[self.shown]),
            **self._tallies(lambda tally: tally.relabelled(targets.tolist())),
        )

    def state(self) -> dict[str, Any]:
        held = None
        if self.held is not None:
            samples, weights = _first_samples.as_samples(self.held, len(self.model.scaling.centre))
            held = samples.frames, samples.lengths, samples.labels, weights
        return {
            "model": self.model.state(),
            **{name: getattr(self, name).tolist() for name in ("labels", "counts", "shown")},
            "seed": self.seed,
            "is_fixed": self.is_fixed,
            "longest": self.longest,
            **self._tallies(Tally.columns) | {"held": held},
        }

    @classmethod
    def from_state(cls, model: Model, state: Mapping[str, Any]) -> Self:
        labels, counts = np.array(state["labels"]), np.array(state["counts"], float)
        shown = np.array(state["shown"], bool)
        tallies: dict[str, Any] = {
            name: Tally.of(*state[name]) for name in _TALLIES[:-1] if state.get(name)
        }
        if held := state["held"]:
            weights = held[3] if len(held) > 3 else torch.ones(len(held[2]))  # as before format 3
            every = _first_samples.as_tally(Sequences(*held[:3]), weights)
            tallies["held"] = every.relabelled(np.where(shown, np.arange(len(shown)), -1).tolist())
        known = cls(model, labels, counts, shown, state["seed"], state["longest"])
        return dataclasses.replace(known, is_fixed=state.get("is_fixed", True), **tallies)

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "lengths" not in state:  # a pickle of format 2
            held = state["held"] and dataclasses.astuple(state["held"])
            state = vars(self.from_state(state["model"], state | {"held": held}))
        vars(self).update(state)

    def _longest_with(self, steps: int) -> int | None:
        return None if self.longest is None else max(self.longest, steps)

    def _tallies(self, change: Callable[..., Any], *others: "Knowledge") -> dict[str, Any]:
        """One that is not kept on either side is not kept in the result."""
        every = {name: [getattr(known, name) for known in (self, *others)] for name in _TALLIES}
        return {name: None if None in each else change(*each) for name, each in every.items()}

    def _with_heads(self, make: Callable[[RidgeHead], RidgeHead]) -> AnalyticModel:
        assert isinstance(self.model, AnalyticModel)
        return self.model.with_heads(make)

    def _combined(
        self, other: "Knowledge", combine: Callable[[RidgeHead, RidgeHead], None]
    ) -> AnalyticModel:
        model = self._with_heads(RidgeHead.copy)
        for ours, theirs in zip(model.heads, other._with_heads(RidgeHead.copy).heads, strict=True):
            combine(ours, theirs)
        return model
