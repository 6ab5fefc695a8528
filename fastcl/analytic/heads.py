"""Solves one head, and foresees from its sums how it will do on samples that it has not seen."""

from typing import NamedTuple

import torch
from torch import Tensor

from fastcl.analytic.features import Features, Head
from fastcl.analytic.solver import Solver, solve
from fastcl.analytic.sums import Sums

# Chosen with bench/validation.py. One sample a class shows no scatter, so an imagined one is added.
_IMAGINED_SCATTER = 0.5  # as a share of the total variance
_IMAGINED_DIRECTIONS = 11  # how many that scatter is spread over
_DENOISING, _LEAST_SIGNAL = 0.5, 0.12


class Scorer(NamedTuple):
    """`weight @ (x - centre) + bias` is near 1 for a sample's own class, and near 0 for others."""

    centre: Tensor  # [F]
    reach: Tensor  # [F]: a column that lies further from the centre is taken to lie this far
    weight: Tensor  # [C, F]
    bias: Tensor  # [C]
    expected: Tensor  # [C]: the score that unseen samples get for their own class
    signal: float  # the share of the distance between the classes that is not chance
    noise: float  # the deviation of unseen samples' scores within a class


def scorer_of(
    features: Features, head: Head, sums: Sums, solver: Solver | None
) -> tuple[Scorer, Solver]:
    """A score is the cosine with a class's mean after whitening, up to a factor for the sample.

    Every class counts alike in the centre, and a cosine does not shrink a class for being rare.
    """
    means, sizes, (_, variance) = sums.means(), sums.sizes(), sums.overall()
    centre, count = means.mean(0), len(means)
    offsets = means - centre
    deviations = variance.sqrt() + features.resolution(head, centre) + 1e-12 * centre.abs()
    ridge = _ridge_for(head, sums)
    penalty = (ridge * spread_over(deviations, head.quiet)).maximum(sums.least_penalty(variance))
    solution, solver = solve(sums, means, centre, penalty, solver)

    # As in generalised cross-validation, the share of the freedom that was fitted gives the
    # leverage: an unseen sample's squared distance from its class's mean, after whitening.
    samples, weight = sums.freedom().tolist()
    fitted = min(max(solution.freedom, 0), samples)
    unfitted = weight * (1 - fitted / samples) if samples else 0
    imagined = _IMAGINED_SCATTER / (_IMAGINED_SCATTER + ridge)
    leverage = (fitted + imagined) / (unfitted + 1 - imagined)

    # The squared length of each whitened mean, and how much of that is its samples' own scatter.
    squares = torch.linalg.vecdot(offsets, solution.weight).clamp(min=1e-30)
    by_chance = leverage * ((1 - 2 / count) / sizes + (1 / sizes).sum() / count**2)
    usual = max(float(squares.mean()), float(by_chance.mean()) / 2, 1e-30)
    signal = max(1 - float(by_chance.mean()) / usual, 0) + _LEAST_SIGNAL

    # The scatter along those means, which is wider for unseen samples than for the learned ones.
    along_means = torch.linalg.vecdot(solution.weight, solution.scattered) / squares
    seen = max(float(along_means.mean()), 0)
    unseen = seen * (1 + leverage) ** 2 + leverage / _IMAGINED_DIRECTIONS
    noise = (unseen / (weight + 1) / usual) ** 0.5

    # A constant coordinate lifts the cosine, which then tells apart classes that lie on one ray.
    lift = head.lift * usual
    lengths = ((squares - _DENOISING * by_chance).maximum(0.1 * squares) + lift).sqrt()
    gains = lengths.mean() / lengths / usual
    bias = lift * gains - head.lift
    expected = (squares - by_chance).maximum(0.1 * squares) * gains + bias
    reach = offsets.abs_().amax(0) + 4 * deviations
    scorer = Scorer(centre, reach, solution.weight * gains[:, None], bias, expected, signal, noise)
    return scorer, solver


def _ridge_for(head: Head, sums: Sums) -> float:
    """A light penalty would fit noise where samples are few in a class, or as many as columns."""
    fullness = float(sums.weights().sum()) / sums.width
    ridge = head.ridge + head.crowding * fullness**2 / (1 + fullness**3)
    return ridge * (1 + (head.few / float(sums.sizes().mean())) ** 2)


def spread_over(deviations: Tensor, quiet: float | None) -> Tensor:
    """The total variance, in each column's units. To scale a column is to change its penalty."""
    if quiet is None:
        return deviations.square().sum().expand_as(deviations)
    scales = deviations + quiet * deviations.mean()
    return (scales * (deviations / scales).norm()).square()
