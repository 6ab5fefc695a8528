"""Whitens the classes' means: solves `weight @ (scatter + penalty) = means - centre`.

The factorisation is the costly part, so it serves again after a few more samples. Their rows enter
by Woodbury's identity, and the penalty's drift by a series, to well within the rounding of a file.
"""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple, Self

import torch
from torch import Tensor
from torch.nn.functional import pad

from fastcl.analytic import gram
from fastcl.analytic.sums import Sums

Inverse = Callable[[Tensor], Tensor]  # It solves for each row of its argument.

_MOST_FRESH_ROWS = 128  # With more, a new factorisation is the quicker.
_SMALL = 200  # So is one of a matrix that is no larger.
_MOST_DRIFT, _MOST_TYPICAL_DRIFT, _TOLERANCE = 0.2, 0.02, 1e-4
_BLOCK, _PROBES = 256, 16
_LARGE = 1024  # The trace of a larger matrix's inverse has enough digits in float32.


class Solution(NamedTuple):
    weight: Tensor  # [C, F]
    scattered: Tensor  # [C, F]: the weight times the scatter
    freedom: float  # the trace of the inverse times the scatter: how many directions were fitted


@dataclasses.dataclass(frozen=True, eq=False)
class Solver:
    inverse: Inverse
    penalty: Tensor
    size: int  # of the matrix that was factorised
    freedom: float
    slope: float  # how fast the freedom falls with the logarithm of the penalty
    origin: Tensor  # Means are solved for as distances from this, which keeps their digits.
    means: Tensor  # those of the last solution
    solved: Tensor  # the inverse times each of them
    fresh: Tensor  # the rows that the scatter has gained since
    gains: Tensor  # the inverse times each of those, as far as that is known
    inner: Tensor  # the factor of Woodbury's inner matrix for those

    @classmethod
    def of(cls, scatter: Tensor, penalty: Tensor, origin: Tensor) -> Self:
        # In these units the penalty is the identity. Either form of the scatter then gives a matrix
        # with the same eigenvalues, but for ones.
        units = penalty.sqrt()
        if gram.is_factor(scatter):
            rows = scatter / units
            matrix = _lower_product(rows)
        else:
            matrix = gram.lower_matrix(scatter).div_(units).div_(units[:, None])
        factor = _cholesky_plus_identity(matrix)

        def inverse(b: Tensor) -> Tensor:
            b = b / units
            if gram.is_factor(scatter):
                return b.addmm_(_solved(factor, b @ rows.T), rows, alpha=-1).div_(units)
            return _solved(factor, b).div_(units)

        trace, slope = _trace_of_inverse(factor), _slope_of_trace(factor)
        none = gram.empty(len(penalty))
        size = len(factor)
        return cls(inverse, penalty, size, size - trace, slope, origin, *5 * [none])

    def after(self, sums: Sums, new: Sums) -> Self | None:
        """For `sums + new`, if it is worth keeping. `new` must be what `of_samples` gave."""
        if self.size <= _SMALL or len(self.fresh) + new.samples > _MOST_FRESH_ROWS:
            return None
        return dataclasses.replace(self, fresh=torch.cat([self.fresh, sums.gained_from(new)]))

    def serves(self, penalty: Tensor) -> bool:
        drift = (penalty / self.penalty).log().abs()
        return bool(drift.max() <= _MOST_DRIFT and drift.mean() <= _MOST_TYPICAL_DRIFT)

    def knowing(self, means: Tensor) -> Self:
        """With the inverse applied to these and to all fresh rows. Most are as they last were."""
        known = min(len(means), len(self.means))
        is_new = pad((means[:known] != self.means[:known]).any(1), (0, len(means) - known), value=1)
        wanted = torch.cat([means[is_new] - self.origin, self.fresh[len(self.gains) :]])
        results = self.inverse(wanted)
        count = int(is_new.sum())
        solved = pad(self.solved[:known], (0, 0, 0, len(means) - known))
        solved[is_new] = results[:count]
        gains = torch.cat([self.gains, results[count:]])
        inner = _cholesky_plus_identity(self.fresh @ gains.T)
        return dataclasses.replace(self, means=means, solved=solved, gains=gains, inner=inner)

    def solution(self, penalty: Tensor) -> Solution:
        """For the means that it is `knowing`, the last of which is the centre."""
        weight = step = self._with_fresh_rows(self.solved[:-1] - self.solved[-1])
        scattered = self.means[:-1] - self.means[-1]
        change, units = penalty - self.penalty, self.penalty.sqrt()
        negligible = _TOLERANCE * (units * weight).norm()
        while (change / units * step).norm() > negligible:
            pull = change * step
            step = -self._with_fresh_rows(self.inverse(pull))
            weight, scattered = weight + step, scattered - pull

        gains = self.gains * units
        gained = _solved(self.inner, gains @ gains.T).trace()
        lost = self.slope * (penalty / self.penalty).log().mean()
        freedom = self.freedom + float(gained - lost)
        return Solution(weight, scattered.addcmul_(self.penalty, weight, value=-1), freedom)

    def _with_fresh_rows(self, x: Tensor) -> Tensor:
        if not len(self.fresh):
            return x
        return x.addmm_(_solved(self.inner, x @ self.fresh.T), self.gains, alpha=-1)


def solve(
    sums: Sums, means: Tensor, centre: Tensor, penalty: Tensor, solver: Solver | None
) -> tuple[Solution, Solver]:
    """`solver` is an earlier call's, `after` all that the sums have gained since."""
    if solver is None or not solver.serves(penalty):
        solver = Solver.of(sums.scatter(), penalty, centre)
    solver = solver.knowing(torch.cat([means, centre[None]]))
    return solver.solution(penalty), solver


def _lower_product(rows: Tensor) -> Tensor:
    """`rows @ rows.T`, without most of its upper half."""
    matrix = rows.new_zeros(len(rows), len(rows))
    for start in range(0, len(rows), _BLOCK // 2):
        end = start + _BLOCK // 2
        matrix[start:end, :end] = rows[start:end] @ rows[:end].T
    return matrix


def _trace_of_inverse(factor: Tensor) -> float:
    """That is the sum of the squares of the factor's own inverse, whose upper half is zero."""
    factor = factor.float() if len(factor) > _LARGE else factor
    trace = 0.0
    for start in range(0, len(factor), _BLOCK):
        rest = factor[start:, start:]
        identity = torch.eye(len(rest), min(len(rest), _BLOCK), dtype=factor.dtype)
        trace += float(torch.linalg.solve_triangular(rest, identity, upper=False).square_().sum())
    return trace


def _slope_of_trace(factor: Tensor) -> float:
    """The trace of the inverse less that of its square, by random probes (Hutchinson, 1989).

    It only corrects for a drift of a few percent, so an error of that size in it does not show.
    """
    generator = torch.Generator().manual_seed(0)
    probes = torch.randn(_PROBES, len(factor), generator=generator, dtype=factor.dtype)
    solved = _solved(factor, probes)
    return float((solved * (probes - solved)).sum()) / _PROBES


def _cholesky_plus_identity(matrix: Tensor) -> Tensor:
    """It reads the lower triangle, and overwrites the matrix."""
    matrix.diagonal().add_(1)
    return torch.linalg.cholesky(matrix.T, upper=True, out=matrix.T).T


def _solved(factor: Tensor, b: Tensor) -> Tensor:
    """For each row of `b`. `torch.cholesky_solve` would copy the factor on each call."""
    half = torch.linalg.solve_triangular(factor, b.T, upper=False)
    return torch.linalg.solve_triangular(factor.T, half, upper=True).T
