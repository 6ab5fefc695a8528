"""The reference of csrc/qp/solver.h, which explains the method and its constants."""

import torch
from torch import Tensor

_DEPENDENT = 4e-15
_FEASIBLE = {torch.float32: 5e-6, torch.float64: 9.5e-8}
_DAMPINGS = (0.0, 1e-14, 4e-14, 16e-14, 64e-14, 256e-14)
_ROUNDING = 1e-15


def solve_dual(gram: Tensor, margin: float, ridge: float, dtype: torch.dtype) -> Tensor:
    """The weights v [K], from the float64 Gram matrix of the K rows and, last, the gradient.

    `dtype` is that of the projection, and sets how feasible it must be.
    """
    identity = torch.eye(len(gram) - 1, dtype=gram.dtype, device=gram.device)
    quadratic = gram[:-1, :-1] + ridge * identity
    norms = quadratic.diagonal().sqrt()
    scale = gram[-1, -1].sqrt() + margin * norms.sum()
    inverse_norms = torch.where(norms > 0, 1 / norms, 0)
    a = quadratic * inverse_norms * inverse_norms[:, None]
    b = (gram[-1, :-1] + margin * quadratic.sum(1)) * inverse_norms / scale

    for damping in _DAMPINGS:
        u = _minimise(a + damping * identity, b)
        if (a @ u + b).min() >= -_FEASIBLE[dtype]:
            break
    return margin + u * scale * inverse_norms


def _minimise(a: Tensor, b: Tensor) -> Tensor:
    """Minimises u'a u / 2 + b'u over u >= 0."""
    u = torch.zeros_like(b)
    passed_over = torch.zeros_like(b, dtype=torch.bool)
    for _ in range(10 * len(b) + 20):
        active = u > 0
        slack, row = (a @ u + b).masked_fill(active | passed_over, 0).min(0)
        if not slack < -_ROUNDING * (1 + u.sum()):
            break

        coefficients = _solve_on(active, a, a[row])
        pivot = a[row, row] - a[row] @ coefficients
        independent = pivot > _DEPENDENT * (1 + coefficients @ coefficients)
        active[row] = True
        if not (independent and (solution := _solve_on(active, a, -b))[row] > 0):
            passed_over[row] = True
            continue

        # Walk toward the solution, freeing each row whose bound is met on the way.
        while (blocked := active & (solution <= 0)).any():
            fraction, first = torch.where(blocked, u / (u - solution), torch.inf).min(0)
            u = torch.lerp(u, solution, fraction).clamp(min=0)
            u[first] = 0
            active = u > 0
            solution = _solve_on(active, a, -b)
            passed_over.fill_(False)
        u = solution
    return u


def _solve_on(active: Tensor, a: Tensor, rhs: Tensor) -> Tensor:
    """Solves a u = rhs over the active rows, with zeros elsewhere."""
    solution = torch.zeros_like(rhs)
    solution[active] = torch.linalg.solve_ex(a[active][:, active], rhs[active]).result
    return solution
