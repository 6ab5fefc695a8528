"""The Gram matrix `X.T @ X` of rows with F features, in the smaller of two forms.

A wide matrix of few rows is kept as a factor [n, F], which has the same Gram matrix. Any other is
kept as its lower triangle, flattened. No public function changes its arguments.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor

Inverse = Callable[[Tensor], Tensor]  # It solves for each column of its argument.

_NARROW = 1024  # Up to this width, the triangle is too cheap to be worth avoiding.
_BLOCK = 512
_ROUNDING = 1e-5  # More ridge, as a share of the diagonal, to outweigh the stored sums' rounding.
_STORED_ERROR = 2e-6  # of float32 sums, as a share of their trace


def empty(features: int) -> Tensor:
    shape = (0, features) if features > _NARROW else (features * (features + 1) // 2,)
    return torch.zeros(shape, dtype=torch.float32, device="cpu")


def fits(gram: Tensor, features: int) -> bool:
    return gram.shape in ((features * (features + 1) // 2,), (*gram.shape[:1], features))


def added(gram: Tensor, other: Tensor) -> Tensor:
    """In float64, on the CPU."""
    if gram.ndim == other.ndim == 2 and 2 * (len(gram) + len(other)) <= gram.shape[1]:
        return torch.cat([gram.double(), other.cpu().double()])
    return (
        triangle(other).add_(triangle(gram))
        if other.ndim == 2
        else triangle(gram) + triangle(other)
    )


def triangle(gram: Tensor) -> Tensor:
    """In float64, on the CPU."""
    if gram.ndim == 1:
        return gram.cpu().double()
    rows, parts = gram.double(), []
    for start in range(0, rows.shape[1], _BLOCK):  # In blocks, to skip the upper half.
        block = (rows[:, start : start + _BLOCK].T @ rows[:, : start + _BLOCK]).cpu()
        parts.append(block[torch.ones_like(block, dtype=torch.bool).tril_(start)])
    return torch.cat(parts)


def anonymous(gram: Tensor) -> Tensor:
    """A factor becomes the matrix's own eigenvectors, which tell no more than its triangle does."""
    return gram if gram.ndim == 1 else torch.linalg.eigh(gram @ gram.T).eigenvectors.T @ gram


def subtracted(gram: Tensor, other: Tensor) -> tuple[Tensor, bool]:
    """With whether that is still a Gram matrix, but for the rounding of stored sums."""
    noise = _STORED_ERROR * float(diagonal(gram).sum())
    if gram.ndim == 1 or other.ndim == 1:
        rest = triangle(gram) - triangle(other)
        matrix = _lower_matrix(rest)
        matrix.diagonal().add_(noise / len(matrix) ** 0.5 + 1e-30)
        return rest, not torch.linalg.cholesky_ex(matrix).info
    basis, parts = torch.linalg.qr(torch.cat([gram, other]).T)
    ours, theirs = parts.split([len(gram), len(other)], 1)
    values, vectors = torch.linalg.eigh(ours @ ours.T - theirs @ theirs.T)
    # Rounding errs both ways, so the lowest value shows which of the others are zero.
    lowest = min(values.tolist(), default=0)
    kept = values > max(-10 * lowest, 1e-7 * noise)
    return (basis @ vectors[:, kept] * values[kept].sqrt()).T, lowest >= -noise


def diagonal(gram: Tensor) -> Tensor:
    if gram.ndim == 2:
        return torch.linalg.vector_norm(gram, dim=0).square()
    return gram[torch.arange(1, _width(gram) + 1, device="cpu").cumsum(0) - 1]


def even_penalty(diagonal: Tensor, ridge: float) -> Tensor:
    return torch.full_like(diagonal, ridge + _ROUNDING * float(diagonal.mean()))


def inverse(gram: Tensor, penalty: Tensor) -> Inverse:
    """Of the matrix with `penalty` [F] added to its diagonal."""
    if gram.ndim == 2:
        corrected = correction(gram, gram.T / penalty[:, None])
        return lambda b: corrected(b / penalty[:, None])
    matrix = _lower_matrix(gram)
    matrix.diagonal().add_(penalty)
    return _by_cholesky(matrix)


def correction(rows: Tensor, gains: Tensor) -> Callable[[Tensor], Tensor]:
    """From solutions without these rows to those with them, by Woodbury's identity.

    `gains` [F, n] has the solutions for the rows themselves.
    """
    matrix = rows @ gains
    matrix.diagonal().add_(1)
    inner = _by_cholesky(matrix)
    return lambda x: x - gains @ inner(rows @ x)


def _by_cholesky(matrix: Tensor) -> Inverse:
    """It overwrites the lower triangle. `cholesky_solve` would copy the factor on each call."""
    factor = torch.linalg.cholesky(matrix.T, upper=True, out=matrix.T).T
    solve = torch.linalg.solve_triangular
    return lambda b: solve(factor.T, solve(factor, b, upper=False), upper=True)


def _width(triangle: Tensor) -> int:
    return math.isqrt(2 * len(triangle))


def _lower_matrix(triangle: Tensor) -> Tensor:
    F = _width(triangle)
    lower = torch.ones(F, F, dtype=torch.bool, device="cpu").tril_()
    return triangle.new_zeros(F, F).masked_scatter_(lower, triangle)
