"""The Gram matrix `X.T @ X` of rows with F features, in the smaller of two forms.

A wide matrix of few rows is kept as a factor [n, F], which has the same Gram matrix. Any other is
kept as its lower triangle, flattened. Nothing here changes its arguments.
"""

from collections.abc import Callable

import torch
from torch import Tensor

_NARROW = 1024  # Up to this width, the triangle is too cheap to be worth avoiding.
_BLOCK = 512
_ROUNDING = 1e-5  # More ridge, as a share of the diagonal, to outweigh the stored sums' rounding.


def empty(features: int) -> Tensor:
    shape = (0, features) if features > _NARROW else (features * (features + 1) // 2,)
    return torch.zeros(shape, dtype=torch.float32, device="cpu")


def fits(gram: Tensor, features: int) -> bool:
    return gram.shape in ((features * (features + 1) // 2,), (*gram.shape[:1], features))


def added(gram: Tensor, other: Tensor) -> Tensor:
    """In float64, on the CPU."""
    if gram.ndim == other.ndim == 2 and 2 * (len(gram) + len(other)) <= gram.shape[1]:
        return torch.cat([gram.double(), other.cpu().double()])
    return triangle(gram) + triangle(other)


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


def solve(gram: Tensor, sums: Tensor, ridge: float) -> tuple[Tensor, Callable[[], float]]:
    """Ridge regression's weights [F, C] from `X.T @ Y`, and a way to its degrees of freedom."""
    gram, sums, F = gram.double(), sums.double(), len(sums)
    if gram.ndim == 2:
        matrix = gram @ gram.T
    else:
        lower = torch.ones(F, F, dtype=torch.bool, device="cpu").tril_()
        matrix = gram.new_zeros(F, F).masked_scatter_(lower, gram)
    ridge += _ROUNDING * float(matrix.trace()) / F
    matrix.diagonal().add_(ridge)
    factor = torch.linalg.cholesky(matrix)  # It reads only the lower triangle.
    if gram.ndim == 2:  # Woodbury's identity
        weight = (sums - gram.T @ torch.cholesky_solve(gram @ sums, factor)) / ridge
    else:
        weight = torch.cholesky_solve(sums, factor)
    return weight, lambda: len(factor) - ridge * float(torch.cholesky_inverse(factor).trace())
