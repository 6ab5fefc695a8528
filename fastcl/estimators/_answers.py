"""From the scores of ridge regression, which aim at 0 or 1, to probabilities and novelty."""

import math
from typing import NamedTuple, Self

import numpy as np
from torch import Tensor

from fastcl._checks import checked_positive
from fastcl.estimators._inputs import Array

# All were chosen on validation data.
_RARE, _RAREST = 0.13, 0.01  # shares of the usual size of a class
_LEAST_FIT = 0.3
_SHARPNESS, _BY_CLASSES, _FEW_SAMPLES = 2.0, 0.28, 0.4
LEAST_SCORE = 0.05


class Readout(NamedTuple):
    """It computes in NumPy, whose small operations cost a fraction of torch's."""

    weight: Tensor
    bias: Tensor
    counts: Array
    boosts: Array
    sharpness: float

    @classmethod
    def of(cls, weight: Tensor, bias: Tensor, counts: Array, own_scores: Array) -> Self:
        """Ridge regression shrinks a rare class's scores, and all scores where classes are many."""
        usual = np.average(counts, weights=counts)
        boosts = (counts + _RARE * usual / own_scores.clip(_LEAST_FIT, 1)) / (
            counts + _RAREST * usual
        )
        classes = np.count_nonzero(counts)
        doubt = _FEW_SAMPLES / max(counts.sum() / classes, 1) ** 0.5
        sharpness = _SHARPNESS * classes**_BY_CLASSES * math.exp(-doubt)
        return cls(weight, bias, counts, boosts / np.average(boosts, weights=counts), sharpness)

    def probabilities(self, scores: Array, shown: Array) -> Array:
        """A softmax, in which a lead counts by its share of the two best scores."""
        scores = np.where(shown, scores * self.boosts, -math.inf)
        best = np.sort(scores, 1)[:, -2:]
        sizes = np.sqrt((best.clip(0) + LEAST_SCORE).prod(1, keepdims=True))
        chances = np.exp((scores - best[:, -1:]) * (self.sharpness / sizes))
        return chances / chances.sum(1, keepdims=True)


def novelty(scores: Array, shown: Array) -> Array:
    """The squared distance to the nearest ideal scores."""
    return np.maximum(np.square(scores).sum(1) - 2 * scores[:, shown].max(1) + 1, 0)


def novelty_limit(held_out: Array, false_refusals: float) -> float:
    """The novelty that this share of further samples exceeds, on average."""
    if not checked_positive("false_refusals", false_refusals) < 1:
        raise ValueError(f"false_refusals must be below 1, got {false_refusals}")
    if not (above := int(false_refusals * (len(held_out) + 1) + 1e-9)):
        least = math.ceil(1 / false_refusals) - 1
        raise ValueError(f"that rate needs {least:,} held-out samples, got {len(held_out):,}")
    return float(np.sort(held_out)[-above])
