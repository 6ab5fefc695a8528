"""The Gram matrix `X.T @ X` of rows with F columns, in the smaller of two forms.

A wide matrix of few rows is kept as a factor [n, F], which has the same Gram matrix. Any other is
kept as its lower triangle, flattened. Both are in float64 on the CPU, and never change in place.
"""

import math

import numpy as np
import torch
from torch import Tensor

_BLOCK = 512


def empty(width: int) -> Tensor:
    return torch.zeros(0, width, dtype=torch.float64, device="cpu")


def is_factor(gram: Tensor) -> bool:
    return gram.ndim == 2


def fits(gram: Tensor, width: int) -> bool:
    if is_factor(gram):
        return gram.shape[1] == width
    return gram.shape == (width * (width + 1) // 2,)


def added(gram: Tensor, other: Tensor) -> Tensor:
    if not len(gram) or not len(other):
        whole = gram if len(gram) else other
        return whole if is_factor(whole) and 2 * len(whole) <= whole.shape[1] else triangle(whole)
    if is_factor(gram) and is_factor(other) and 2 * (len(gram) + len(other)) <= gram.shape[1]:
        return torch.cat([gram, other])
    return triangle(gram) + triangle(other)


def subtracted(gram: Tensor, other: Tensor, tolerance: Tensor) -> Tensor | None:
    """None if the rest is no Gram matrix, even with `tolerance` [F] added to its diagonal."""
    if is_factor(gram) and is_factor(other):
        return _subtracted_factor(gram, other, tolerance)
    rest = triangle(gram) - triangle(other)
    lower = lower_matrix(rest)
    lower.diagonal().add_(tolerance)
    return None if torch.linalg.cholesky_ex(lower).info else rest


def scaled(gram: Tensor, factor: float) -> Tensor:
    return gram * (math.sqrt(factor) if is_factor(gram) else factor)


def diagonal(gram: Tensor) -> Tensor:
    if is_factor(gram):
        return torch.from_numpy(
            np.einsum("ij,ij->j", gram.numpy(), gram.numpy())
        )  # Torch is slower.
    ends_of_rows = torch.arange(1, _width(gram) + 1, device="cpu").cumsum(0)
    return gram[ends_of_rows - 1]


def anonymous(gram: Tensor) -> Tensor:
    """A factor becomes the matrix's own eigenvectors, which tell no more than its triangle does."""
    if not is_factor(gram) or not len(gram):
        return gram
    if len(gram) > gram.shape[1]:
        gram = torch.linalg.qr(gram, mode="r").R
    rows = torch.linalg.eigh(gram @ gram.T).eigenvectors.T @ gram
    largest = rows.gather(1, rows.abs().argmax(1, keepdim=True))
    return rows * largest.sign()  # Even an eigenvector's sign would tell of the rows.


def triangle(gram: Tensor) -> Tensor:
    if not is_factor(gram):
        return gram
    parts = []
    for start in range(0, gram.shape[1], _BLOCK):  # In blocks, to skip the upper half.
        block = gram[:, start : start + _BLOCK].T @ gram[:, : start + _BLOCK]
        is_lower = torch.ones_like(block, dtype=torch.bool).tril_(start)
        parts.append(torch.from_numpy(block.numpy()[is_lower.numpy()]))  # Torch is slower at this.
    return torch.cat(parts)


def lower_matrix(triangle: Tensor) -> Tensor:
    """[F, F], with zeros above the diagonal."""
    width = _width(triangle)
    matrix = triangle.new_zeros(width, width)
    is_lower = torch.ones_like(matrix, dtype=torch.bool).tril_()
    matrix.numpy()[is_lower.numpy()] = triangle.numpy()
    return matrix


def matrix(gram: Tensor) -> Tensor:
    """[F, F], whole."""
    if is_factor(gram):
        return gram.T @ gram
    lower = lower_matrix(gram)
    return lower + lower.tril(-1).T


def of_matrix(matrix: Tensor) -> Tensor:
    return matrix[torch.ones_like(matrix, dtype=torch.bool).tril_()]


def of_columns(gram: Tensor, columns: Tensor) -> Tensor:
    if is_factor(gram):
        return gram[:, columns]
    rows, others = columns.maximum(columns[:, None]), columns.minimum(columns[:, None])
    return of_matrix(gram[rows * (rows + 1) // 2 + others])


def _subtracted_factor(rows: Tensor, others: Tensor, tolerance: Tensor) -> Tensor | None:
    # In these units the tolerance is 1, and columns of any size keep their digits.
    units = tolerance.sqrt()
    basis, parts = torch.linalg.qr((torch.cat([rows, others]) / units).T)
    ours, theirs = parts.split([len(rows), len(others)], 1)
    values, vectors = torch.linalg.eigh(ours @ ours.T - theirs @ theirs.T)
    lowest = min(values.tolist(), default=0)
    if lowest < -1:
        return None
    # Rounding errs both ways, so the lowest value shows which of the others are zero.
    is_kept = values > max(-3 * lowest, 1e-15 * float(ours.square().sum()))
    return (basis @ vectors[:, is_kept] * values[is_kept].sqrt()).T * units


def _width(triangle: Tensor) -> int:
    return math.isqrt(2 * len(triangle))
