"""What the classifiers have learned. Samples come as `Sequences`, and labels count from 0.

A vector is a sequence of one step. `learned` returns a new model, so a failure changes nothing.
"""

import copy
import dataclasses
import math
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from fastcl._ranks import Ranks
from fastcl.data import Scaling, Sequences
from fastcl.estimators._inputs import Array
from fastcl.estimators.gim_training import learn_task
from fastcl.estimators.recipe import TrainingRecipe
from fastcl.nn import GIM, AnalyticGate, RidgeHead, _convolutions
from fastcl.nn._features import Features, calibrated, features_of
from fastcl.nn.analytic import _joined
from fastcl.nn.gim import without_idle_arguments

OnProgress = Callable[[float], None]  # Receives the share of the work that is done.

_BATCH = 512
# All were chosen on validation data.
_FREQUENCY, _VECTOR_RIDGE = 0.8, 0.02
_RARITY, _MOST_BOOST = 0.75, 50
_LEAST_SHARPNESS, _SHARPNESS_PER_SCORE = 3, 12


@dataclasses.dataclass(frozen=True, eq=False)
class Model:
    scaling: Scaling

    def learned(self, samples: Sequences, seed: int, on_progress: OnProgress) -> Self:
        raise NotImplementedError

    def answer(self, samples: Sequences, shown: Array) -> tuple[Array, Array]:
        """The probabilities [N, C], which are 0 for labels not `shown`, and the novelty [N]."""
        with torch.no_grad():
            parts = [self._answer(x, lengths, shown) for x, lengths, _ in self._batches(samples)]
        return np.concatenate([own for own, _ in parts]), np.concatenate([own for _, own in parts])

    def state(self) -> dict[str, Any]:
        return {"scaling": dataclasses.asdict(self.scaling)}

    def scaled(self, samples: Sequences) -> Sequences:
        """Before batching, which would round a large offset to float32."""
        return dataclasses.replace(samples, frames=self.scaling(samples.frames))

    def _batches(self, samples: Sequences) -> Iterator[tuple[Tensor, ...]]:
        return self.scaled(samples).bounded_batches(_BATCH)

    def _answer(self, x: Tensor, lengths: Tensor, shown: Array) -> tuple[Array, Array]:
        raise NotImplementedError


@dataclasses.dataclass(frozen=True, eq=False)
class AnalyticModel(Model):
    """A ridge head on random features whose `weights` never change."""

    weights: dict[str, Tensor]
    head: RidgeHead

    def learned(self, samples: Sequences, seed: int, on_progress: OnProgress) -> Self:
        model, done = copy.copy(self), 0  # The copy shares whatever has been made ready.
        object.__setattr__(model, "head", self.head.copy())
        vars(model).pop("factors", None)
        for x, lengths, y in self._batches(samples):
            model.head.add(model.features(x, lengths), y)
            on_progress((done := done + len(y)) / len(samples))
        return model

    def features(self, x: Tensor, lengths: Tensor) -> Tensor:
        raise NotImplementedError

    @cached_property
    def factors(self) -> Array:
        """From scores to log-odds, [C].

        Ridge regression shrinks the scores of a rare class, so those are raised. Where scores on
        unseen samples are near their ideal, a difference between them means more.
        """
        counts = self.head.counts.double().clamp(min=1)
        boosts = (counts.quantile(0.5) / counts).clamp(min=1).pow(_RARITY).clamp(max=_MOST_BOOST)
        sharpness = _LEAST_SHARPNESS + _SHARPNESS_PER_SCORE * max(self.head.held_out_score, 0)
        return sharpness * boosts.numpy()

    def state(self) -> dict[str, Any]:
        head = {"features": self.head.features, "ridge": self.head.ridge}
        return {
            **super().state(),
            "weights": self.weights,
            "head": head,
            "sums": self.head.get_extra_state(),
        }

    @classmethod
    def from_state(cls, state: Mapping[str, Any]) -> Self:
        head = RidgeHead(**state["head"])
        head.set_extra_state(state["sums"])
        return cls(Scaling(**state["scaling"]), dict(state["weights"]), head)

    def _answer(self, x: Tensor, lengths: Tensor, shown: Array) -> tuple[Array, Array]:
        # On a single sample, NumPy's small operations cost a fraction of torch's.
        scores = self.head(self.features(x, lengths).double()).numpy()
        odds = np.where(shown, scores * self.factors, -math.inf)
        chances = np.exp(odds - odds.max(1, keepdims=True))
        return chances / chances.sum(1, keepdims=True), _novelty_of(scores, shown)


class VectorModel(AnalyticModel):
    """Random cosines, which approximate a Gaussian kernel (Rahimi and Recht, 2007)."""

    @classmethod
    def fitted_to(cls, samples: Sequences, features: int) -> Self:
        scaling, width = Scaling.fit(samples.frames), samples.frames.shape[1]
        radius = float(scaling(samples.frames).var(0, correction=0).sum().sqrt()) or width**0.5
        weights = {
            "projection": torch.randn(width, features) * _FREQUENCY / radius,
            "phases": 2 * math.pi * torch.rand(features),
        }
        return cls(scaling, weights, RidgeHead(features, _VECTOR_RIDGE))

    def features(self, x: Tensor, lengths: Tensor) -> Tensor:
        """In float64, so that no result depends on the size of its batch."""
        phases = self.weights["phases"].double()
        return (
            torch.addmm(phases, x[:, 0].double(), self._projection).cos_()
            * (2 / len(phases)) ** 0.5
        )

    @cached_property
    def _projection(self) -> Tensor:
        return self.weights["projection"].double()


class SequenceModel(AnalyticModel):
    """The features of the analytic gate."""

    @classmethod
    def fitted_to(cls, samples: Sequences, features: int) -> Self:
        scaling = Scaling.fit(samples.frames)
        batches = [(x, lengths) for x, lengths, _ in Model(scaling)._batches(samples)]
        blank = _convolutions.blank(samples.frames.shape[1], features)
        weights = calibrated(blank, lambda: batches, Ranks(None))
        return cls(scaling, weights, _head_for(weights))

    @classmethod
    def of_gate(cls, gate: AnalyticGate, scaling: Scaling, labels: Tensor, counts: Tensor) -> Self:
        """`labels` names the gate's columns, and `counts` has the samples of each label."""
        weights = _without_sums(gate._state)
        head, sums = _head_for(weights), _joined(gate._state, "class_sums", len(gate.class_counts))
        sums = sums.new_zeros(len(sums), len(counts)).index_add_(1, labels, sums)
        head.set_extra_state({"gram": gate._state["gram"], "sums": sums, "counts": counts})
        return cls(scaling, weights, head)

    def features(self, x: Tensor, lengths: Tensor) -> Tensor:
        return self._features(x, lengths)

    @cached_property
    def _features(self) -> Features:
        return features_of(self.weights)


@dataclasses.dataclass(frozen=True, eq=False)
class GimModel(Model):
    """Each lot of samples is a task, with its own expert."""

    gim: GIM
    recipe: TrainingRecipe

    def learned(self, samples: Sequences, seed: int, on_progress: OnProgress) -> Self:
        gim = copy.deepcopy(self.gim).train()
        seeds = np.random.SeedSequence([seed, gim.task_count]).generate_state(2).tolist()
        torch.default_generator.manual_seed(seeds[0])
        learn_task(
            gim,
            self.scaled(samples),
            self.recipe,
            torch.Generator().manual_seed(seeds[1]),
            on_progress,
        )
        return dataclasses.replace(self, gim=gim.eval())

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
        evidence = gim.gate._evidence(x, lengths)
        outputs = [
            gim.experts._sound(own, x, lengths) for own in gim.experts.every_output(x, lengths)
        ]
        odds, evidence = gim._log_odds(evidence, outputs).cpu().double(), evidence.cpu().double()

        def by_label(values: Tensor) -> Array:
            return values.new_zeros(len(x), len(shown)).index_add_(1, labels, values).numpy()

        is_hidden = torch.from_numpy(~shown)[labels]
        probabilities = by_label(odds.masked_fill(is_hidden, -math.inf).softmax(1))
        if gim.gate.name == "analytic":
            return probabilities, _novelty_of(by_label(evidence), shown)
        errors = evidence[:, self.shown_tasks(shown)].nan_to_num(math.inf, math.inf)
        return probabilities, errors.amin(1).numpy()

    def shown_tasks(self, shown: Array) -> list[int]:
        return [task for task, own in enumerate(self.gim.task_classes) if shown[own.tolist()].any()]


def _novelty_of(scores: Array, shown: Array) -> Array:
    """The squared distance to the nearest ideal scores."""
    return np.maximum(np.square(scores).sum(1) - 2 * scores[:, shown].max(1) + 1, 0)


def _head_for(weights: Mapping[str, Tensor]) -> RidgeHead:
    features = features_of(weights)
    return RidgeHead(features.width, features.ridge)


def _without_sums(state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {k: v for k, v in state.items() if not k.startswith(("gram", "class_sums", "weight_"))}
