"""How a classifier of format 3 or before answered.

It goes on answering so until its sums change, and so its limit on novelty refuses the same samples.
"""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fastcl.ops._lengths import real_steps

Array = NDArray[Any]

LEAST_SCORE, LEAST_VARIANCE = 0.05, 1e-9
_RARE, _RAREST, _LEAST_FIT = 0.13, 0.01, 0.3
_SHARPNESS, _BY_CLASSES, _FEW_SAMPLES = 2.0, 0.28, 0.4
_LEAST_DEVIATION = 0.03


@dataclasses.dataclass(frozen=True, eq=False)
class Ridge:
    """Scores that aim at 0 or 1. The model's classes come first, and then any hidden ones."""

    weight: Tensor
    bias: Tensor
    boosts: Tensor  # for the model's classes alone
    sharpness: float

    @classmethod
    def of(cls, weight: Tensor, bias: Tensor, sizes: Array, fits: Array, shown: int) -> Self:
        """`fits` are the mean scores that each class's samples got for it."""
        usual = np.average(sizes, weights=sizes)
        boosts = (sizes + _RARE * usual / fits.clip(_LEAST_FIT, 1)) / (sizes + _RAREST * usual)
        boosts /= np.average(boosts, weights=sizes)
        classes = int(np.count_nonzero(sizes))
        fewness = _FEW_SAMPLES / max(sizes.sum() / classes, 1) ** 0.5
        sharpness = _SHARPNESS * classes**_BY_CLASSES * math.exp(-fewness)
        return cls(weight.float(), bias.float(), torch.from_numpy(boosts[:shown]), sharpness)

    def __call__(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """The probabilities, and the squared distance to the nearest ideal scores."""
        scores = torch.addmm(self.bias.double(), features, self.weight.double())
        shown = scores[:, : len(self.boosts)]
        boosted = shown * self.boosts
        best = boosted.topk(min(len(self.boosts), 2)).values
        sizes = (best.clamp(min=0) + LEAST_SCORE).prod(1, keepdim=True).sqrt()
        novelty = (scores.square().sum(1) - 2 * shown.amax(1) + 1).clamp(min=0)
        return (boosted * self.sharpness / sizes).softmax(1), novelty


@dataclasses.dataclass(frozen=True, eq=False)
class Strangeness:
    """Two more rules, for a sequence that is shorter or rougher than those that were learned."""

    shortest: int
    roughness: Tensor  # [C]: each class's mean
    deviation: Tensor

    @classmethod
    def of(cls, shortest: int, moments: Tensor) -> Self:
        """`moments` [3, C] are the sums of each class's roughness to the powers 0, 1 and 2."""
        mean, square = moments[1:] / moments[0].where(moments[0] > 0, 1)
        return cls(shortest, mean, (square - mean**2).clamp(min=0).sqrt() + _LEAST_DEVIATION)

    def __call__(
        self, scaled: Tensor, lengths: Tensor, probabilities: Tensor, novelty: Tensor
    ) -> tuple[Tensor, Tensor]:
        counts = lengths[:, None].double()
        shortness = (self.shortest / (2 * counts)).clamp(min=1).square()
        probabilities = probabilities ** (1 / shortness)
        probabilities = probabilities / probabilities.sum(1, keepdim=True)

        real = real_steps(lengths, scaled.shape[1])
        x = (scaled.double() - scaled[:, :1]) * real
        jumps = (x.diff(dim=1) * real[:, 1:]).square().sum((1, 2))[:, None]
        squares = x.square().sum((1, 2))[:, None] - x.sum(1).square().sum(1, keepdim=True) / counts
        roughness = jumps / (2 * squares + LEAST_VARIANCE)
        excess = (roughness - self.roughness) / (self.deviation + counts**-0.5) - 1
        too_rough = (probabilities.nan_to_num() * excess.clamp(min=0)).sum(1)
        return probabilities, novelty + shortness[:, 0] - 1 + too_rough


@dataclasses.dataclass(frozen=True, eq=False)
class StoredAnswers:
    ridge: Ridge | None  # None for a GIM, which answers by itself
    strangeness: Strangeness | None  # None before format 3
    hidden: dict[Any, float]  # The weights of the classes that `forget` once only hid.

    def __call__(self, model: Any, x: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        """The probabilities of the model's labels, and the novelty."""
        if self.ridge is None:
            answers = model.answers(x, lengths, with_novelty=True)
        else:
            answers = self.ridge(model.features(x, lengths).values.double())
        if self.strangeness is None:
            return answers
        scaled = (model if self.ridge is None else model.features).scaled(x)
        return self.strangeness(scaled, lengths, *answers)

    def state(self) -> dict[str, Any]:
        return {
            "ridge": self.ridge and vars(self.ridge),
            "strangeness": self.strangeness and vars(self.strangeness),
            "hidden": self.hidden,
        }

    @classmethod
    def from_state(cls, state: Mapping[str, Any]) -> Self:
        ridge, strangeness = state["ridge"], state["strangeness"]
        return cls(
            ridge and Ridge(**ridge), strangeness and Strangeness(**strangeness), state["hidden"]
        )
