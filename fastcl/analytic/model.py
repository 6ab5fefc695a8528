"""The analytic classifier as one value, which can be added, subtracted and multiplied."""

import dataclasses
import hashlib
from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Self

import torch
from torch import Tensor

from fastcl._devices import CPU, cpu_by_default
from fastcl.analytic.features import Columns, Features
from fastcl.analytic.heads import scorer_of
from fastcl.analytic.novelty import Novelty
from fastcl.analytic.predictor import Predictor, converted
from fastcl.analytic.readout import Readout
from fastcl.analytic.solver import Solver
from fastcl.analytic.state import State, part_of, prefixed
from fastcl.analytic.sums import Sums

Label = Hashable
Batch = tuple[Columns, Sequence[Label], Tensor]  # with each sample's label and weight

_ROWS_AT_ONCE = 512  # To add samples costs something for each class, however few they are.
_SLIGHT_RIDGE, _CLEAR_FREEDOM = 1e-4, 0.8


@dataclasses.dataclass
class _Cache:
    """What follows from the sums. Threads may fill it at once, as each sets finished values."""

    solvers: Sequence[Solver | None]
    predictor: Predictor | None = None


@dataclasses.dataclass(frozen=True, eq=False)
class Model:
    """A function of its features and of the samples that it holds, in no order."""

    features: Features
    labels: tuple[Label, ...]  # those that have samples, in the order of the outputs
    sums: tuple[Sums, ...]  # for each head
    _cache: _Cache = dataclasses.field(init=False, repr=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "_cache", _Cache([None for _ in self.sums]))

    @classmethod
    def blank(cls, features: Features) -> Self:
        sums = (Sums.empty(len(head.columns), head.any_size) for head in features.heads)
        return cls(features, (), tuple(sums))

    @property
    def weights(self) -> list[float]:
        """Of each label's samples together."""
        return [moments.weight for moments in self.sums[0].classes]

    def digests(self) -> list[Tensor]:
        """For each label, a mark of its samples, which neither a new name nor decay changes."""
        means = torch.cat([sums.means() for sums in self.sums], 1).numpy()
        digests = (bytearray(hashlib.sha256(mean.tobytes()).digest()[:8]) for mean in means)
        return [torch.frombuffer(digest, dtype=torch.int64) for digest in digests]

    def learned(self, batches: Iterable[Batch]) -> Self:
        model = self
        for features, labels, weights in _gathered(batches):
            model = model._with_samples(features, labels, weights)
        return model

    def __add__(self, other: "Model") -> Self:
        labels = tuple(dict.fromkeys(self.labels + other.labels))
        pairs = zip(self._sums_as(labels), other._sums_as(labels), strict=True)
        return type(self)(self.features, labels, tuple(ours + theirs for ours, theirs in pairs))

    def __sub__(self, other: "Model") -> Self:
        """A class goes with its last sample. Raises if the sums show that `other` never came."""
        if unknown := [label for label in other.labels if label not in self.labels]:
            raise ValueError(f"the model has never learned the label {unknown[0]!r}")
        pairs = zip(self.sums, other._sums_as(self.labels), strict=True)
        rest = type(self)(
            self.features, self.labels, tuple(ours - theirs for ours, theirs in pairs)
        )
        weights = zip(rest.labels, rest.weights, strict=True)
        return rest.without([label for label, weight in weights if not weight])

    def __mul__(self, factor: float) -> Self:
        return type(self)(self.features, self.labels, tuple(sums * factor for sums in self.sums))

    def renamed(self, names: Mapping[Label, Label]) -> Self:
        """Classes that get the same label become one."""
        every = [names.get(label, label) for label in self.labels]
        labels = tuple(dict.fromkeys(every))
        targets = _places(every, labels)
        sums = tuple(sums.relabelled(targets, len(labels)) for sums in self.sums)
        model = type(self)(self.features, labels, sums)
        if len(labels) == len(self.labels):
            object.__setattr__(model, "_cache", self._cache)
        return model

    def without(self, gone: Collection[Label]) -> Self:
        labels = tuple(label for label in self.labels if label not in gone)
        return type(self)(self.features, labels, self._sums_as(labels))

    def pooled(self) -> Self:
        """As small as it can be, for a model that will forget no class."""
        return type(self)(self.features, self.labels, tuple(sums.pooled(0) for sums in self.sums))

    def predictor(self, with_novelty: bool = True) -> Predictor:
        """For inputs in float64 on the CPU. It is solved when it is first wanted."""
        predictor = self._cache.predictor or self._keep(self._readout())
        if not with_novelty:
            return predictor._replace(novelty=None) if predictor.novelty else predictor
        if predictor.novelty is None:
            novelty = converted(self._novelty(predictor.readout), CPU, self.features.precision)
            self._cache.predictor = predictor = predictor._replace(novelty=novelty)
        return predictor

    def answers(
        self, x: Tensor, lengths: Tensor, with_novelty: bool
    ) -> tuple[Tensor, Tensor | None]:
        """The probabilities of its `labels`, and the novelty."""
        predictor = self.predictor(with_novelty)
        with torch.inference_mode():  # It makes small operations quicker.
            logits, novelty = predictor(x, lengths)
            return logits.softmax(1, dtype=torch.float64), novelty

    def seems_to_hold(self, columns: Columns) -> bool:
        """Whether the sums show that most of these samples were learned.

        No learned sample has a leverage above 1. Under a slight penalty an unseen one has far more,
        unless the samples outnumber the columns, and then the two get much the same answers.
        """
        head, sums = max(zip(self.features.heads, self.sums, strict=True), key=lambda p: p[1].width)
        unit, (mean, variance) = float(sums.weights().sum() / sums.sizes().sum()), sums.overall()
        slight = _SLIGHT_RIDGE * unit * (variance + 1e-12).sum() + sums.least_penalty(variance)
        solver = Solver.of(sums.scatter(), slight, mean)
        logits, _ = self.predictor(with_novelty=False).of_columns(columns)
        distances = head.of_batch(columns) - sums.means()[logits.argmax(1)]
        leverages = unit * torch.linalg.vecdot(distances, solver.inverse(distances))
        is_clear = solver.freedom >= _CLEAR_FREEDOM * float(sums.freedom()[0])
        return is_clear and bool(leverages.median() <= 1.01)

    def state(self, *, solved: bool = True) -> dict[str, Tensor]:
        """All but the labels. With the readout, a model that is loaded need not solve again."""
        state = prefixed("features", self.features.state())
        for index, sums in enumerate(self.sums):
            state |= prefixed(f"sums.{index}", sums.state())
        if solved and self.labels:
            state |= prefixed("readout", self.predictor(with_novelty=False).readout.state())
        return state

    @classmethod
    def from_state(cls, state: State, kind: type[Features], labels: Sequence[Label]) -> Self:
        features = kind.from_state(part_of(state, "features"))
        sums = tuple(
            Sums.from_state(part_of(state, f"sums.{index}"), len(head.columns))
            for index, head in enumerate(features.heads)
        )
        if any(len(part.classes) != len(labels) for part in sums):
            raise ValueError("its sums and its labels differ in number")
        model = cls(features, tuple(labels), sums)
        if readout := part_of(state, "readout"):
            model._keep(Readout(**readout))
        return model

    @cpu_by_default()
    def _with_samples(self, columns: Columns, labels: list[Label], weights: Tensor) -> Self:
        every = tuple(dict.fromkeys([*self.labels, *labels]))
        classes = torch.tensor(_places(labels, every))
        counts = classes.bincount(minlength=len(every)).tolist()
        if (classes.diff() < 0).any():
            order = classes.argsort(stable=True)
            columns, weights = Columns(*(part[order] for part in columns)), weights[order]
        totals, solvers = [], []
        parts = zip(self.features.heads, self._sums_as(every), self._cache.solvers, strict=True)
        for head, sums, solver in parts:
            new = sums.of_samples(head.of_batch(columns), counts, weights)
            totals.append(sums + new)
            solvers.append(solver and solver.after(sums, new))
        model = type(self)(self.features, every, tuple(totals))
        model._cache.solvers = solvers
        return model

    def _sums_as(self, labels: tuple[Label, ...]) -> tuple[Sums, ...]:
        """With these classes in this order."""
        targets = _places(self.labels, labels)
        return tuple(sums.relabelled(targets, len(labels)) for sums in self.sums)

    def _readout(self) -> Readout:
        parts = zip(self.features.heads, self.sums, self._cache.solvers, strict=True)
        results = [scorer_of(self.features, head, sums, solver) for head, sums, solver in parts]
        self._cache.solvers = [solver for _, solver in results]
        return Readout.of(self.features, [scorer for scorer, _ in results], self.sums[-1])

    def _novelty(self, readout: Readout) -> Novelty:
        return Novelty.of(self.features, self.sums, readout)

    def _keep(self, readout: Readout) -> Predictor:
        ready = converted(readout, CPU, self.features.precision)._replace(
            plain_centre=readout.plain_centre
        )
        self._cache.predictor = predictor = Predictor(self.features, ready, None)
        return predictor


def _places(labels: Iterable[Label], among: Sequence[Label]) -> list[int]:
    """-1 for one that is not among them."""
    places = {label: place for place, label in enumerate(among)}
    return [places.get(label, -1) for label in labels]


def _gathered(batches: Iterable[Batch]) -> Iterator[tuple[Columns, list[Label], Tensor]]:
    """Small batches as larger ones, on the CPU."""
    columns, labels, weights = list[Columns](), list[Label](), list[Tensor]()
    for batch in batches:
        columns.append(batch[0])
        labels += batch[1]
        weights.append(batch[2].cpu().double())
        if len(labels) >= _ROWS_AT_ONCE:
            yield Columns.joined(columns), labels, torch.cat(weights)
            columns, labels, weights = [], [], []
    if labels:
        yield Columns.joined(columns), labels, torch.cat(weights)
