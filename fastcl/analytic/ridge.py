"""Ridge regression onto one-hot labels, from the same sums and solver as the classifier's heads."""

import torch
from torch import Tensor

from fastcl.analytic.heads import spread_over
from fastcl.analytic.solver import Solver, solve
from fastcl.analytic.sums import Sums

_QUIET, _CROWDING, _LEAST_DEVIATION = 0.3, 0.6, 1e-3
ROUNDING = 1e-5  # More ridge, as a share of the diagonal, to outweigh the rounding of stored sums.


def ridge_regression(
    sums: Sums, ridge: float, standardize: bool, solver: Solver | None = None
) -> tuple[Tensor, Tensor, Solver]:
    """The weight [F, C] and the bias [C], which is zero unless the columns are standardized."""
    weights, (mean, variance) = sums.weights(), sums.overall()
    if standardize:
        deviations = variance.sqrt() + _LEAST_DEVIATION
        fullness = float(weights.sum()) / sums.width
        ridge += _CROWDING * fullness**2 / (1 + fullness)
        centre, penalty = mean, ridge * spread_over(deviations, _QUIET)
    else:
        diagonal = weights.sum() * (variance + mean.square())
        centre, penalty = 0 * mean, torch.full_like(mean, ridge + ROUNDING * float(diagonal.mean()))
    means = sums.means()
    solution, solver = solve(sums, means, centre, penalty.maximum(2 * sums.rounding), solver)

    # From the scatter within classes to that of all samples, by Woodbury's identity.
    roots = weights.sqrt()[:, None]
    whitened = solution.weight * roots
    between = ((means - centre) * roots) @ whitened.T
    between.diagonal().add_(1)
    weight = (torch.linalg.solve(between, whitened) * roots).T.float().double()  # as it is saved
    bias = weights / weights.sum() - mean @ weight if standardize else torch.zeros_like(weights)
    return weight, bias, solver
