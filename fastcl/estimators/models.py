"""What the classifiers have learned. Samples come as `Sequences`, and labels count from 0.

A vector is a sequence of one step. `learned` returns a new model, so a failure changes nothing.
"""

import copy
import dataclasses
import math
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property
from typing import Any, ClassVar, Self

import numpy as np
import torch
from torch import Tensor

from fastcl._ranks import Ranks
from fastcl.data import Scaling, Sequences
from fastcl.estimators import _answers
from fastcl.estimators._inputs import Array
from fastcl.estimators.gim_training import learn_task
from fastcl.estimators.recipe import TrainingRecipe
from fastcl.nn import GIM, AnalyticGate, RidgeHead, _contests, _convolutions
from fastcl.nn._features import Features, calibrated, features_of
from fastcl.nn.analytic import _joined
from fastcl.nn.gim import without_idle_arguments

OnProgress = Callable[[float], None]  # Receives the share of the work that is done.

_BATCH = 512
LARGEST_INPUT = 1e12  # in spreads, so that a glitch overflows nothing
# All were chosen on validation data.
_FREQUENCY, _VECTOR_RIDGE = 0.8, 0.02
_CONTEST_HEADS, _CONTEST_RIDGE, _CONTEST_SHARE, _ENOUGH_STEPS = 4, 0.02, 0.6, 64


@dataclasses.dataclass(frozen=True, eq=False)
class Model:
    scaling: Scaling

    def learned(
        self, scaled: Sequences, weights: Tensor, seed: int, on_progress: OnProgress
    ) -> Self:
        raise NotImplementedError

    def relabelled(self, targets: list[int], count: int) -> Self:
        """As `RidgeHead.relabel`."""
        raise NotImplementedError

    def answer(self, scaled: Sequences, shown: Array) -> tuple[Array, Array]:
        """The probabilities [N, C], which are 0 for labels not `shown`, and the novelty [N]."""
        with torch.no_grad():
            parts = [self._answer(x, n, shown) for x, n, _ in scaled.bounded_batches(_BATCH)]
        return np.concatenate([own for own, _ in parts]), np.concatenate([own for _, own in parts])

    def taught(self, count: int) -> Array:
        """Whether it has learned each of so many labels."""
        raise NotImplementedError

    def state(self) -> dict[str, Any]:
        return {"scaling": dataclasses.asdict(self.scaling)}

    def scaled(self, samples: Sequences) -> Sequences:
        """Before batching, which would round a large offset to float32."""
        frames = self.scaling(samples.frames).clamp_(-LARGEST_INPUT, LARGEST_INPUT)
        return dataclasses.replace(samples, frames=frames)

    def _batches(self, samples: Sequences) -> Iterator[tuple[Tensor, ...]]:
        return self.scaled(samples).bounded_batches(_BATCH)

    def _answer(self, x: Tensor, lengths: Tensor, shown: Array) -> tuple[Array, Array]:
        raise NotImplementedError


@dataclasses.dataclass(frozen=True, eq=False)
class AnalyticModel(Model):
    """Ridge heads on random features whose `weights` never change.

    Each head reads its own columns, and has a share in the scores. The sums grow with the square of
    a head's width, so several heads hold more columns than one could.
    """

    weights: dict[str, Tensor]
    heads: tuple[RidgeHead, ...]
    precision: ClassVar[torch.dtype] = torch.float32  # of the features

    def learned(
        self, scaled: Sequences, weights: Tensor, seed: int, on_progress: OnProgress
    ) -> Self:
        model, done = self.with_heads(), 0
        for x, lengths, y in scaled.bounded_batches(_BATCH):
            features = model.features(x, lengths)
            for head, (columns, _) in zip(model.heads, self._parts, strict=True):
                head.add(features[:, columns], y, weights[done : done + len(y)])
            on_progress((done := done + len(y)) / len(scaled))
        return model

    def relabelled(self, targets: list[int], count: int) -> Self:
        model = self.with_heads()
        for head in model.heads:
            head.relabel(targets, count)
        return model

    def with_heads(self, make: Callable[[RidgeHead], RidgeHead] = RidgeHead.copy) -> Self:
        """A model whose heads may be changed. It shares the features that have been made ready."""
        model = copy.copy(self)
        vars(model)["heads"] = tuple(map(make, self.heads))
        return model

    def after_quiet(self, quiet: Self, steps: int) -> Self:
        """This untaught model, with the classes of one whose samples all lie at one point here.

        Contests do not depend on the scale, so their heads keep what they know.
        """
        contests = {name: value for name, value in quiet.weights.items() if "contest" in name}
        head, counts = self.heads[0].blank(), quiet.heads[0].counts
        model = type(self)(self.scaling, self.weights | contests, (head, *quiet.heads[1:]))
        x = self.scaling(quiet.scaling.centre).expand(1, steps, -1)
        point = model.features(x, torch.tensor([steps]))[:, : head.features]
        head.add(point.expand(len(counts), -1), torch.arange(len(counts)), counts)
        return model

    def has_features_of(self, other: Model) -> bool:
        def fixed(model: Any) -> list[Tensor]:
            return [model.scaling.centre, model.scaling.spread, *model.weights.values()]

        if type(other) is not type(self) or len(fixed(self)) != len(fixed(other)):
            return False
        return all(map(torch.equal, fixed(self), fixed(other)))

    def features(self, x: Tensor, lengths: Tensor) -> Tensor:
        raise NotImplementedError

    def taught(self, count: int) -> Array:
        return self.readout.counts > 0

    @property
    def readout(self) -> _answers.Readout:
        """All heads as one. `cached_property` would lock every model while one solves."""
        if "_readout" not in vars(self):
            counts = self.heads[0].counts
            width = sum(head.features for head in self.heads)
            weight = torch.empty(width, len(counts), dtype=self.precision)
            bias, own_scores = counts.new_zeros(2, len(counts))
            for head, (columns, share) in zip(self.heads, self._parts, strict=True):
                weight[columns] = (share * head.weight).to(weight)
                bias += share * head.bias
                own_scores += share * head.own_scores
            # A class that was weighed down on purpose is not rare.
            sizes = np.maximum(counts.numpy(), self.heads[0].samples)
            vars(self)["_readout"] = _answers.Readout.of(
                weight, bias.to(weight), sizes, own_scores.numpy()
            )
        return vars(self)["_readout"]

    def state(self) -> dict[str, Any]:
        names = "features", "ridge", "standardize"
        heads = [
            {"head": {name: getattr(head, name) for name in names}, "sums": head.get_extra_state()}
            for head in self.heads
        ]
        return {**super().state(), "weights": self.weights, "heads": heads}

    @classmethod
    def from_state(cls, state: Mapping[str, Any]) -> Self:
        heads = []
        for saved in state.get("heads", [state]):  # Formats 1 and 2 have one.
            heads.append(RidgeHead(**saved["head"]))
            heads[-1].set_extra_state(saved["sums"])
        return cls(Scaling(**state["scaling"]), dict(state["weights"]), tuple(heads))

    def __copy__(self) -> Self:
        model = object.__new__(type(self))
        vars(model).update(vars(self).copy())
        vars(model).pop("_readout", None)
        return model

    def __getstate__(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("scaling", "weights", "heads")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        heads = state.get("heads") or (state["head"],)  # A pickle of format 2 has one.
        vars(self).update(scaling=state["scaling"], weights=state["weights"], heads=heads)

    @property
    def _parts(self) -> list[tuple[slice, float]]:
        """Each head's columns and share. Those after the first deal out the rest like cards."""
        first, count = self.heads[0].features, len(self.heads) - 1
        share = float(self.weights["contest_share"]) if count else 0
        rest = [(slice(first + start, None, count), share / count) for start in range(count)]
        return [(slice(first), 1 - share), *rest]

    def _answer(self, x: Tensor, lengths: Tensor, shown: Array) -> tuple[Array, Array]:
        readout = self.readout
        scores = (
            torch.addmm(readout.bias, self.features(x, lengths), readout.weight).double().numpy()
        )
        return readout.probabilities(scores, shown), _answers.novelty(scores, shown)


class VectorModel(AnalyticModel):
    """Random cosines, which approximate a Gaussian kernel (Rahimi and Recht, 2007)."""

    precision = torch.float64  # So that no result depends on the size of its batch.

    @classmethod
    def fitted_to(cls, samples: Sequences, features: int, seed: int) -> Self:
        generator = torch.Generator().manual_seed(seed)
        scaling, width = Scaling.fit(samples.frames), samples.frames.shape[1]
        radius = float(scaling(samples.frames).var(0, correction=0).sum().sqrt()) or width**0.5
        directions = torch.randn(width, features, generator=generator, dtype=torch.float32)
        phases = 2 * math.pi * torch.rand(features, generator=generator, dtype=torch.float32)
        weights = {"projection": directions * _FREQUENCY / radius, "phases": phases}
        return cls(scaling, weights, (RidgeHead(features, _VECTOR_RIDGE),))

    def features(self, x: Tensor, lengths: Tensor) -> Tensor:
        phases = self.weights["phases"].double()
        return (
            torch.addmm(phases, x[:, 0].double(), self._projection).cos_()
            * (2 / len(phases)) ** 0.5
        )

    @cached_property
    def _projection(self) -> Tensor:
        return self.weights["projection"].double()


class SequenceModel(AnalyticModel):
    """The analytic gate's features, which see levels and sizes, and contests, which see shapes.

    A model from a run, or of format 1 or 2, has no contests.
    """

    @classmethod
    def fitted_to(cls, samples: Sequences, features: int, seed: int) -> Self:
        generator = torch.Generator().manual_seed(seed)
        scaling, width = Scaling.fit(samples.frames), samples.frames.shape[1]
        batches = [(x, lengths) for x, lengths, _ in Model(scaling)._batches(samples)]
        blank = _convolutions.blank(width, features, generator)
        weights = calibrated(blank, lambda: batches, Ranks(None))

        usual = int(samples.lengths.median())
        weights |= _contests.drawn(width, usual, features, generator)
        share = _CONTEST_SHARE * min(usual / _ENOUGH_STEPS, 1)  # A few steps have little shape.
        weights["contest_share"] = torch.tensor(share, dtype=torch.float64)
        columns = _contests.width_of(weights["contests"]) // _CONTEST_HEADS
        heads = [
            RidgeHead(columns, _CONTEST_RIDGE, standardize=True) for _ in range(_CONTEST_HEADS)
        ]
        linear = dataclasses.replace(scaling, compress=False)
        return cls(linear, weights, (_head_for(weights), *heads))

    @classmethod
    def of_gate(cls, gate: AnalyticGate, scaling: Scaling, labels: Tensor, counts: Tensor) -> Self:
        """`labels` names the gate's columns, and `counts` has the samples of each label."""
        weights = _without_sums(gate._state)
        head, sums = _head_for(weights), _joined(gate._state, "class_sums", len(gate.class_counts))
        sums = sums.new_zeros(len(sums), len(counts)).index_add_(1, labels, sums)
        head.set_extra_state({"gram": gate._state["gram"], "sums": sums, "counts": counts})
        return cls(scaling, weights, (head,))

    def features(self, x: Tensor, lengths: Tensor) -> Tensor:
        if "contests" not in self.weights:
            return self._features(x, lengths)
        contests = _contests.contest_features(x, lengths, self.weights)
        return torch.cat([self._features(x.asinh(), lengths), contests], 1)

    @cached_property
    def _features(self) -> Features:
        return features_of(self.weights)


@dataclasses.dataclass(frozen=True, eq=False)
class GimModel(Model):
    """Each lot of samples is a task, with its own expert."""

    gim: GIM
    recipe: TrainingRecipe

    def learned(
        self, scaled: Sequences, weights: Tensor, seed: int, on_progress: OnProgress
    ) -> Self:
        """The weights count repeats."""
        gim = copy.deepcopy(self.gim).train()
        seeds = np.random.SeedSequence([seed, gim.task_count]).generate_state(2).tolist()
        samples = scaled.take(torch.repeat_interleave(weights.long()))
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seeds[0])
            learn_task(
                gim, samples, self.recipe, torch.Generator().manual_seed(seeds[1]), on_progress
            )
        return dataclasses.replace(self, gim=gim.eval())

    def relabelled(self, targets: list[int], count: int) -> Self:
        if targets != [*range(len(targets))]:
            raise ValueError("a GIM cannot join or remove classes, since its experts learned them")
        return self

    def taught(self, count: int) -> Array:
        return np.isin(np.arange(count), self.gim.classes.tolist())

    def tasks(self, samples: Sequences) -> Tensor:
        """The task that the gate picks for each."""
        device = self.gim.classes.device
        return torch.cat(
            [self.gim.route(x.to(device), n) for x, n, _ in self._batches(samples)]
        ).cpu()

    def state(self) -> dict[str, Any]:
        gim = {"arguments": self.gim.arguments(), "state": self.gim.state_dict()}
        return {**super().state(), **gim, "recipe": dataclasses.asdict(self.recipe)}

    @classmethod
    def from_state(cls, state: Mapping[str, Any]) -> Self:
        gim = GIM(**without_idle_arguments(state["arguments"]))
        gim.load_state_dict(state["state"])
        return cls(Scaling(**state["scaling"]), gim.eval(), TrainingRecipe(**state["recipe"]))

    def _answer(self, x: Tensor, lengths: Tensor, shown: Array) -> tuple[Array, Array]:
        gim, labels = self.gim, torch.cat(self.gim.task_classes).cpu()
        x = x.to(gim.classes.device)
        evidence, outputs = gim.gate._evidence(x, lengths), gim._outputs(x, lengths)
        odds, evidence = gim._log_odds(evidence, outputs).cpu().double(), evidence.cpu().double()

        def by_label(values: Tensor) -> Array:
            return values.new_zeros(len(x), len(shown)).index_add_(1, labels, values).numpy()

        is_hidden = torch.from_numpy(~shown)[labels]
        probabilities = by_label(odds.masked_fill(is_hidden, -math.inf).softmax(1))
        if gim.gate.name == "analytic":
            return probabilities, _answers.novelty(by_label(evidence), shown)
        errors = evidence[:, self.shown_tasks(shown)].nan_to_num(math.inf, math.inf)
        return probabilities, errors.amin(1).numpy()

    def shown_tasks(self, shown: Array) -> list[int]:
        return [task for task, own in enumerate(self.gim.task_classes) if shown[own.tolist()].any()]


def _head_for(weights: Mapping[str, Tensor]) -> RidgeHead:
    features = features_of(weights)
    return RidgeHead(features.width, features.ridge)


def _without_sums(state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {k: v for k, v in state.items() if not k.startswith(("gram", "class_sums", "weight_"))}
